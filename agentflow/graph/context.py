"""What a step is told about itself, and how it pauses."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Protocol
from uuid import UUID

from agentflow.graph.review import Answer, Review


@dataclass(frozen=True)
class Undoing:
    """The visit that an undo reverses."""

    idempotency_key: str
    in_doubt: bool
    """It was attempted and never committed, so it may or may not have acted."""


class Context(Protocol):
    """The type of a step's `ctx` parameter."""

    run_id: UUID
    thread: str
    node: str
    path: str
    attempt: int
    undoing: Undoing | None

    @property
    def user(self) -> Any:
        """Who started the run."""

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt of this visit; different for each visit, branch and fork."""

    @property
    def cancelled(self) -> bool:
        """True once this attempt can no longer commit."""

    def emit(self, value: Any, *, wait: bool = False) -> None:
        """Publishes a value while the step runs. It survives a rollback."""

    def once(self, name: str, fn: Callable[[], Any]) -> Any:
        """Calls `fn()` and stores its JSON result, which later attempts of this visit get instead."""

    def ask(self, key: str, review: Review) -> Answer:
        """Pauses until a person approves; the step then runs again, and this returns the answer."""

    def spend(self, amount: Decimal | float | str) -> None:
        """Records real cost, in place of the estimate. It survives a rollback."""


class Reasoning(str):
    """Emitted as an event of its own kind, so that a reader of a model's `custom` events gets only the reply."""


class Pause(BaseException):
    """Stops a step. Creating one marks the attempt, so that catching it changes nothing."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        if (pauses := current_pauses.get()) is not None:
            pauses.append(self)


current_pauses: ContextVar[list[Pause] | None] = ContextVar("agentflow_pauses", default=None)


class Interrupt(Pause):
    """Rolls the step back and pauses the run until `runs.resume`."""

    def __init__(self, reason: str = "Interrupted") -> None:
        super().__init__(reason)
        self.reason = str(reason)
