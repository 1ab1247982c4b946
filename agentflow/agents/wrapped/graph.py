"""A wrapped agent's graph. After each step, the agent's own code has said which node comes next.

prompt -> model | tool | outside -> any of those, END, or: approval | deferred -> tool
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, get_type_hints

from pydantic_ai import UsageLimits
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.exceptions import UserError
from typing_extensions import TypedDict, is_typeddict

from agentflow import END, START, AgentflowError, Context, File, Graph, InvalidGraph, Recover, Review, append
from agentflow.agents.agent import _TASK
from agentflow.agents.llm import Llm, model_retry, read_price
from agentflow.agents.messages import Message, Outcome, with_outcome
from agentflow.agents.recap import note_of_calls
from agentflow.agents.schemas import Parameters
from agentflow.agents.tools import Callee, report_failure
from agentflow.agents.wrapped import steps, survey, waits
from agentflow.agents.wrapped.durability import Durability
from agentflow.agents.wrapped.sealed import Record, Sealed
from agentflow.agents.wrapped.turn import APPROVAL, DEFERRED, MODEL, OUTSIDE, TOOL, Spec
from agentflow.errors import _suggest
from agentflow.graph.codec import RESERVED, Key
from agentflow.graph.functions import is_async, required
from agentflow.graph.outside_errors import may_have_acted

_OWN_KEYS = {
    "prompt": str,
    "attachments": list[File],
    "messages": Annotated[list[Message], append],
    "_next": Record,
    "_reply": Record,
    "_journal": Annotated[list[Record], append],
    "_files": Annotated[list[File], append],
    "_history": Annotated[list[dict[str, Any]], append],
}


def read_spec(
    agent: Any,
    name: Any,
    state: Any,
    deps: Any,
    approval: Any,
    price: Any,
    limits: Any,
    usage_limits: Any,
    options: Mapping[str, Any],
) -> Spec:
    if not isinstance(agent, AbstractAgent):
        raise InvalidGraph(f"from_pydantic takes a pydantic_ai.Agent, not {agent!r:.100}.")
    if not (name := name or agent.name):
        raise InvalidGraph("The agent has no name, by which its runs would be stored. Give it or from_pydantic name=.")
    try:
        if not Durability.from_agent(agent):
            Durability(name=name).for_agent(agent)
    except UserError as error:
        raise InvalidGraph(f"Agent {name!r} cannot run durably. {error}") from None
    if not isinstance(usage_limits, UsageLimits | None):
        raise InvalidGraph(f"Agent {name!r}: usage_limits takes a pydantic_ai.UsageLimits, not {usage_limits!r:.100}.")
    keys = _keys(name, state)
    if deps is not None and (not callable(deps) or is_async(deps)):
        raise InvalidGraph(f"Agent {name!r}: deps takes a sync function of state, which returns the dependencies.")
    for key in {*required(deps)} - {*keys, *RESERVED, "prompt", "attachments", "messages"} if deps else ():
        raise InvalidGraph(f"Agent {name!r}: deps takes {key!r}, which is no key of state=. {_suggest(key, keys)}")
    reviews, review = (dict(approval), None) if isinstance(approval, Mapping) else ({}, approval)
    if not all(isinstance(one, Review) for one in [*reviews.values(), *([] if review is None else [review])]):
        raise InvalidGraph(f"Agent {name!r}: approval takes a Review, or a dict of them by the tool's name.")
    return Spec(
        agent=agent,
        name=name,
        keys=keys,
        answer=Key("answer", survey.answer_type(agent.output_type)),
        deps=deps,
        reviews=reviews,
        review=review,
        llm=Llm(price=read_price(price)).also_under(limits),
        usage_limits=usage_limits,
        options=options,
    )


def _keys(name: str, state: Any) -> dict[str, Any]:
    if state is None:
        return {}
    if not is_typeddict(state):
        raise InvalidGraph(f"Agent {name!r}: state takes a TypedDict class, not {state!r:.100}.")
    try:
        keys = get_type_hints(state, include_extras=True)
    except (NameError, AttributeError) as error:
        raise InvalidGraph(
            f"Agent {name!r}: its state cannot be resolved: {error}. Import it at module level."
        ) from None
    for key in keys.keys() & {*_OWN_KEYS, "answer", "_outcome", "_call", "_answer"}:
        raise InvalidGraph(f"Agent {name!r}: {key!r} is one of the agent's own keys. Leave it out of state.")
    return keys


class WrappedAgent(Graph):
    def __init__(self, spec: Spec, *, is_tool: bool = False) -> None:
        self._spec, self._is_tool = spec, is_tool
        keys = {**_OWN_KEYS, "answer": spec.answer.annotation, **spec.keys}
        state = TypedDict("AgentState", keys | ({"_outcome": Outcome} if is_tool else {}), total=False)  # type: ignore[misc]
        super().__init__(spec.name, state, **{"inputs": ["prompt", "attachments", *spec.keys], **spec.options})
        self._plan.required_inputs = ("prompt",)
        tools, may_have_others = survey.tools(spec.agent)
        self._check_gates(tools, may_have_others=may_have_others)

        self.add("prompt", steps.begin)
        retry, limits = model_retry(spec.options.get("retry")), spec.llm.limits
        self._add_step(MODEL, atomic=False, retry=retry, limits=limits, cost=lambda _next: _next.get("reserve", 0))
        self._add_step(TOOL)
        self._add_step(OUTSIDE, atomic=False)
        subgraphs = {APPROVAL: waits.approvals(spec, tools), DEFERRED: waits.deferrals([*tools, *spec.reviews])}
        for node, (subgraph, options) in subgraphs.items():
            self.add(node, subgraph, **options)
            self.edge(node, TOOL)
        self.edge(START, "prompt")
        self.route("prompt", _heading, [MODEL, OUTSIDE])

    def _check_gates(self, tools: Mapping[str, survey.Known], *, may_have_others: bool) -> None:
        """A misspelt name would leave the tool that was meant ungated."""
        for name in self._spec.reviews:
            where = f"Agent {self.name!r}: approval names {name!r}"
            if name not in tools and not may_have_others:
                raise InvalidGraph(f"{where}, which is none of its tools. {_suggest(name, tools)}")
            if name in tools and tools[name].is_external:
                raise InvalidGraph(f"{where}, which runs outside the agent, so no review here could hold it back.")

    def _add_step(self, node: str, **options: Any) -> None:
        def step(state: Mapping[str, Any], ctx: Context) -> dict[str, Any]:
            update = steps.step(self._spec, node, state, ctx)
            return self._with_outcome(update) if "answer" in update else update

        on_error = partial(self._recover, self._spec.options.get("on_error"))
        self.add(node, step, on_error=on_error, **options)
        self.route(node, _heading, [MODEL, TOOL, OUTSIDE, APPROVAL, DEFERRED, END])

    def _with_outcome(self, update: Mapping[str, Any]) -> dict[str, Any]:
        return with_outcome(update) if self._is_tool else dict(update)

    def _recover(self, own: Callable[[Any], Recover | None] | None, failure: Any) -> Recover | None:
        """The agent cannot go on from a call that has no outcome, so a `Recover.result` ends its turn."""
        recovery = own(failure) if own else None
        if recovery and (recovery._again or recovery._gives_up):
            return recovery
        if recovery:
            recovery = Recover.result(self._with_outcome(recovery._update or {}))
        elif self._is_tool and not _is_in_doubt(failure):
            recovery = report_failure(failure, note_of_calls(failure.state))
        return recovery and Recover.result(
            {**(recovery._update or {}), "_next": Sealed(failure.state["_next"], node=END)}
        )

    def _as_tool(self, limits: Any) -> Callee:
        spec = replace(self._spec, llm=self._spec.llm.also_under(limits))
        for key in {*required(spec.deps)} & spec.keys.keys() if spec.deps else ():
            raise InvalidGraph(
                f"Agent {spec.name!r} cannot be a tool, since it gets only a prompt, and its deps needs {key!r}. "
                "Give that parameter a default, or read ctx.user."
            )
        description = f"Hands a task to the agent {spec.name}. {spec.agent.description or ''}".strip()
        parameters = Parameters(f"Agent {spec.name!r}", {"prompt": _TASK})
        return Callee(description, parameters, WrappedAgent(spec, is_tool=True))


def _heading(_next: Mapping[str, Any]) -> str:
    return str(_next["node"])


def _is_in_doubt(failure: Any) -> bool:
    """The calling model would hand over the task again, and the tool would act under a new idempotency key."""
    if failure.node == MODEL:
        return False
    is_ours = isinstance(failure.error, AgentflowError)  # such as for a result that cannot be stored
    return bool(failure.node == OUTSIDE or failure.attempt > 1 or is_ours or may_have_acted(failure.error))
