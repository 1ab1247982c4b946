"""Calls that may have acted, and that the model would make again as new calls, under new idempotency keys.

pydantic-ai keeps only the words of a failure that it hands to the model, so each toolset is watched from within.
"""

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from pydantic import ValidationError
from pydantic_ai import RunContext
from pydantic_ai.toolsets import AbstractToolset, DynamicToolset, WrapperToolset
from pydantic_ai.toolsets.function import FunctionToolsetTool

from agentflow import AgentflowError
from agentflow.agents.wrapped.routine import Request, context, making
from agentflow.graph.outside_errors import _chain, may_have_acted

MCP_KEY = "agentflow/idempotency-key"
_REFUSALS = (-32601, -32602)  # JSON-RPC's "method not found" and "invalid params"


def about(request: Request, *, used_its_key: bool) -> AgentflowError | None:
    """For a call that raised: the error that fails its step, so that a person decides, and a retry keeps the key."""
    error = request.raised
    if error is None or request.about.get("is_repeatable"):
        return None
    is_cut_short = isinstance(error, asyncio.CancelledError | ValidationError)  # by its timeout, or reading a reply
    if not (_server_failed(error) or (used_its_key and (is_cut_short or may_have_acted(error)))):
        return None
    cause = "It timed out" if isinstance(error, asyncio.CancelledError) else f"It raised {type(error).__name__}"
    words = "" if is_cut_short else f": {str(error)[:200].rstrip('.')}"
    return AgentflowError(
        f"It is not known whether {request.key} acted. {cause}{words}. Find out, then retry or cancel."
    )


def is_repeatable(params: Any) -> bool:
    """Whether its tool is marked so, as by an MCP server."""
    tool = getattr(getattr(params, "tool", None) or params, "tool_def", None)
    return bool(tool and tool.annotations and (tool.annotations.read_only or tool.annotations.idempotent))


def _server_failed(error: BaseException) -> bool:
    """An MCP tool's own error is a result. One of the protocol, such as a proxy's 504, says nothing of the tool."""
    mcp = sys.modules.get("pydantic_ai.mcp")
    links: Any = _chain(error)
    return bool(mcp and any(isinstance(one, mcp.McpError) and one.error.code not in _REFUSALS for one in links))


async def watch(call: Callable[..., Awaitable[Any]], *args: Any) -> Any:
    try:
        return await call(*args)
    except BaseException as error:
        if request := making.get():
            request.raised = error
        raise


def watch_function(params: Any) -> Any:
    """The parameters of any operation, with the function watched if it calls one."""
    if not isinstance(tool := getattr(params, "tool", None), FunctionToolsetTool):
        return params
    return replace(params, tool=replace(tool, call_func=partial(watch, tool.call_func)))


def watch_server(toolset: AbstractToolset[Any]) -> None:
    """In place, since a copy would not share the server's session. Outside a run it changes nothing."""
    server: Any = toolset
    mcp = sys.modules.get("pydantic_ai.mcp")
    if mcp and isinstance(server, mcp.MCPToolset) and not isinstance(server.process_tool_call, _Keyed):
        server.process_tool_call = _Keyed(server.process_tool_call)


def watch_dynamic(toolset: DynamicToolset[Any]) -> DynamicToolset[Any]:
    last: list[_Watched] = []

    async def build(ctx: RunContext[Any]) -> AbstractToolset[Any] | None:
        built = toolset.toolset_func(ctx)
        if (inner := await built if inspect.isawaitable(built) else built) is None:
            return None
        if not last or last[0].wrapped is not inner:  # The same toolset again is not closed and opened.
            inner.apply(watch_server)
            last[:] = [_Watched(inner)]
        return last[0]

    watched = copy(toolset)
    watched.toolset_func = build
    return watched


class _Watched(WrapperToolset[Any]):
    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: Any) -> Any:
        return await watch(super().call_tool, name, tool_args, ctx, tool)


@dataclass
class _Keyed:
    """A server's `process_tool_call`, which sends the step's idempotency key in the call's `_meta`."""

    own: Callable[..., Awaitable[Any]] | None

    async def __call__(self, ctx: RunContext[Any], send: Any, name: str, arguments: dict[str, Any]) -> Any:
        request, sent = making.get(), []

        async def keyed(name: str, args: dict[str, Any], *, metadata: dict[str, Any] | None = None, **more: Any) -> Any:
            if (name, args) not in sent:  # The host's hook may make several calls, or one call again.
                sent.append((name, dict(args)))
            key = f"{context().idempotency_key}-{sent.index((name, args))}"
            return await send(name, args, metadata={MCP_KEY: key, **(metadata or {})}, **more)

        # The calls of an agent that a tool runs are not replayed, so no key would tell them apart.
        chosen = keyed if request and request.about.get("call_id") == ctx.tool_call_id else send
        return await watch(partial(self.own, ctx, chosen) if self.own else chosen, name, arguments)
