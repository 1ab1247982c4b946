"""What lasts from a prompt to its answer, in memory. A replay rebuilds all of it."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from pydantic_ai.durable_exec import ModelRequestParams
from pydantic_ai.models import Model

from agentflow import Review
from agentflow.agents.llm import Llm
from agentflow.agents.messages import Message
from agentflow.agents.window import Window
from agentflow.agents.wrapped.routine import Routine
from agentflow.graph.codec import Key

# The kinds of request. The first five are also the nodes that serve them.
MODEL, TOOL, OUTSIDE, APPROVAL, DEFERRED = "model", "tool", "outside", "approval", "deferred"
LOOKUP = "lookup"
"""Harmless to repeat, such as listing a server's tools, so it shares the checkpoint of whatever step meets it."""
PREPARING = "preparing"
"""No call. It keeps history processors and instructions, which come next, out of a tool's transaction."""


@dataclass(frozen=True, kw_only=True)
class Spec:
    """What `from_pydantic` was given."""

    agent: Any
    name: str
    keys: Mapping[str, Any]
    answer: Key
    deps: Callable[..., Any] | None
    reviews: Mapping[str, Review]
    """By the name of the tool that each gates."""
    review: Review | None
    """For any other tool that asks."""
    llm: Llm
    usage_limits: Any
    options: Mapping[str, Any]


@dataclass
class Turn:
    spec: Spec
    routine: Routine
    messages: list[Message] = field(default_factory=list)
    """Those that follow the prompt."""
    approved: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)
    """The decisions on this reply's calls, by name and id."""
    deps_digest: str | None = None
    """Of those of the agent's own keys that `deps` reads. An approval is bound to it. Reviews guard the others."""
    begun: set[str] = field(default_factory=set)
    """The ids of this reply's calls that have failed or been deferred. Their results reach `messages` last."""
    models: dict[str, Model] = field(default_factory=dict)
    window: Window = field(default_factory=Window)
    last_request: ModelRequestParams | None = None
    last_model: Model | None = None
    last_cost: Decimal | None = None
    unreported_cost: Decimal | None = None
    """Of the requests behind the reply that `messages` does not have yet."""
    unspent: Decimal = Decimal(0)
    """What the present step has yet to charge."""

    def close(self) -> None:
        self.routine.close()


current_turn: ContextVar[Turn | None] = ContextVar("turn", default=None)
