from itertools import combinations, pairwise
from typing import TypedDict
from xml.etree import ElementTree

from hypothesis import given, settings
from hypothesis import strategies as st

from agentflow import END, START, Graph, Review
from agentflow.display import svg
from agentflow.display.layout import arrange
from tests.support.matrix import rounds


class State(TypedDict, total=False):
    count: int


@st.composite
def graphs(draw):
    names = [str(number) for number in range(draw(st.integers(2, 9)))]
    sizes = {name: (draw(st.integers(40, 300)), draw(st.integers(22, 200))) for name in names}
    ends = st.tuples(st.sampled_from(names[:-1]), st.sampled_from(names[1:])).filter(lambda pair: pair[0] != pair[1])
    return sizes, draw(st.dictionaries(ends, st.sampled_from([(0, 0), (60, 16)]), max_size=16))


def overlaps(box, left, top, right, bottom):
    across = left < box.x + box.width / 2 - 0.1 and right > box.x - box.width / 2 + 0.1
    return across and top < box.y + box.height / 2 - 0.1 and bottom > box.y - box.height / 2 + 0.1


@settings(max_examples=rounds(150), deadline=None, database=None)
@given(graphs())
def test_no_box_covers_another_and_no_arrow_passes_through_one(graph):
    layout = arrange(*graph, {})
    for a, b in combinations(layout.boxes.values(), 2):
        assert not overlaps(a, b.x - b.width / 2, b.y - b.height / 2, b.x + b.width / 2, b.y + b.height / 2)
    for (source, target), arrow in layout.arrows.items():
        for box, (x, y) in ((layout.boxes[source], arrow.points[0]), (layout.boxes[target], arrow.points[-1])):
            assert overlaps(box, x - 1, y - 1, x + 1, y + 1)
        for (x, y), (to_x, to_y) in pairwise(arrow.points):
            stretch = min(x, to_x), min(y, to_y), max(x, to_x), max(y, to_y)
            assert not any(overlaps(box, *stretch) for box in layout.boxes.values())


def chain(name, *nodes):
    graph = Graph(name, State)
    for node, action in nodes:
        graph.add(node, action or (lambda: None))
    graph.edge(START, *(node for node, _ in nodes), END)
    return graph


def paths(drawing):
    return {element.get("data-path") for element in ElementTree.fromstring(drawing).iter()} - {None}


def test_subgraphs_are_drawn_in_place_and_labels_stay_text():
    inner = Graph("inner", State)
    inner.add("poll", lambda: None)
    inner.edge(START, "poll")
    inner.route("poll", lambda: "done", {'<b a="1">\x07&': "poll", "done": END})
    drawing = svg.draw(chain("outer", ("research", inner)).to_json())
    assert {"research", "research/poll"} <= paths(drawing)
    assert '<b a="1"> &' in ElementTree.fromstring(drawing).itertext()


def test_a_broad_drawing_keeps_open_only_the_subgraph_that_is_at_work():
    graph, tools = Graph("agent", State), [f"tool{number}" for number in range(8)]
    for name in tools:
        graph.add(name, chain(name, ("call", None)))
        graph.edge(name, END)
    graph.parallel(START, tools, join=END)
    marks = svg.Marks(active={"tool3/call": "running"})
    assert {path for path in paths(svg.draw(graph.to_json(), marks, fit=True)) if "/call" in path} == {"tool3/call"}
    assert "tool0/call" in paths(svg.draw(graph.to_json(), marks))


def test_a_chain_longer_than_the_recursion_limit_is_drawn():
    assert len(paths(svg.draw(chain("long", *((f"n{number}", None) for number in range(1200))).to_json()))) == 1202


def test_loops_that_return_to_one_node_share_a_lane():
    graph = Graph("agent", State)
    for name in ("model", "search", "refund"):
        graph.add(name, lambda: None)
    graph.edge(START, "model")
    graph.route("model", lambda: END, ["search", "refund", END])
    graph.edge("search", "model")
    graph.edge("refund", "model")
    drawing = svg.draw(graph.to_json(), svg.Marks(taken={("search", "model")}))
    assert (drawing.count("<circle"), drawing.count("af-taken")) == (1, 2)


def test_a_way_that_every_decision_takes_is_not_labelled_with_one_of_them():
    graph = chain("gated", ("ask", Review("OK?", routes={"reject": "log"})), ("log", None))
    assert "reject" not in svg.draw(graph.to_json())
