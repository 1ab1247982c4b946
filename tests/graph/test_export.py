import json
import re

from agentflow import END, START
from tests.support.kit import ask, build, chain, deploy, each, fan, flow, node


def pairs(graph):
    return {(edge["source"], edge["target"]) for edge in graph.to_json()["edges"]}


def test_json_has_react_flows_shape():
    found = json.loads(json.dumps(flow("a", ask(routes={"redo": "a"}), version=3).to_json()))
    assert list(found) == ["name", "version", "nodes", "edges", "subgraphs"]
    assert (found["name"], found["version"], found["subgraphs"]) == ("flow", 3, {})
    assert [one["id"] for one in found["nodes"]] == [START, "a", "review", END]
    assert all(set(one["position"]) == {"x", "y"} and one["data"]["label"] for one in found["nodes"])
    assert len({edge["id"] for edge in found["edges"]}) == 4
    assert [(one["source"], one["target"]) for one in found["edges"] if one["label"] == "redo"] == [("review", "a")]


def test_branches_are_edges_from_the_split_to_the_join():
    ends = {(START, "split"), ("join", END)}
    assert pairs(fan(["a"], ["b"])) == ends | {("split", "a"), ("split", "b"), ("a", "join"), ("b", "join")}
    assert pairs(each("a")) == ends | {("split", "a"), ("a", "join")}


def test_route_labels_of_any_type_are_exported():
    graph = build("a", "b")
    graph.edge(START, "a")
    graph.route("a", lambda n: n > 1, {True: "b", False: END})
    graph.edge("b", END)
    edges = json.loads(json.dumps(deploy(graph).to_json()))["edges"]
    assert {one["label"]: one["target"] for one in edges if one["source"] == "a"} == {"True": "b", "False": END}


def test_subgraphs_nest():
    graph = flow(node("outer", chain(node("inner", chain("leaf")))))
    assert graph.to_json()["subgraphs"]["outer"]["subgraphs"]["inner"]["nodes"][1]["id"] == "leaf"
    lines = [line.strip() for line in graph.to_mermaid().splitlines()]
    assert lines[0].startswith("flowchart")
    assert sum(line.startswith("subgraph") for line in lines) == lines.count("end") == 2
    assert sum("-->" in line for line in lines) == 6


def test_a_subgraph_used_twice_is_drawn_twice():
    inner = chain("leaf")
    ids = re.findall(r'(\w+)\["leaf"\]', flow(node("one", inner), node("two", inner)).to_mermaid())
    assert len(set(ids)) == 2


def test_names_stay_text_in_mermaid():
    text = flow("end", 'a"] --> x["<b>').to_mermaid()
    assert "<b>" not in text
    assert text.count("-->") == 3
    assert "end" not in text.split()
