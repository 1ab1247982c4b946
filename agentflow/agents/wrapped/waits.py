"""The subgraphs in which a wrapped agent waits: for a review of a call, or for a deferred call's result.

Each takes `_next`, which holds the call, and gives `_reply`, which bears that `_next`'s mark.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from typing_extensions import TypedDict

from agentflow import END, START, Answer, File, Graph, InvalidGraph, MissingInput, Review, Wait
from agentflow.agents.messages import Call
from agentflow.agents.wrapped import storing
from agentflow.agents.wrapped.deciding import plain
from agentflow.agents.wrapped.sealed import Record, Sealed
from agentflow.agents.wrapped.survey import Known
from agentflow.agents.wrapped.turn import Spec
from agentflow.graph.codec import RESERVED, Codec, Key
from agentflow.graph.review import keys_read
from agentflow.graph.validation import name_faults

Subgraph = tuple[Graph, dict[str, Any]]
"""With its node's options."""

OTHER = "other tool"
"""The node for any tool whose name is not known beforehand. No tool's name has a space."""
ALL = "arguments"
"""The key that holds all the arguments of a tool whose parameters are not known beforehand."""


def deferrals(tools: Iterable[str]) -> Subgraph:
    """Any tool may defer, so one wait answers to all their names."""
    graph = Graph("deferred", _state(result=Any))
    graph.add("tool result", Wait("result", match=lambda _next: _next["call"]["id"]), aliases=_usable(tools))
    graph.add("the reply", lambda _next, result=None: _reply(_next, result=result))
    graph.edge(START, "tool result", "the reply", END)
    return graph, _passing()


def approvals(spec: Spec, tools: Mapping[str, Known]) -> Subgraph:
    stored = Codec(_state(**spec.keys)).stored
    shared = {name: kind for name, kind in spec.keys.items() if name in stored}
    files = _attachments(spec.review, *spec.reviews.values())
    graph = Graph("approval", _state(**shared, **files))
    names = _usable([*(name for name, tool in tools.items() if not tool.is_external), *spec.reviews])
    for name in [*names, OTHER]:
        tool = tools.get(name, Known())
        is_meant = name in spec.reviews or tool.asks
        review = spec.reviews.get(name) or spec.review
        # A tool found at run time may have a parameter of that name, and a review must be able to name it.
        keys = shared if tool.types is None else shared | _attachments(review)
        inner, options = _approval(name, review, tool.types, keys, is_meant=is_meant)
        graph.add(name, inner, **options)
        graph.edge(name, "ask again")
    graph.route(START, lambda _next: name if (name := _next["call"]["name"]) in names else OTHER, [*names, OTHER])
    # The dependencies decide what a call acts on, and it runs only after its gate's visit has ended. A review that is
    # never asked still guards the keys that it reads, so no edit or fork can change them under the approval.
    graph.add("ask again", Review("Decided", when=lambda state: False))
    graph.edge("ask again", END)
    return graph, _passing(*shared, *files)


def _attachments(*reviews: Review | None) -> dict[str, Any]:
    """The key of the prompt's files, if a review reads it. One that edits it means a tool's parameter."""
    is_read = any("attachments" in keys_read(review) - {*review.edit} for review in reviews if review)
    return {"attachments": list[File]} if is_read else {}


def _approval(
    name: str, review: Review | None, known: dict[str, Any] | None, shared: Mapping[str, Any], *, is_meant: bool
) -> Subgraph:
    """One tool's review, whose state is the tool's parameters and the agent's own keys.

    A review that is meant for other tools may name keys that this one lacks. Those stay unset.
    """
    if review and (review.routes or review.into):
        raise InvalidGraph(f"Tool {name!r}: its review cannot have routes or into, since the answer goes to the model.")
    own = {ALL: dict[str, Any]} if known is None else known
    shared = {key: kind for key, kind in shared.items() if key not in own}
    for key in shared.keys() & set(review.edit if review else ()):  # The reply's other calls rest on it, once approved.
        raise InvalidGraph(f"Tool {name!r}: its review may edit only its tool's parameters, not state's key {key!r}.")
    is_open = review is not None and (known is None or not is_meant)
    read = keys_read(review) if review else set()
    named = read - {*RESERVED, *own, *shared, "_call"} if is_open else set()
    parameters = {**dict.fromkeys(sorted(named), Any), **(known or {})}

    def approved(state: Mapping[str, Any]) -> dict[str, Any]:
        asked, answer = state["_next"]["arguments"], state.get("_answer")
        arguments = dict(state[ALL] if known is None else asked)
        for key in parameters.keys() & state.keys():
            if (value := plain(state[key])) != asked.get(key, ...):
                arguments[key] = value
        changed = {key: value for key, value in arguments.items() if value != asked.get(key, ...)}
        place, comment = state["_next"], answer.comment if answer else ""
        return _reply(place, arguments=arguments, changed=changed, comment=comment, deps=place.get("deps"))

    def rejected(_next: Mapping[str, Any], _answer: Answer | None = None) -> dict[str, Any]:
        return _reply(_next, username=_answer and _answer.username, comment=_answer.comment if _answer else "")

    def all_arguments(_next: Mapping[str, Any]) -> dict[str, Any]:
        """Also of a known tool, if it takes some that it does not name, as by **kwargs."""
        asked: dict[str, Any] = _next["arguments"]
        for key in read & shared.keys() & asked.keys():
            raise InvalidGraph(f"Tool {name!r}: its review reads state's {key!r}, not the call's. Rename the key.")
        if known is not None and asked.keys() <= known.keys():
            raise MissingInput(ALL)
        return asked

    review = review or Review(lambda _call: f"Run {_call['name']}?", edit=list(own))
    whole = {} if ALL in {*shared, *parameters} and known is not None else {ALL: dict[str, Any]}
    shown = [key for key in {**own, **whole} if key not in review.edit and key not in review.show]
    review = replace(review, show=[*review.show, *shown], routes={"reject": "the rejection"}, into="_answer")
    graph = Graph(name, _state(**{**shared, **whole, **parameters}, _call=Call, _answer=Answer))
    graph.add(name, approved, approval=review)
    graph.add("the rejection", rejected)
    graph.edge(START, name, END)
    graph.edge("the rejection", END)
    takes = {key: _argument(Key(key, kind)) for key, kind in parameters.items()}
    if whole:
        takes[ALL] = all_arguments
    return graph, _passing(*shared, _call=lambda _next: _next["call"], **takes)


def _state(**keys: Any) -> Any:
    return TypedDict("Waiting", {**keys, "_next": Record, "_reply": Record}, total=False)  # type: ignore[operator]


def _passing(*shared: str, **takes: Any) -> dict[str, Any]:
    same = {name: name for name in shared}
    return {"takes": {**same, "_next": "_next", **takes}, "gives": {**same, "_reply": "_reply"}}


def _usable(names: Iterable[str]) -> list[str]:
    return [name for name in dict.fromkeys(names) if " " not in name and not any(name_faults(name))]


def _reply(place: Mapping[str, Any], **value: Any) -> dict[str, Any]:
    return {"_reply": Sealed(mark=place["mark"], value=value)}


def _argument(key: Key) -> Callable[..., Any]:
    def read(_next: Mapping[str, Any]) -> Any:
        if key.name not in _next["arguments"]:
            raise MissingInput(key.name)
        return storing.argument(key, _next["arguments"][key.name])

    return read
