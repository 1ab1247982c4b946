"""Works out a run's next checkpoint, and where the run goes from there."""

from contextlib import nullcontext
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from django.db import transaction
from django.utils import timezone

from agentflow.conf import setting
from agentflow.engine import frames, wake
from agentflow.engine.frames import Frame
from agentflow.engine.tree import Tree
from agentflow.errors import InvalidState
from agentflow.graph.codec import dumps, loads
from agentflow.graph.context import Pause
from agentflow.graph.nodes import END
from agentflow.graph.plan import Plan
from agentflow.graph.state import Delta, State, View, Writer
from agentflow.models import Checkpoint, Run
from agentflow.models.base import alias, load_rows, new_id
from agentflow.models.run import ENTER, LEAVE, SPLIT

_SNAPSHOT_SLACK, _LARGE = 64 * 1024, 1024
NEW_VISIT = {"attempt": 0, "crashes": 0, "memo": "{}"}


@dataclass(frozen=True)
class Visit:
    """A run, its code, and its state at the head."""

    run: Run
    plan: Plan
    frame: Frame

    def view(self, state: State | None = None) -> View:
        return self.plan.view(state or self.frame.state, load_rows)

    def writer(self) -> Writer:
        return Writer(self.plan.codec, self.frame.state, load_rows)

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
        return Way(LEAVE, source, (), (LEAVE, source))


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
    return {"phase": way.phase, "node": way.node, "queue": wake.queue_of(node.queue) if node else ""}


@dataclass(frozen=True)
class Draft:
    """A checkpoint that is ready to be written, with the changes to its run."""

    row: dict[str, Any]
    fields: dict[str, Any]
    frame: Frame
    is_event: bool
    completes: bool


def draft(
    visit: Visit,
    kind: str,
    node: str,
    delta: Delta,
    state: State,
    way: Way | None,
    *,
    seconds: float = 0.0,
    cost: Decimal | None = None,
    version: int | None = None,
) -> Draft:
    """With a `way`, the checkpoint ends the run's visit. Without one, the run stays where it is."""
    run, before = visit.run, visit.frame
    if kind in ("step", "join"):
        delta = _note_repeats(delta, before.state, state, is_replayed=run.parent_id is not None)
    text = delta.dumps()
    is_child_input = kind == "input" and run.parent_id is not None
    weight = state.size if is_child_input else before.weight + frames.ROW_WEIGHT + len(text)
    snapshot = None
    if weight > 2 * state.size + _SNAPSHOT_SLACK:
        snapshot = dumps(state.values)
        weight = len(snapshot)
    restart, following = (way.restart, way.following) if way else (before.restart, before.following)
    frame = Frame(new_id(), state, weight, version or visit.plan.version, restart, following)
    row = {
        "id": frame.id,
        "run_id": run.pk,
        "root_id": run.root_id,
        "parent_id": before.id,
        "kind": kind,
        "node": node,
        "path": run._path(node),
        "created_at": timezone.now(),
        "seconds": seconds,
        "attempt": run.attempt + 1,
        "cost": cost,
        "version": frame.version,
        "following": dumps(following),
        "restart_phase": restart[0],
        "restart_node": restart[1],
        "delta": text,
        "snapshot": snapshot,
    }
    fields: dict[str, Any] = {"head_id": frame.id}
    pauses = False
    if way:
        fields |= {**heading(visit.plan, way), **NEW_VISIT, "visit": run.visit + 1}
        if node:
            fields |= {"steps": run.steps + 1, "error": "", "traceback": ""}
            if pauses := is_breakpoint(run, "pause_after", node):
                fields["memo"] = dumps({"pause": f"Paused after {run._path(node)}"})
    is_event = kind in ("step", "skip", "join") or (kind == "input" and not is_child_input)
    completes = way is not None and way.phase == ENTER and not pauses and visit.ends_at(way.node)
    return Draft(row, fields, frame, is_event, completes)


def _note_repeats(delta: Delta, before: State, after: State, *, is_replayed: bool) -> Delta:
    """Returning a value unchanged lifts no guard on it. A large one is stored again only if a join must replay it."""
    old = before.values
    same = [
        name for name, new in delta.set.items() if name in old and old[name] == new and dumps(old[name]) == dumps(new)
    ]
    if not same:
        return delta
    dropped = [] if is_replayed else [name for name in same if after.sizes[name] > _LARGE]
    return replace(delta, same=same, set={name: new for name, new in delta.set.items() if name not in dropped})


def write(tree: Tree, visit: Visit, checkpoint: Draft) -> Visit:
    """Adds the checkpoint to a run that the tree has locked."""
    tree.insert(Checkpoint, {**checkpoint.row, "seq": tree.next_seq() if checkpoint.is_event else None})
    tree.set(visit.run, **checkpoint.fields)
    return replace(visit, frame=checkpoint.frame)


def is_breakpoint(run: Run, which: str, node: str) -> bool:
    return which in run.options and not {"*", node, run._path(node)}.isdisjoint(loads(run.options).get(which, ()))


def recall(run: Run) -> dict[str, Any]:
    """The visit's memo."""
    return {} if run.memo == "{}" else dict(loads(run.memo))


def remember(tree: Tree, run: Run, **notes: Any) -> None:
    """Changes the visit's memo. None removes a note."""
    tree.set(run, memo=dumps({name: note for name, note in {**recall(run), **notes}.items() if note is not None}))


def write_within_visit(tree: Tree, visit: Visit, kind: str, delta: Delta, *, answered: str | None = None) -> Visit:
    """Changes the state under a visit that goes on. Approvals of the old values, but for `answered`, are void."""
    run = visit.run
    standing = {
        name: approval
        for name, approval in recall(run).get("approvals", {}).items()
        if name == answered or set(approval["guards"]).isdisjoint(delta.keys)
    }
    remember(tree, run, approvals=standing or None)
    node = run.node if kind == "review" else ""
    return write(tree, visit, draft(visit, kind, node, delta, changed(visit, delta), None))
