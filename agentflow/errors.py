"""The errors that agentflow raises."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from typing import Any


class AgentflowError(Exception):
    """The base of all of agentflow's errors."""


class InvalidGraph(AgentflowError):
    """A graph is described wrongly, or is not registered."""


class InvalidState(AgentflowError):
    """A value cannot be stored in, or read from, the state key `key`."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class MissingInput(AgentflowError):
    """A function needs the state key `key`, which has no value."""

    def __init__(self, key: str) -> None:
        super().__init__(key)
        self.key = key

    def __str__(self) -> str:
        return f"The state has no value for {self.key!r}. Set it earlier, or give the parameter a default."


class InvalidAnswer(AgentflowError):
    """An answer was refused. `fields` maps each key (or "decision", "comment", "__all__") to its messages."""

    def __init__(self, fields: Mapping[str, list[str]]) -> None:
        super().__init__(fields)
        self.fields = dict(fields)

    def __str__(self) -> str:
        return " ".join(
            message if key == "__all__" else f"{key}: {message}"
            for key, messages in self.fields.items()
            for message in messages
        )


class NotAllowed(AgentflowError):
    """This user may not answer this question."""


class Conflict(AgentflowError):
    """The run's status forbids what was asked."""


class ThreadBusy(Conflict):
    """The thread is held by `run`."""

    def __init__(self, message: str, run: Any = None) -> None:
        super().__init__(message)
        self.run = run


class AlreadyAnswered(Conflict):
    """The question is no longer open, or this user has already approved it."""


class ConflictingWrites(AgentflowError):
    """Two branches set a key without a reducer to different values."""


class BudgetExceeded(AgentflowError):
    """The next attempt would pass the budget."""


class StepLimitExceeded(AgentflowError):
    """The run has used its graph's `max_steps`."""


class StepTimeout(AgentflowError, TimeoutError):
    """A step ran past its timeout."""


class _Misfit(InvalidState):
    """What is stored does not fit the code, which blocks a run instead of failing it."""


class _Diverged(_Misfit):
    """A misfit that only running a step can find, so only code that has not tried yet may free the run."""


class UnreadableSecret(_Diverged):
    """A stored secret cannot be opened: its key is missing from `KEYS`, or it has been altered."""


def _suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that points at the valid name nearest to a wrong one."""
    names = list(known)
    if nearest := get_close_matches(str(name)[:100], names, n=1, cutoff=0.5):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names[:20])}." if names else "There are none."
