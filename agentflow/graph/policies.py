"""How steps wait, fail and recover."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from decimal import ROUND_UP, Decimal, InvalidOperation
from typing import Any

from agentflow.errors import InvalidGraph
from agentflow.graph.functions import Function
from agentflow.graph.outside_errors import is_transient

Duration = float | timedelta
_LONGEST = 1000 * 365 * 86400


def seconds(duration: Any, what: str) -> float:
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal) or not 0 <= value <= _LONGEST:
        raise InvalidGraph(f"{what} must be seconds or a timedelta, not negative or over 1,000 years: {duration!r}.")
    return float(value)


def amount(value: Any, what: str) -> Decimal:
    """A cost, rounded up to the ten decimal places that are stored."""
    try:
        number = Decimal(str(value))
        if 0 <= number < 10**14:
            return number if -int(number.as_tuple().exponent) <= 10 else number.quantize(Decimal("1e-10"), ROUND_UP)
    except InvalidOperation:
        pass
    raise InvalidGraph(f"{what} must be a number from 0 up to 10**14: got {value!r}.")


def count(value: Any, what: str) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise InvalidGraph(f"{what} must be a whole number, 1 or more: got {value!r}.")
    return value


@dataclass(frozen=True)
class Sleep:
    """A node that waits without holding a worker: a duration, or a function of state that gives one or a datetime."""

    duration: Duration | Function

    def __post_init__(self) -> None:
        if not callable(self.duration):
            seconds(self.duration, "Sleep's duration")


@dataclass(frozen=True)
class Retry:
    """Tries a step up to `attempts` times in all, waiting longer each time."""

    attempts: int = 3
    delay: Duration = 1
    _: KW_ONLY
    factor: float = 2
    max_delay: Duration = 300
    classify: Callable[[BaseException], bool | None] | None = None

    def __post_init__(self) -> None:
        count(self.attempts, "Retry's attempts")
        seconds(self.delay, "Retry's delay")
        seconds(self.max_delay, "Retry's max_delay")
        if self.classify is not None and not callable(self.classify):
            raise InvalidGraph("Retry's classify takes a function of the error.")
        if not isinstance(self.factor, int | float) or not self.factor >= 1:
            raise InvalidGraph(f"Retry's factor must be 1 or more: got {self.factor!r}.")

    def _allows(self, error: BaseException, failures: int) -> bool:
        if failures >= self.attempts:
            return False
        verdict = self.classify(error) if self.classify else None
        return is_transient(error) if verdict is None else bool(verdict)

    def _backoff(self, failures: int, chance: float) -> float:
        """The wait after this many failures. `chance`, from 0 to 1, takes up to a quarter off it."""
        growth = math.exp(min(math.log(self.factor) * (failures - 1), 100))
        return min(seconds(self.delay, "delay") * growth, seconds(self.max_delay, "max_delay")) * (1 - chance / 4)


@dataclass(frozen=True)
class Failure:
    """What `on_error` is told."""

    error: BaseException
    node: str
    attempt: int
    state: Mapping[str, Any]


@dataclass(frozen=True)
class Recover:
    """What `on_error` returns."""

    _again: bool
    _update: Mapping[str, Any] | None
    _gives_up: bool = False

    @classmethod
    def retry(cls, update: Mapping[str, Any] | None = None) -> "Recover":
        """Applies the update, and tries the step again."""
        return cls(True, update)

    @classmethod
    def result(cls, update: Mapping[str, Any] | None) -> "Recover":
        """Goes on as if the step had returned the update."""
        return cls(False, update)

    @classmethod
    def give_up(cls) -> "Recover":
        """Stops the other branches, undoes what the run did, and then fails it and frees its thread."""
        return cls(False, None, True)
