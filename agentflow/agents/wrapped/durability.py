"""The pydantic-ai capability that turns each of an agent's calls into a request to its routine."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from decimal import Decimal
from functools import partial
from itertools import count
from typing import Any

from pydantic_ai import Agent, RunContext
from pydantic_ai import durable_exec as durable
from pydantic_ai.capabilities import ValidatedToolArgs
from pydantic_ai.exceptions import ModelRetry, UserError
from pydantic_ai.messages import ModelResponse, ToolCallPart
from pydantic_ai.models import Model
from pydantic_ai.output import OutputContext
from pydantic_ai.tools import DeferredToolRequests, DeferredToolResults, ToolDefinition
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset, ExternalToolset
from pydantic_core import to_json

from agentflow import InvalidState
from agentflow.agents.wrapped import deciding, doubt, serving
from agentflow.agents.wrapped.routine import Request
from agentflow.agents.wrapped.turn import LOOKUP, MODEL, OUTSIDE, TOOL, Turn, current_turn

_within: ContextVar[str | None] = ContextVar("within", default=None)
"""The kind of the call whose body is running. An agent that it starts is part of that call."""


class Durability(durable.BaseDurabilityCapability[Any]):
    """Makes an agent's calls steps of the run that `from_pydantic` is driving. Outside one, it does nothing."""

    engine_spec = durable.DurabilityEngineSpec(
        engine_name="agentflow",
        durable_unit_noun="step",
        durable_container_noun="run",
        codec=durable.JSON_CODEC,
        toolset_lifecycles={"function": "enter-always", "mcp": "enter-in-durable-unit", "dynamic": "enter-never"},
        sequential_tools_in_durable_context=True,
    )

    @property
    def in_durable_context(self) -> bool:
        return current_turn.get() is not None and _within.get() is None

    def get_durable_operation_backend(self) -> durable.DurableOperationBackend[Any]:
        return _Backend()

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any] | None:
        names = (f"{self.name}-{number}" for number in count(1))
        return toolset.visit_and_replace(partial(self._journaled, names)) if self.in_durable_context else None

    def get_wrapper_model(self, model: Model) -> Model | None:
        if (turn := current_turn.get()) is None or _within.get() != MODEL:
            return None
        return serving.Served(model, turn)

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[Any], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if (turn := current_turn.get()) is None or not self.in_durable_context:
            return None
        approvals = {call.tool_call_id: await deciding.ask(turn, ctx, call, requests) for call in requests.approvals}
        calls = {call.tool_call_id: await deciding.wait(turn, call) for call in requests.calls}
        return requests.build_results(approvals=approvals, calls=calls, metadata=requests.metadata)

    async def before_tool_execute(
        self, ctx: RunContext[Any], *, call: ToolCallPart, tool_def: ToolDefinition, args: ValidatedToolArgs
    ) -> ValidatedToolArgs:
        """The last hook before a tool, since this capability is the innermost."""
        if (turn := current_turn.get()) and self.in_durable_context:
            await deciding.require_approval(turn, call, tool_def, args)
        return args

    async def wrap_output_process(
        self, ctx: RunContext[Any], *, output_context: OutputContext, output: Any, handler: Any
    ) -> Any:
        """An output function may write, as a tool does, so it is a step like one."""
        if (turn := current_turn.get()) is None or not self.in_durable_context or not output_context.has_function:
            return await handler(output)

        async def body() -> Any:
            try:
                with _inside(turn, TOOL):
                    return {"result": [turn.spec.answer.encode(await doubt.watch(handler, output), None)]}
            except Exception as error:
                if isinstance(error.__cause__, ModelRetry):  # The journal keeps that, and pydantic-ai wraps it again.
                    raise error.__cause__ from None
                raise

        stored = await turn.routine.call(Request(TOOL, f"the output function {output_context.function_name}", body))
        return turn.spec.answer.decode(stored["result"][0], None)

    async def durable_sleep(self, seconds: float) -> None:
        """A replay does not wait again."""
        if not ((turn := current_turn.get()) and turn.routine.is_replaying):
            await super().durable_sleep(seconds)

    # Other engines send calls to other processes, so they need an id for each toolset and model. We need none.

    def _bind_to_agent(self, agent: Any) -> None:
        pass

    def _journaled(self, names: Iterator[str], leaf: AbstractToolset[Any]) -> AbstractToolset[Any]:
        name = next(names)  # The same in every process, since the model sees it around the toolset's instructions.
        if isinstance(leaf, ExternalToolset):
            return leaf
        if (mcp := sys.modules.get("pydantic_ai.mcp")) and isinstance(leaf, mcp.MCPToolset) and leaf.id is None:
            leaf.id = name  # A run keeps each server's session and tools under its id.
        doubt.watch_server(leaf)
        if wrapped := self._wrap_leaf_toolset(doubt.watch_dynamic(leaf) if isinstance(leaf, DynamicToolset) else leaf):
            return wrapped
        custom = DynamicToolset[Any](lambda ctx: leaf, per_run_step=False, id=name)
        return self._wrap_leaf_toolset(doubt.watch_dynamic(custom)) or leaf

    @property
    def _registered_models(self) -> dict[str, Model]:
        turn = current_turn.get()
        return {**super()._registered_models, **(turn.models if turn else {})}

    def _model_id_for_request(self, ctx: RunContext[Any], request_context: Any) -> str | None:
        """Also keeps a model that was given by name from being built, with a new client, for each request."""
        try:
            name = super()._model_id_for_request(ctx, request_context)
        except UserError:
            name = f"model-{id(request_context.model)}"
        if turn := current_turn.get():
            turn.last_model = request_context.model
            if name and name not in self._registered_models:
                turn.models[name] = request_context.model
        return name


class _Backend(durable.DurableOperationBackend[Any]):
    def bind(self, operation: durable.DurableOperation[Any, Any, Any]) -> Any:
        return _Bound(operation)

    def config_for_tool(self, operation: Any, *, tool: object | None, tool_name: str) -> Any:
        return {}

    def registrations(self) -> Sequence[Callable[..., object]]:
        return ()

    def execution_attempt(self) -> int:
        turn = current_turn.get()
        return turn.routine.ctx.attempt if turn else 1


class _Bound:
    def __init__(self, operation: durable.DurableOperation[Any, Any, Any]) -> None:
        self.operation = operation

    async def __call__(self, params: Any, *, config: object | None = None) -> Any:
        if (turn := current_turn.get()) is None or _within.get():
            return await self.operation.handler(params)
        kind, key = _identify(self.operation.operation_id, params)

        async def body() -> Any:
            with _inside(turn, kind):
                result = await self.operation.handler(doubt.watch_function(params))
            return self._stored(key, result, _charge(turn, params, result) if kind == MODEL else None)

        about: dict[str, Any] = {"recurs": kind == LOOKUP, "is_repeatable": doubt.is_repeatable(params)}
        if isinstance(self.operation.operation_id, durable.ToolsetCallToolId):
            about["call_id"] = params.ctx.tool_call_id
        elif kind == MODEL and isinstance(params, durable.ModelRequestParams):
            turn.last_request, about["history"] = params, params.messages
        stored = await turn.routine.call(Request(kind, key, body, about))
        if "cost" in stored:
            turn.last_cost = Decimal(stored["cost"])
            turn.unreported_cost = (turn.unreported_cost or 0) + turn.last_cost
        return self.operation.result_codec.load(stored["result"])

    def _stored(self, key: str, result: Any, cost: Decimal | None) -> dict[str, Any]:
        try:
            stored = {"result": self.operation.result_codec.dump(result)}
            to_json(stored)
        except (ValueError, TypeError) as error:
            raise InvalidState(
                f"The result of {key} cannot be stored: {str(error)[:200]}. It must be what pydantic can write as JSON."
            ) from None
        return stored if cost is None else {**stored, "cost": str(cost)}


@contextmanager
def _inside(turn: Turn, kind: str) -> Iterator[None]:
    """An executor that the agent has chosen would take its tools out of the step's transaction."""
    within = _within.set(kind)
    try:
        with durable.durable_unit_scope(), Agent.using_thread_executor(turn.routine):
            yield
    finally:
        _within.reset(within)


def _charge(turn: Turn, params: Any, result: Any) -> Decimal | None:
    response = getattr(result, "response", result)
    if not isinstance(response, ModelResponse):
        return None
    return serving.charge(turn, getattr(params, "messages", []), response)


def _identify(operation: durable.DurableOperationId, params: Any) -> tuple[str, str]:
    """A call's kind and key. A key names no model or toolset, so that a deploy may change those under a run."""
    match operation:
        case durable.ModelRequestId():
            return MODEL, "a model request"
        case durable.ModelCompactMessagesId():
            return MODEL, "a compaction"
        case durable.ToolsetCallToolId(toolset_kind=source):
            return OUTSIDE if source == "mcp" else TOOL, f"the call of {params.name} ({params.ctx.tool_call_id})"
        case durable.ToolsetValidateToolArgumentsId():
            return LOOKUP, f"a check of the arguments of {params.name}"
        case durable.ToolsetGetToolsId():
            return LOOKUP, "a list of tools"
        case durable.ToolsetGetInstructionsId():
            return LOOKUP, "a server's instructions"
        case durable.ModelCountTokensId():
            return LOOKUP, "a count of tokens"
        case durable.EventStreamHandlerId():
            return LOOKUP, "an event for the handler"
        case durable.CapabilityOperationId(capability_id=capability, operation=name):
            call = params.run_context.tool_call_id
            return OUTSIDE, f"the operation {capability}.{name}" + (f" ({call})" if call else "")
    return OUTSIDE, f"the operation {type(operation).__name__}"
