"""A run's two JSON columns, typed. What is stored omits defaults, and keeps keys that this release does not know."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, Self

from agentflow.graph.codec import loads
from agentflow.graph.plain import dumps_exact


@dataclass(frozen=True, kw_only=True)
class _Notes:
    unknown: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def loads(cls, text: str) -> Self:
        empty: Self = _empty(cls)
        if text == "{}":
            return empty
        stored = loads(text)
        known = {name: stored.pop(name) for name in vars(empty) if name in stored and name != "unknown"}
        return cls(**known, unknown=stored)

    def dumps(self) -> str:
        defaults = vars(_empty(type(self)))
        given = {name: value for name, value in vars(self).items() if value != defaults[name]}
        return dumps_exact({**given.pop("unknown", {}), **given})


_empty: Callable[[Any], Any] = cache(lambda kind: kind())


@dataclass(frozen=True, kw_only=True)
class Memo(_Notes):
    """What outlives the attempts of one visit. The next visit starts with none."""

    input: list[Any] | None = None
    """Before the run has begun: its input, as pairs of a key and a value."""
    version: int | None = None
    """The version of the graph that checked that input."""
    pause: str | None = None
    """Why to pause before anything else."""
    resumed: bool = False
    """Its breakpoint has been passed."""
    stepping: bool = False
    """It may pass this one node, though it is pausing."""
    approvals: dict[str, Any] = field(default_factory=dict)
    """Each {"guards": keys, "answer": Answer}, by the key of its `ctx.ask`, or "" for the gate."""
    failures: int = 0
    recoveries: int = 0
    cut_short: bool = False
    """Its last attempt was running when the tree was stopped, and did not fail."""
    until: float | None = None
    """When its wait ends, as a Unix time. 0 once that has come."""
    cost: str = "0"
    sharing: bool = False
    """It waits on another branch's question about the budget."""
    grant: list[str] | None = None
    """The run whose budget an approval raises, and by how much."""
    moves: int = 0
    """How often one limit has called it, only for it to find a later one full."""
    gathered: int = 0
    """Bytes that its branches are certain to add at their join."""
    diverged: list[str] = field(default_factory=list)
    """The `load_id` of each import of the code whose step found that the run does not fit it."""
    undoing: int | None = None
    """The effect that this visit undoes."""
    ending: dict[str, Any] = field(default_factory=dict)
    """While it undoes: the fields that the run ends with, and whether to "release" it. Each undo hands it on."""
    undeleted: list[str] = field(default_factory=list)
    """Of an erased run: the files whose bytes may still be in the storage."""
    once: dict[str, Any] = field(default_factory=dict)
    """Results of `ctx.once` in format 1. They are read, and never added to."""


@dataclass(frozen=True, kw_only=True)
class Options(_Notes):
    """What a run was started with. Children and forks inherit it, and it holds even if the graph's code goes away."""

    keep: bool = False
    """The graph has `release=False`."""
    release_on_error: bool = False
    budgeted: bool = False
    """It, or a run above it, has a budget."""
    budget: dict[str, Any] = field(default_factory=dict)
    """A budget that was given to a verb: its "limit", and the question to "ask"."""
    undoable: bool = False
    """Its graph had an undo when it started, or its tree has an effect since."""
    pause_before: list[str] = field(default_factory=list)
    pause_after: list[str] = field(default_factory=list)
    start_at: float | None = None
    """The Unix time before which it takes no step."""
    data_key: str = ""
    """The id of the key that encrypts its secrets, if its graph had any when it started."""
