import pytest

from agentflow import END, START, InvalidGraph, register, runs
from agentflow.agents import Agent
from agentflow.graph import plan
from tests.support.kit import build, chain, deploy, node


def nested(depth):
    graph = chain("a")
    for _ in range(depth):
        graph = chain(node("sub", graph))
    return graph


@pytest.mark.parametrize("max_depth", [20, 1000])
@pytest.mark.parametrize("use", [register, lambda graph: graph.to_json(), lambda graph: graph.to_mermaid()])
def test_600_nested_subgraphs_are_refused_by_the_limits_name(use, max_depth, settings):
    settings.AGENTFLOW = {"MAX_DEPTH": max_depth}
    with pytest.raises(InvalidGraph, match=rf"more than 125 deep.*MAX_DEPTH \(now {max_depth}\)"):
        use(nested(600))


def test_a_deep_path_that_is_never_taken_does_no_harm(db):
    graph = build(node("deep", nested(124)))
    graph.route(START, lambda: END, ["deep", END])
    graph.edge("deep", END)
    assert runs.invoke(deploy(graph)).status == "completed"
    assert graph.to_mermaid().count("subgraph") == 125
    with pytest.raises(InvalidGraph, match="MAX_DEPTH"):
        deploy(chain(node("one more", graph)))


def test_agents_nested_too_deep_are_refused_as_they_are_made(monkeypatch):
    monkeypatch.setattr(plan, "_DEEPEST", 4)
    deepest = Agent("c", "test", tools=[Agent("b", "test", tools=[Agent("a", "test")])])
    with pytest.raises(InvalidGraph, match="MAX_DEPTH"):
        Agent("d", "test", tools=[deepest])
