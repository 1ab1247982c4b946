"""One OpenTelemetry span for each attempt, if the `otel` extra is installed."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

from agentflow.graph.context import Pause
from agentflow.models import Run

_INSTALLED = find_spec("opentelemetry") is not None and find_spec("opentelemetry.trace") is not None
if _INSTALLED:
    from opentelemetry import trace


def span(run: Run) -> Any:
    if not _INSTALLED or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return nullcontext()
    return _span(run)


@contextmanager
def _span(run: Run) -> Iterator[None]:
    # The trace's id is the top-level run's, so workers agree on it across any pause with nothing to pass along.
    ids = run.root_id.int
    parent = trace.SpanContext(ids, ids % 2**64, is_remote=True, trace_flags=trace.TraceFlags(trace.TraceFlags.SAMPLED))
    path = run._path(run.node)
    facts = {"graph": run.graph, "run_id": str(run.pk), "path": path, "attempt": run.attempt + 1}
    with trace.get_tracer("agentflow").start_as_current_span(
        f"{run.graph} {path}",
        context=trace.set_span_in_context(trace.NonRecordingSpan(parent)),
        attributes={f"agentflow.{name}": fact for name, fact in facts.items()},  # type: ignore[misc]
        record_exception=False,  # a message may hold state
        set_status_on_exception=False,
    ) as current:
        try:
            yield
        except Pause:
            current.set_attribute("agentflow.paused", True)
            raise
        except BaseException as error:
            current.set_status(trace.StatusCode.ERROR, type(error).__name__)
            raise
