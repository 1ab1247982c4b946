"""A quota that steps share."""

import re
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from django.db.models import Model

from agentflow.errors import InvalidGraph
from agentflow.graph.functions import Function, evaluate, parameters
from agentflow.graph.policies import Duration, count, seconds

_NAME = re.compile(r"[^\x00-\x1f\ud800-\udfff]{1,100}")
_LARGEST = 10**9


@dataclass(frozen=True)
class Limit:
    """At most `rate` attempts start in any `per` seconds, and at most `concurrency` run at once.

    One name is one limit across all graphs and workers. With `key`, a function of state, each value has its own.
    """

    name: str
    _: KW_ONLY
    rate: int | None = None
    per: Duration = 1
    concurrency: int | None = None
    key: Function | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name.strip()):
            raise InvalidGraph(f"{self.name!r:.120} is not a usable name for a limit. Use 1 to 100 characters.")
        object.__setattr__(self, "name", self.name.strip())
        of = f"of the limit {self.name!r}"
        bounds = {name: size for name in ("rate", "concurrency") if (size := getattr(self, name)) is not None}
        if not bounds:
            raise InvalidGraph(f"The limit {self.name!r} has no bound. Give it a rate, a concurrency or both.")
        for name, size in bounds.items():
            if isinstance(size, float) and name == "rate" and size > 0:
                raise InvalidGraph(f"The rate {of} must be a whole number. For one in two seconds: rate=1, per=2.")
            if count(size, f"The {name} {of}") > _LARGEST:
                raise InvalidGraph(f"The {name} {of} must be at most {_LARGEST:,}.")
        object.__setattr__(self, "per", seconds(self.per, f"The per {of}"))
        if not self.per:
            raise InvalidGraph(f"The per {of} must be more than 0 seconds.")
        if self.rate is None and self.per != 1:
            raise InvalidGraph(f"The per {of} applies only to a rate. Give it one, or leave per out.")
        if self.key is not None and not callable(self.key):
            raise InvalidGraph(f"The key {of} takes a function of state, such as `lambda payee: payee`.")

    @property
    def _bounds(self) -> list[tuple[int, float | None]]:
        """Each a number of places, and how long one is held from its attempt's start: None for until its end."""
        both = [(self.concurrency, None), (self.rate, seconds(self.per, "per"))]
        return [(size, per) for size, per in both if size]

    @property
    def _terms(self) -> list[Any]:
        """As much of it as reads the same in every process."""
        return [self._bounds, self.key and list(parameters(self.key))]

    def _agrees_with(self, other: "Limit") -> bool:
        return self._bounds == other._bounds and _identity(self.key) == _identity(other.key)

    def _key_in(self, state: Mapping[str, Any]) -> Any:
        return None if self.key is None else self._as_text(evaluate(self.key, state))

    def _as_text(self, key: Any) -> Any:
        if isinstance(key, tuple | list):
            return [self._as_text(part) for part in key]
        kind: Any = type(key)
        has_no_text = (kind.__str__, kind.__repr__) == (object.__str__, object.__repr__)
        if has_no_text or isinstance(key, set | frozenset) or (isinstance(key, Model) and key.pk is None):
            raise InvalidGraph(
                f"The key of the limit {self.name!r} returned a {kind.__name__}, which has no text of its own. "
                "Return text, a number, a saved model instance or a tuple of them."
            )
        return str(key.pk if isinstance(key, Model) else key).strip()


def _identity(key: Any) -> Any:
    """A factory of graphs makes its lambda anew each time."""
    plain = hasattr(key, "__code__") and not hasattr(key, "__self__")
    return (key.__code__, key.__closure__, key.__defaults__) if plain else key
