"""The most that a run may spend."""

from dataclasses import KW_ONLY, dataclass
from decimal import Decimal

from agentflow.graph.policies import amount
from agentflow.graph.review import Review


@dataclass(frozen=True)
class Budget:
    """The most that a run and its children may spend. With `ask`, a person may grant `limit` once more."""

    limit: Decimal | float | str
    _: KW_ONLY
    ask: Review | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "limit", amount(self.limit, "A budget's limit"))
