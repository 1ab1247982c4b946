"""An agent: a graph in which a model and its tools take turns.

prompt -> model -> END
           ^  |
           |  v
           +- check -> for each valid call: dispatch -> that tool's subgraph
"""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from typing import Annotated, Any

from pydantic import Field, ValidationError
from typing_extensions import TypedDict

from agentflow import END, START, Context, Graph, InvalidGraph, Limit, Recover, StepLimitExceeded, append, event_loop
from agentflow.agents.llm import Llm, model_retry, read_price
from agentflow.agents.messages import Call, Message, Outcome, feedback, result_of, turns_taken, with_outcome
from agentflow.agents.output import ANSWER_TOOL, NoAnswer, Output
from agentflow.agents.recap import note_of_calls
from agentflow.agents.retriever import OrmRetriever
from agentflow.agents.schemas import Parameters, explain
from agentflow.agents.skills import Skill
from agentflow.agents.tools import BoundTool, Callee, Tool, function_callee, report_failure

_Instructions = str | Callable[[Context], str | Awaitable[str]]
_OWN_NODES = ("prompt", "model", "check", "dispatch")
_STEPS_A_TURN = 3  # model, check and the join
_TASK = Annotated[str, Field(description="The whole task. Nothing else of this conversation is passed on.")]


@dataclass(frozen=True, kw_only=True)
class _Spec:
    name: str
    llm: Llm
    instructions: _Instructions
    tools: tuple[Tool, ...]
    output: Any = str
    max_turns: int
    options: Mapping[str, Any]

    @property
    def options_for_tools(self) -> dict[str, Any]:
        """A graph's defaults stop at its subgraphs, but to an agent's author its tools are its steps."""
        return {option: self.options[option] for option in ("retry", "timeout", "hooks") if option in self.options}


class Agent(Graph):
    """A graph with the keys `prompt`, `messages` and `answer`. Each model call and each tool call is a step."""

    def __init__(
        self,
        name: str,
        model: Any = None,
        *,
        instructions: _Instructions = "",
        tools: Iterable[Any] = (),
        output: Any = str,
        max_turns: int = 20,
        price: tuple[Any, Any] | None = None,
        limits: Iterable[Limit] = (),
        **graph_options: Any,
    ) -> None:
        if isinstance(max_turns, bool) or not isinstance(max_turns, int) or max_turns < 1:
            raise InvalidGraph(f"Agent {name!r}: max_turns must be a whole number, 1 or more: got {max_turns!r}.")
        if not (isinstance(instructions, str) or callable(instructions)):
            raise InvalidGraph(f"Agent {name!r}: instructions must be text, or a function of ctx that returns text.")
        self._spec = _Spec(
            name=name,
            llm=Llm(model, read_price(price)).also_under(limits),
            instructions=instructions,
            tools=tuple(map(Tool, tools)),
            output=output,
            max_turns=max_turns,
            options={"max_steps": max(1000, _STEPS_A_TURN * max_turns + 2), **graph_options},
        )
        loop = _Loop(self._spec, is_tool=False)
        super().__init__(name, loop.state, **{"inputs": ["prompt"], **self._spec.options})
        loop.build(self)
        self._plan.required_inputs = ("prompt",)
        self._plan.check_depth()  # An agent that takes this one as a tool builds it again, recursively.


class _Loop:
    """An agent's steps. As a tool, an agent also writes `_outcome`, where a failure takes the answer's place."""

    def __init__(self, spec: _Spec, *, is_tool: bool) -> None:
        self._spec, self._is_tool = spec, is_tool
        self._output = Output(spec.name, spec.output)
        self._tools: dict[str, BoundTool] = {}
        for tool in spec.tools:
            if tool.name in self._tools or (self._output.offer and tool.name == ANSWER_TOOL):
                raise InvalidGraph(f"Agent {spec.name!r} has two tools named {tool.name!r}. Use Tool(..., name=...).")
            self._tools[tool.name] = BoundTool(tool, _callee(tool, spec), spec.options_for_tools)
        self._offers = [tool.offer for tool in self._tools.values()]
        keys = {
            "prompt": str,
            "messages": Annotated[list[Message], append],
            "answer": spec.output,
            "_calls": list[Call],
            "_call": Call,
            **({"_outcome": Outcome} if is_tool else {}),
        }
        self.state = TypedDict("AgentState", keys, total=False)  # type: ignore[misc]

    def build(self, graph: Graph) -> Graph:
        options = self._spec.options
        on_error = partial(self._recover, options.get("on_error")) if self._is_tool else None
        retry, limits = model_retry(options.get("retry")), self._spec.llm.limits
        graph.add("prompt", self._prompt)
        policies = {"cost": self._estimate, "retry": retry, "on_error": on_error, "limits": limits}
        graph.add("model", self._model, atomic=False, **policies)
        graph.add("check", self._check)
        graph.edge(START, "prompt", "model")
        graph.route("model", self._after_model, {"answered": END, "goes on": "check"})
        if not self._tools:
            graph.edge("check", "model")
            return graph
        nodes = {name: f"{name} tool" if name in _OWN_NODES else name for name in self._tools}
        graph.add("dispatch", lambda: None)
        graph.map("check", "dispatch", over="_calls", item="_call", join="model")
        graph.route("dispatch", lambda _call: _call["name"], nodes)
        for name, tool in self._tools.items():
            graph.add(nodes[name], tool.graph, **tool.node_options)
            graph.edge(nodes[name], "model")
        return graph

    def _prompt(self, prompt: str, messages: list[Message], ctx: Context) -> dict[str, Any]:
        from agentflow.agents.memory import unfinished_turns

        return {"messages": [*unfinished_turns(ctx, messages), {"role": "user", "content": prompt}]}

    def _estimate(self, messages: list[Message]) -> Decimal:
        instructions, output = self._spec.instructions, self._output.offer
        offers = [*self._offers, output] if output else self._offers
        return self._spec.llm.estimate(instructions if isinstance(instructions, str) else "", messages, offers)

    def _instructions(self, ctx: Context) -> str:
        given = self._spec.instructions
        text = given(ctx) if callable(given) else given
        if not inspect.isawaitable(text):
            return text
        _ = ctx.user  # loaded now, since an event loop may not query
        return event_loop.run(_awaited, text)

    def _model(self, messages: list[Message], ctx: Context) -> dict[str, Any]:
        spec = self._spec
        if turns_taken(messages) >= spec.max_turns:
            ctx.spend(0)
            raise StepLimitExceeded(f"Agent {spec.name!r} gave no answer within max_turns={spec.max_turns}.")
        reply = spec.llm.ask(self._instructions(ctx), messages, self._offers, output=self._output.offer, ctx=ctx)
        try:
            answer = self._output.read(reply)
        except NoAnswer:
            return {"messages": [reply]}
        accepted = [result_of(call, "ok", "Answer accepted.") for call in reply["tool_calls"]]
        return self._with_outcome({"messages": [reply, *accepted], "answer": answer})

    def _with_outcome(self, update: Mapping[str, Any]) -> dict[str, Any]:
        return with_outcome(update) if self._is_tool else dict(update)

    def _recover(self, own: Callable[[Any], Recover | None] | None, failure: Any) -> Recover | None:
        recovery = own(failure) if own else None
        if recovery is None:
            return report_failure(failure, note_of_calls(failure.state))
        if recovery._again or recovery._gives_up:
            return recovery
        return Recover.result(self._with_outcome(recovery._update or {}))

    def _after_model(self, messages: list[Message]) -> str:
        """Reads only the messages, so that an edit or a fork here goes the way that they now say."""
        replied = bool(messages) and messages[-1]["role"] == "assistant"
        return "goes on" if replied and self._output.objection(messages[-1]) else "answered"

    def _check(self, messages: list[Message]) -> dict[str, Any]:
        """Sends what is wrong with the reply back to the model, and passes its valid calls on."""
        reply = messages[-1]
        if not reply.get("tool_calls"):
            return {"_calls": [], "messages": [feedback(self._output.objection(reply) or "Go on.")]}
        faults = [(call, self._fault(call, reply)) for call in reply["tool_calls"]]
        return {
            "_calls": [call for call, fault in faults if fault is None],
            "messages": [result_of(call, "invalid", fault) for call, fault in faults if fault is not None],
        }

    def _fault(self, call: Call, reply: Message) -> str | None:
        if reply.get("cut_off"):  # Arguments that never arrived would pass as their defaults.
            return "Your reply was cut off at the length limit, so this call did not run. Give a shorter one."
        if self._output.offer and call["name"] == ANSWER_TOOL:
            return self._output.objection(reply) or "Call it again."
        if call["name"] not in self._tools:
            return f"There is no tool {call['name']!r:.100}. The tools are: {', '.join(self._tools) or 'none'}."
        try:
            self._tools[call["name"]].parameters.parse(call["arguments"])
        except ValidationError as error:
            return explain(error)
        return None


async def _awaited(text: Awaitable[str]) -> str:
    return await text


def _callee(tool: Tool, caller: _Spec) -> Callee:
    target, limits = tool._target, tool._options.get("limits")
    if isinstance(target, OrmRetriever):
        return target._callee(caller.llm.also_under(limits), caller.options_for_tools)
    if isinstance(target, Agent):
        spec = replace(target._spec, llm=target._spec.llm.also_under(limits))
        return _sub_agent(spec, f"Hands a task to the agent {target.name}. {_opening(spec.instructions)}".strip())
    if isinstance(target, Skill):
        spec = replace(
            caller,
            name=tool.name,
            llm=caller.llm.or_instead(target._model).also_under(limits),
            instructions=target._full_instructions(),
            tools=target._permitted_tools(),
            output=str,
            options={**caller.options_for_tools, "max_steps": caller.options["max_steps"]},
        )
        return _sub_agent(spec, target.description)
    if hasattr(target, "_as_tool"):  # made by from_pydantic
        callee: Callee = target._as_tool(limits)
        return callee
    return function_callee(tool)


def _opening(instructions: Any) -> str:
    """The first paragraph of a sub-agent's instructions, which tells its supervisor what it is for."""
    opening = instructions.strip().partition("\n\n")[0] if isinstance(instructions, str) else ""
    return f"Its brief: {opening[:500]}" if opening else ""


def _sub_agent(spec: _Spec, description: str) -> Callee:
    loop = _Loop(spec, is_tool=True)
    graph = loop.build(Graph(spec.name, loop.state, **spec.options))
    return Callee(description, Parameters(f"Agent {spec.name!r}", {"prompt": _TASK}), graph)
