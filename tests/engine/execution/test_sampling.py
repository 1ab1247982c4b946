from collections import Counter

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio, TraceIdRatioBased

from agentflow.engine.execution import tracing
from agentflow.models import Run
from agentflow.models.base import new_id


@pytest.mark.parametrize("ratio", [0.1, 0.8])
@pytest.mark.parametrize("sampler", [TraceIdRatioBased, ParentBasedTraceIdRatio])
def test_a_ratio_keeps_that_share_of_runs_whole(monkeypatch, sampler, ratio):
    provider, exporter = TracerProvider(sampler(ratio)), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)  # set_tracer_provider cannot be undone
    host = trace.get_tracer("host")
    for root in (new_id() for _ in range(1000)):
        for pk in (root, new_id()):
            with tracing.span(Run(id=pk, root_id=root, graph="flow", node="step")):
                host.start_span("http").end()
    spans = Counter(span.context.trace_id for span in exporter.get_finished_spans())
    assert set(spans.values()) == {4}
    assert len(spans) / 1000 == pytest.approx(ratio, abs=0.08)  # six standard deviations
