"""The subgraphs in which a wrapped agent waits: for a review of a call, or for a deferred call's result.

Each takes `_next`, which holds the call, and gives `_reply`, which bears that `_next`'s mark.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from typing_extensions import TypedDict

from agentflow import END, START, Answer, Graph, InvalidGraph, MissingInput, Review, Wait
from agentflow.agents.messages import Call
from agentflow.agents.wrapped.deciding import plain
from agentflow.agents.wrapped.sealed import Record, Sealed
from agentflow.agents.wrapped.survey import Known
from agentflow.agents.wrapped.turn import Spec
from agentflow.graph.codec import RESERVED, Key
from agentflow.graph.review import keys_read
from agentflow.graph.validation import name_faults

PASSED = {"takes": {"_next": "_next"}, "gives": {"_reply": "_reply"}}
OTHER = "other tool"
"""The node for any tool whose name is not known beforehand. No tool's name has a space."""
ALL = "arguments"
"""The key that holds all the arguments of a tool whose parameters are not known beforehand."""


class _Waiting(TypedDict, total=False):
    _next: Record
    _reply: Record
    result: Any


def approvals(spec: Spec, tools: Mapping[str, Known]) -> Graph:
    graph = Graph("approval", _Waiting)
    names = _usable([*(name for name, tool in tools.items() if not tool.is_external), *spec.reviews])
    for name in [*names, OTHER]:
        tool = tools.get(name, Known())
        review = spec.reviews.get(name) or spec.review
        is_strict = name in spec.reviews or tool.asks
        inner, takes = _approval(name, review, tool.types, is_strict=is_strict)
        graph.add(name, inner, takes=takes, gives=PASSED["gives"])
        graph.edge(name, END)
    graph.route(START, _by_tool(names), [*names, OTHER])
    return graph


def deferrals(tools: Iterable[str]) -> Graph:
    graph, names = Graph("deferred", _Waiting), _usable(tools)
    for name in [*names, OTHER]:
        graph.add(name, Wait("result", match=lambda _next: _next["call"]["id"]))
        graph.edge(name, "the result")
    graph.add("the result", lambda _next, result=None: _reply(_next, result=result))
    graph.route(START, _by_tool(names), [*names, OTHER])
    graph.edge("the result", END)
    return graph


def _usable(names: Iterable[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if " " not in name and not any(name_faults(name))]


def _by_tool(names: list[str]) -> Callable[..., str]:
    return lambda _next: _next["call"]["name"] if _next["call"]["name"] in names else OTHER


def _reply(place: Mapping[str, Any], **value: Any) -> dict[str, Any]:
    return {"_reply": Sealed(mark=place["mark"], value=value)}


def _approval(
    name: str, review: Review | None, known: dict[str, Any] | None, *, is_strict: bool
) -> tuple[Graph, dict[str, Any]]:
    """One tool's review, whose state is the tool's parameters, and what it takes.

    A review that is meant for other tools may name keys that this one lacks. Those stay unset.
    """
    if review and (review.routes or review.into):
        raise InvalidGraph(f"Tool {name!r}: its review cannot have routes or into, since the answer goes to the model.")
    named = sorted(keys_read(review) - {*RESERVED, ALL}) if review and (known is None or not is_strict) else []
    types = {**dict.fromkeys(named, Any), **({ALL: dict[str, Any]} if known is None else known)}
    if review and not is_strict and known is not None and ALL in keys_read(review):
        types.setdefault(ALL, Any)
    own = [ALL] if known is None else list(known)
    review = review or Review(lambda _call: f"Run {_call['name']}?", edit=own)
    shown = [key for key in own if key not in review.edit and key not in review.show]
    review = replace(review, show=[*review.show, *shown], routes={"reject": "the rejection"}, into="_answer")

    def approved(state: Mapping[str, Any], _next: Mapping[str, Any], _answer: Answer | None = None) -> dict[str, Any]:
        asked = _next["arguments"]
        arguments = dict(state[ALL]) if known is None else dict(asked)
        for key in types.keys() & state.keys() - ({ALL} if known is None else set()):
            if (value := plain(state[key])) != asked.get(key, ...) or known is not None:
                arguments[key] = value
        changed = {key: value for key, value in arguments.items() if value != asked.get(key, ...)}
        return _reply(_next, arguments=arguments, changed=changed, comment=_answer.comment if _answer else "")

    def rejected(_next: Mapping[str, Any], _answer: Answer | None = None) -> dict[str, Any]:
        return _reply(_next, username=_answer and _answer.username, comment=_answer.comment if _answer else "")

    keys = {"_next": Record, "_reply": Record, "_call": Call, "_answer": Answer}
    graph = Graph(name, TypedDict("Approval", {**types, **keys}, total=False))  # type: ignore[operator]
    graph.add(name, lambda state: approved(state, state["_next"], state.get("_answer")), approval=review)
    graph.add("the rejection", rejected)
    graph.edge(START, name, END)
    graph.edge("the rejection", END)
    takes = {key: _argument(Key(key, kind)) for key, kind in types.items()}
    if known is None:
        takes[ALL] = lambda _next: _next["arguments"]
    return graph, {**takes, "_next": "_next", "_call": lambda _next: _next["call"]}


def _argument(key: Key) -> Callable[..., Any]:
    def read(_next: Mapping[str, Any]) -> Any:
        if key.name not in _next["arguments"]:
            raise MissingInput(key.name)
        return key.parse(_next["arguments"][key.name])

    return read
