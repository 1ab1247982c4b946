"""Runs a pydantic-ai agent as a graph. Importing this package does not import pydantic-ai.

The agent's own coroutine decides what comes next. It stops at each call, a step makes that call, and the step's
checkpoint adds the outcome to a journal, from which the coroutine is rebuilt after a pause or a crash.

    graph, waits, survey, storing        The graph, its reviews and waits, and what is read off the agent to build them.
    steps, turn, doubt, attachments      One visit, what lasts from a prompt to its answer, calls in doubt, and files.
    durability, transcript, serving      The hooks in pydantic-ai: for calls, for `messages`, and for a model request.
    deciding                             The hooks' side of approvals, deferred calls and retries.
    routine, shelf, failures, savepoint  The replay mechanism, which knows nothing of pydantic-ai.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from agentflow import Graph, Limit, Review
from agentflow.agents.extra import needs_extra
from agentflow.agents.wrapped.routine import context

__all__ = ["context", "from_pydantic"]


def from_pydantic(
    agent: Any,
    *,
    name: str | None = None,
    state: Any = None,
    deps: Callable[..., Any] | None = None,
    approval: Review | Mapping[str, Review] | None = None,
    price: tuple[Any, Any] | None = None,
    limits: Iterable[Limit] = (),
    usage_limits: Any = None,
    **graph_options: Any,
) -> Graph:
    """A graph that runs a `pydantic_ai.Agent` as it is. Each model request and each tool call is a checkpoint."""
    with needs_extra():
        from agentflow.agents.wrapped.graph import WrappedAgent, read_spec

    return WrappedAgent(read_spec(agent, name, state, deps, approval, price, limits, usage_limits, graph_options))


def __getattr__(name: str) -> Any:
    if name != "Durability":
        raise AttributeError(f"agentflow.agents has no attribute {name!r}")
    with needs_extra():
        from agentflow.agents.wrapped.durability import Durability

    return Durability
