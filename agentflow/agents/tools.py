"""A tool call as a subgraph whose state is the tool's parameters: the tool runs, then its result is reported."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, get_type_hints

from asgiref.sync import iscoroutinefunction, sync_to_async
from django.core.exceptions import ImproperlyConfigured
from pydantic import ValidationError
from typing_extensions import TypedDict

from agentflow import (
    END,
    START,
    Answer,
    BudgetExceeded,
    Context,
    Graph,
    InvalidGraph,
    Recover,
    Review,
    append,
    event_loop,
)
from agentflow.agents.messages import Call, Message, Outcome, failed, rejection, remarks, result_of
from agentflow.agents.results import shown
from agentflow.agents.schemas import Offer, Parameters, keyword_signature
from agentflow.graph.functions import signature
from agentflow.graph.outside_errors import may_have_acted

_NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")  # what every provider accepts
_NOT_UNDONE = "\n\nWhatever the tool did before this error still stands."


class Tool:
    """A function, Agent, Skill or OrmRetriever, with another name or with node options such as `approval`."""

    def __init__(self, fn: Any, *, name: str | None = None, **node_options: Any) -> None:
        if isinstance(fn, Tool):
            fn, name, node_options = fn._target, name or fn.name, {**fn._options, **node_options}
        own_name = getattr(fn, "_tool_name", None) or getattr(fn, "__name__", None) or getattr(fn, "name", None)
        self.name: str = name or own_name or ""
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise InvalidGraph(
                f"{self.name or fn!r} cannot name a tool. Wrap it in Tool(..., name=...), "
                "with 1 to 64 letters, digits, underscores or hyphens."
            )
        for option in {"takes", "gives", "optional"} & node_options.keys():
            raise InvalidGraph(f"Tool {self.name!r}: {option} does not apply, since the model supplies the arguments.")
        self._target: Any = fn
        self._options: dict[str, Any] = node_options

    def __repr__(self) -> str:
        return f"<Tool {self.name}>"


@dataclass(frozen=True)
class Callee:
    """What runs for a call. `action` is a step or a graph that reads the parameters and writes `_outcome`."""

    description: str
    parameters: Parameters
    action: Callable[..., Any] | Graph


class BoundTool:
    """One tool of one agent. `defaults` are the agent's graph options that also apply to its tools."""

    def __init__(self, tool: Tool, callee: Callee, defaults: Mapping[str, Any]) -> None:
        self.name = tool.name
        self.parameters = callee.parameters
        self.offer = Offer(tool.name, callee.description, callee.parameters.schema)
        self.node_options = {
            "takes": {"_call": "_call", **{name: self._argument(name) for name in self.parameters.types}},
            "gives": {"_messages": "messages"},
            "aliases": tool._options.get("aliases", ()),
        }
        keys = {"_call": Call, "_answer": Answer, "_outcome": Outcome, "_messages": Annotated[list[Message], append]}
        state = TypedDict("ToolState", {**self.parameters.types, **keys}, total=False)  # type: ignore[misc]
        self.graph = Graph(tool.name, state, **defaults)

        options = dict(tool._options)
        if isinstance(options.get("approval"), Review):
            options["approval"] = _reported(options["approval"], tool.name)
        if isinstance(callee.action, Graph):
            options.pop("limits", None)  # they are on its model calls
            options |= {"takes": {name: name for name in self.parameters.types}, "gives": {"_outcome": "_outcome"}}
        else:
            options["on_error"] = partial(_recover, options.get("on_error"), options.get("atomic", True))
        self.graph.add(tool.name, callee.action, **options)
        former = [f"{alias}_result" for alias in tool._options.get("aliases", ())]
        self.graph.add(_report_node(tool.name), self._report, aliases=former)
        self.graph.edge(START, tool.name, _report_node(tool.name), END)

    def _argument(self, name: str) -> Callable[[Call], Any]:
        return lambda _call: self.parameters.parse(_call["arguments"])[name]

    def _report(self, state: Mapping[str, Any]) -> dict[str, Any]:
        call, answer, outcome = state["_call"], state.get("_answer"), state.get("_outcome")
        comment = answer.comment if answer else ""
        if outcome is None:
            return {"_messages": [result_of(call, "rejected", rejection(answer and answer.username, comment))]}
        content = outcome["content"] if outcome["status"] == "ok" else f"The call failed. {outcome['content']}"
        changed = self._changes(state)
        notes, changes = remarks(changed, comment), remarks(changed, "")
        result = result_of(call, outcome["status"], f"{content}\n\n{notes}" if notes else content)
        shown = f"{content}\n\n{changes}" if changes else content
        return {"_messages": [{**result, "comment_at": len(shown)} if comment else result]}

    def _changes(self, state: Mapping[str, Any]) -> dict[str, Any]:
        try:
            asked = self.parameters.parse(state["_call"]["arguments"])
        except ValidationError:  # The tool has run, so its result must get through even if its code has changed.
            asked = {}
        return {name: state[name] for name in asked if name in state and state[name] != asked[name]}


def function_callee(tool: Tool) -> Callee:
    function, owner = tool._target, f"Tool {tool.name!r}"
    if not callable(function) or isinstance(function, type):
        raise InvalidGraph(f"{owner} must be a function, an Agent, a Skill or an OrmRetriever, not {function!r}.")
    inner = function.func if isinstance(function, partial) else function
    body = inner if inspect.isroutine(inner) else type(inner).__call__
    if inspect.isgeneratorfunction(body) or inspect.isasyncgenfunction(body):
        raise InvalidGraph(f"{owner} cannot be a generator. Return its result, and use ctx.emit for progress.")
    declared = signature(function).parameters
    # What a partial has fixed is the developer's choice, and not the model's to override.
    fixed = {"ctx", *(function.keywords if isinstance(function, partial) else ())}
    chosen = [parameter for name, parameter in declared.items() if name not in fixed]
    parameters = _parameters(owner, body, chosen)

    def arguments(given: dict[str, Any]) -> dict[str, Any]:
        return {**given, "ctx": _ToolContext(given["ctx"], tool.name)} if "ctx" in given else given

    def step(**given: Any) -> dict[str, Any]:
        result = function(**arguments(given))
        # A plain decorator hides that a function is async, and its work must not be reported undone.
        return event_loop.run(_returned_later, result) if inspect.isawaitable(result) else _returned(result)

    async def async_step(**given: Any) -> dict[str, Any]:
        return await _returned_later(function(**arguments(given)))

    action: Any = async_step if iscoroutinefunction(body) else step
    action.__signature__ = keyword_signature({**parameters.types, **({"ctx": Any} if "ctx" in declared else {})}, {})
    return Callee(inspect.getdoc(inner) or "", parameters, action)


def _parameters(owner: str, function: Any, chosen: list[inspect.Parameter]) -> Parameters:
    try:
        hints = get_type_hints(function, localns={"Context": Context}, include_extras=True)
    except (NameError, AttributeError) as error:
        raise InvalidGraph(
            f"{owner}: its annotations cannot be resolved: {error}. Import it at module level."
        ) from None
    types, defaults = {}, {}
    for parameter in chosen:
        name = parameter.name
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise InvalidGraph(f"{owner}: the model gives arguments by name, so {parameter} must be a plain parameter.")
        if name == "state" or name.startswith("_"):
            raise InvalidGraph(f"{owner}: `state` and names that start with _ are reserved. Rename {name!r}.")
        types[name] = hints.get(name, Any)
        if parameter.default is not parameter.empty:
            defaults[name] = parameter.default
        if parameter.default is None:
            types[name] = types[name] | None
    return Parameters(owner, types, defaults)


def _returned(value: Any) -> dict[str, Any]:
    return {"_outcome": {"status": "ok", "content": shown(value)}}


async def _returned_later(result: Awaitable[Any]) -> dict[str, Any]:
    return await sync_to_async(_returned)(await result)  # Reading a queryset queries.


def report_failure(failure: Any, note: str = "") -> Recover | None:
    """Hands a failure to the calling model. A fault in the set-up fails the run, so that someone mends it."""
    if isinstance(failure.error, ImproperlyConfigured | InvalidGraph | BudgetExceeded):
        return None
    return Recover.result({"_outcome": failed(failure.error, note)})


def _recover(own: Callable[[Any], Recover | None] | None, atomic: bool, failure: Any) -> Recover | None:
    """A tool's own `on_error` comes first, and its `Recover.result` stands for what the tool returns."""
    recovery = own(failure) if own else None
    if recovery is None:
        # It may have acted. The model would call again under a new idempotency key, where `runs.retry` keeps the key.
        # So may an earlier attempt, whatever this one met.
        is_in_doubt = not atomic and (failure.attempt > 1 or may_have_acted(failure.error))
        return None if is_in_doubt else report_failure(failure, "" if atomic else _NOT_UNDONE)
    return recovery if recovery._again or recovery._gives_up else Recover.result(_returned(recovery._update))


def _report_node(tool: str) -> str:
    return f"{tool}_result"


def _reported(review: Review, tool: str) -> Review:
    """The review, made to hand a rejection to the model instead of ending the run."""
    if review.routes or review.into:
        raise InvalidGraph(f"Tool {tool!r}: its review cannot have routes or into, since the answer goes to the model.")
    return replace(review, routes={"reject": _report_node(tool)}, into="_answer")


class _ToolContext:
    """A step's context, except that a rejected `ask` is reported like a rejected approval."""

    def __init__(self, ctx: Context, tool: str) -> None:
        self._ctx, self._tool = ctx, tool

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ctx, name)

    def ask(self, key: str, review: Review) -> Answer:
        return self._ctx.ask(key, _reported(review, self._tool))
