"""Works out a run's next checkpoint, without writing it."""

from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

from django.utils import timezone

from agentflow.engine.state import loading, sealing
from agentflow.engine.state.loading import Frame
from agentflow.engine.state.visits import Visit, Way, heading
from agentflow.graph.plain import dumps, dumps_exact, has_details
from agentflow.graph.state import Delta, State
from agentflow.models import Run
from agentflow.models.base import new_id
from agentflow.models.notes import Memo
from agentflow.models.run import ENTER, NEEDS_FORMAT_2

_SNAPSHOT_SLACK, _LARGE = 64 * 1024, 1024
NEW_VISIT = {"attempt": 0, "crashes": 0, "memo": "{}"}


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
    if has_secrets := sealing.version_bit(run, visit.plan):
        delta, state = sealing.change(visit, delta, state)
    if kind in ("step", "join", "message"):
        delta = _note_repeats(delta, before.state, state, is_replayed=run.parent_id is not None)
    text = delta.dumps()
    is_child_input = kind == "input" and run.parent_id is not None
    weight = state.size if is_child_input else before.weight + loading.ROW_WEIGHT + len(text)
    snapshot = None
    if weight > 2 * state.size + _SNAPSHOT_SLACK:
        snapshot = dumps_exact(sealing.values(run, visit.plan, state.values))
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
        fields |= {**heading(visit.plan, way), **NEW_VISIT, "visit": run.visit + 1, "version": run._version}
        if run._options.undoable or visit.plan.limits:
            fields["version"] |= NEEDS_FORMAT_2
        if node:
            fields |= {"steps": run.steps + 1, "error": "", "traceback": ""}
            if pauses := is_breakpoint(run, run._options.pause_after, node):
                fields["memo"] = Memo(pause=f"Paused after {run._path(node)}").dumps()
    if has_secrets and (way or not run.version & has_secrets):
        fields["version"] = fields.get("version", run.version) | has_secrets
    # Format 1 would read the values without their details. The mark lapses at each visit, so it is then earned again.
    may_hold_older = run.version & NEEDS_FORMAT_2 or kind == "fork" or (kind == "input" and not is_child_input)
    suspects = [state.values] if may_hold_older else [delta.set, delta.add]
    if not fields.get("version", run.version) & NEEDS_FORMAT_2 and has_details(suspects):
        fields["version"] = fields.get("version", run.version) | NEEDS_FORMAT_2
    is_event = kind in ("step", "skip", "join", "message", "undo") or (kind == "input" and not is_child_input)
    completes = way is not None and way.phase == ENTER and not pauses and visit.ends_at(way.node)
    return Draft(row, fields, frame, is_event, completes)


def _note_repeats(delta: Delta, before: State, after: State, *, is_replayed: bool) -> Delta:
    """Returning the same JSON lifts no guard. A large value is stored again only for other details, or for a join."""
    old = before.values
    same = [
        name for name, new in delta.set.items() if name in old and old[name] == new and dumps(old[name]) == dumps(new)
    ]
    if not same:
        return delta
    large = [] if is_replayed else [name for name in same if after.sizes[name] > _LARGE]
    dropped = [name for name in large if dumps_exact(old[name]) == dumps_exact(delta.set[name])]
    kept = {name: new for name, new in delta.set.items() if name not in dropped}
    return replace(delta, same=[*{*delta.same} - {*same}, *same], set=kept)


def is_breakpoint(run: Run, breakpoints: list[str], node: str) -> bool:
    return bool(breakpoints) and not {"*", node, run._path(node)}.isdisjoint(breakpoints)
