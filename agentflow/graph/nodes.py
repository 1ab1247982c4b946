"""The parts of a graph: nodes, and the ways out of them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from agentflow.graph.functions import Function, is_async
from agentflow.graph.policies import Duration, Retry

START, END = "__start__", "__end__"
Target = str | Function


def name_of(target: Any) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", repr(target))


@dataclass(frozen=True, kw_only=True)
class Node:
    """`kind` is "step", "review", "sleep", "wait" or "subgraph". An option left as None follows the graph's."""

    name: str
    kind: str
    action: Any
    approval: Any = None
    retry: Retry | None = None
    timeout: Duration | None = None
    on_error: Function | None = None
    undo: Function | None = None
    optional: bool = False
    atomic: bool = True
    cost: Any = None
    limits: Any = ()
    queue: str = ""
    aliases: tuple[str, ...] = ()
    takes: Mapping[str, Any] | None = None
    gives: Mapping[str, str] | None = None

    @property
    def review(self) -> Any:
        """The review that is asked at this node, as the node itself or as its gate."""
        return self.action if self.kind == "review" else self.approval

    @property
    def timer(self) -> Any:
        """How long a sleep or a wait lasts: a duration, a function of state, or None."""
        return self.action.duration if self.kind == "sleep" else self.action.deadline if self.kind == "wait" else None

    @cached_property
    def is_async(self) -> bool:
        return is_async(self.action)


@dataclass(frozen=True, kw_only=True)
class Exit:
    """A way out of a node. `kind` is "edge", "route", "parallel" or "map"; `targets` maps labels to nodes."""

    kind: str
    source: str
    targets: dict[Any, str] = field(default_factory=dict)
    choose: Function | None = None
    join: str = ""
    over: str = ""
    item: str = ""
    limit: int | None = None

    @property
    def splits(self) -> bool:
        return self.kind in ("parallel", "map")
