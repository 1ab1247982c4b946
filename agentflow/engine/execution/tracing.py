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
    from opentelemetry.context import Context


def span(run: Run) -> Any:
    if not _INSTALLED or isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return nullcontext()
    return _span(run)


def _parent(run: Run) -> "trace.SpanContext":
    """Made from the top-level run's id, so workers agree on it across any pause with nothing to pass along."""
    # Ratio samplers read the low 64 bits, which a UUID begins with two fixed ones. Its last two take their place.
    ids = run.root_id.int
    trace_id = ids & ~(0b11 << 62) | (ids & 0b11) << 62
    # A parent-based sampler follows this flag, so it must be what that sampler would decide for a new trace.
    sampler = getattr(trace.get_tracer_provider(), "sampler", None)
    is_kept = sampler is None or sampler.should_sample(Context(), trace_id, run.graph).decision.is_sampled()
    flags = trace.TraceFlags(trace.TraceFlags.SAMPLED if is_kept else trace.TraceFlags.DEFAULT)
    return trace.SpanContext(trace_id, ids % 2**64, is_remote=True, trace_flags=flags)


@contextmanager
def _span(run: Run) -> Iterator[None]:
    path = run._path(run.node)
    facts = {"graph": run.graph, "run_id": str(run.pk), "path": path, "attempt": run.attempt + 1}
    with trace.get_tracer("agentflow").start_as_current_span(
        f"{run.graph} {path}",
        context=trace.set_span_in_context(trace.NonRecordingSpan(_parent(run))),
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
