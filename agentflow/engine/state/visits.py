"""A run's stay at a node, and the way that it takes from there."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from django.contrib.auth import get_user_model
from django.db import transaction

from agentflow.conf import setting
from agentflow.engine.queue import broker
from agentflow.engine.state import files
from agentflow.engine.state.loading import Frame
from agentflow.errors import InvalidState
from agentflow.graph.context import Pause
from agentflow.graph.functions import parameters, required
from agentflow.graph.nodes import END
from agentflow.graph.plan import Plan
from agentflow.graph.state import Delta, State, View, Writer
from agentflow.models import Run
from agentflow.models.base import alias, load_rows
from agentflow.models.run import ENTER, LEAVE, SPLIT


@dataclass(frozen=True)
class ContextOutsideAStep:
    """The `ctx` of a review's `assign` and of a limit's `key`."""

    _user_id: Any

    @property
    def user(self) -> Any:
        pk = self._user_id
        return None if pk is None else load_rows(get_user_model(), [pk]).get(pk)


class _ViewOfRun(View):
    def __init__(self, visit: "Visit", state: State) -> None:
        super().__init__(visit.plan.codec, state, load_rows, clone=visit.plan.clone_state)
        self._run = visit.run

    @property
    def ctx(self) -> ContextOutsideAStep:
        return ContextOutsideAStep(self._run.started_by_id)


@dataclass(frozen=True)
class Visit:
    """A run, its code, and its state at the head."""

    run: Run
    plan: Plan
    frame: Frame

    def view(self, state: State | None = None) -> View:
        return _ViewOfRun(self, state or self.frame.state)

    def writer(self) -> Writer:
        return Writer(self.plan.codec, self.frame.state, load_rows, partial(files.hold, self.run.root_id))

    def on(self, run: Run) -> "Visit":
        return Visit(run, self.plan, self.frame)

    def ends_at(self, node: str) -> bool:
        """Whether reaching this node completes the run."""
        if node == END or not self.run.join:
            return node == END
        split = self.plan.split(self.run.split)  # a deploy may have moved the join since the branch started
        return node == split.join or (node == self.run.join and node not in self.plan.branch_nodes(split))


@dataclass(frozen=True)
class Way:
    """What a run does after a checkpoint, and where an edit or a fork from it would begin instead."""

    phase: str
    node: str
    following: tuple[str, ...]
    restart: tuple[str, str]


def into(node: str) -> Way:
    return Way(ENTER, node, () if node == END else (node,), (ENTER, node))


def undecided(source: str) -> Way:
    """Leaves the choice to the worker that next moves the run."""
    return Way(LEAVE, source, (), (LEAVE, source))


def out_of(plan: Plan, source: str, state: State) -> Way:
    """Chooses the way out of a node, which runs the graph's router."""
    following, way = plan.successors(source, state, load_rows), plan.exits[source]
    if way.splits and following != [way.join]:
        return Way(SPLIT, source, tuple(following), (LEAVE, source))
    return Way(ENTER, following[0], () if following == [END] else (following[0],), (LEAVE, source))


def out_of_or_later(plan: Plan, source: str, state: State) -> Way:
    """For a start or an answer, which a router's error must not lose: a worker then meets it, and fails the run."""
    try:
        with transaction.atomic(using=alias()) if plan.exits[source].choose else nullcontext():
            return out_of(plan, source, state)
    except (Exception, Pause, SystemExit):
        return undecided(source)


def changed(visit: Visit, delta: Delta, transients: dict[str, Any] | None = None) -> State:
    """The state after a change, if it is within the limit."""
    state, limit = visit.frame.state.after(delta, transients), setting("MAX_STATE_BYTES")
    if state.size > limit and delta.keys:
        key = max(delta.keys, key=state.sizes.__getitem__)
        raise InvalidState(
            f"With {key!r} the state is {state.size:,} bytes, past MAX_STATE_BYTES ({limit:,}). "
            "Keep large values in a model or a file, and refer to them.",
            key,
        )
    return state


def heading(plan: Plan, way: Way) -> dict[str, Any]:
    """The run's fields that point it along a way."""
    node = plan.nodes.get(way.node) if way.phase == ENTER else None
    return {"phase": way.phase, "node": way.node, "queue": broker.queue_of(node.queue) if node else ""}


def missing_inputs(visit: Visit, function: Any, state: State | None = None) -> list[str]:
    view, keys = visit.view(state), visit.plan.codec.keys
    return [name for name in required(function) if name in keys and name not in view]


def timer_after(visit: Visit, changed_keys: Iterable[str]) -> float | None:
    """When the present sleep or deadline ends, unless it must be worked out again from these keys' new values."""
    until = visit.run._memo.until
    timer = None if until is None else visit.plan.node(visit.run.node).timer
    is_stale = callable(timer) and not set(visit.plan.stored_keys(parameters(timer))).isdisjoint(changed_keys)
    return None if is_stale else until
