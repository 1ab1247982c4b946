"""Changes of status, and how each reaches the run's ancestors.

A parent's `moving` counts its children that are queued or running, less those that a map's limit holds back.
While it is above 0 the parent is `running`. At 0 the parent takes its children's status, or becomes due to merge them.
"""

import time
from datetime import UTC, datetime
from typing import Any

from django.db.models import F
from django.utils import timezone

from agentflow.engine import db
from agentflow.engine.queue import turns
from agentflow.engine.state.drafts import NEW_VISIT
from agentflow.engine.tree import checkpoints, effects, notify, threads
from agentflow.engine.tree.transaction import Tree
from agentflow.graph.nodes import END
from agentflow.models import PendingResponse, Run
from agentflow.models.effect import Effect
from agentflow.models.notes import Memo
from agentflow.models.planner import spelled_out
from agentflow.models.run import MOVING, NEEDS_FORMAT_2, UNDO, UNFINISHED

HELD = "Waiting for its turn under the map's limit"
_UNCLAIMED: dict[str, Any] = {"leased": False, "held_by_id": None, "wait": "", "wait_key": "", "in_line_since": None}
_KEPT_FOR_THE_END = ("status", "reason", "error", "traceback", "phase", "node", "attempt", "memo")


def is_counted(run: Run) -> bool:
    return run.status in MOVING and run.held_by_id is None


def starts_later(run: Run) -> float | None:
    """The time that the run was given at its start, if that has not come."""
    at = None if run.steps or run.parent_id else run._options.start_at
    return at if at and at > time.time() else None


def in_utc(unix: float) -> str:
    return f"{datetime.fromtimestamp(unix, UTC):%Y-%m-%d %H:%M:%S} UTC"


def wake(tree: Tree, run: Run, *, due: float | None = None, reason: str = "", ahead: bool = False) -> None:
    """Queues a run, and makes its ancestors `running`, unless the limit of a map above it has no room.

    With `ahead`, it goes to the front of its lane.
    """
    if run.phase == UNDO:
        reason = ". ".join(filter(None, (f"Undoing {run.node}", reason)))
    elif at := starts_later(run):
        due, reason = at, f"Starts at {in_utc(at)}"
        tree.set(run, version=run.version | NEEDS_FORMAT_2)
    starting: list[Run] = []
    below = run
    for parent in tree.ancestors(run):
        if is_counted(below):
            break
        if below.width and parent.moving >= below.width:
            held = {"status": "queued", "reason": HELD, "due": None, **_UNCLAIMED, "held_by_id": parent.pk}
            tree.set(run, **held, token=run.token + 1)
            return
        starting.append(parent)
        below = parent
    for parent in starting:
        fields = {"status": "running", "reason": "", "error": "", "traceback": "", "due": None, "ended_at": None}
        tree.set(parent, **fields, **_UNCLAIMED, moving=parent.moving + 1, token=parent.token + 1)
    tree.set(run, status="queued", reason=reason, due=due or time.time(), **_UNCLAIMED, token=run.token + 1)
    if ahead and due is None:
        tree.set(run, turn=turns.front(run))


def rest(tree: Tree, run: Run, status: str, reason: str = "", *, due: float | None = None, **wait: str) -> None:
    """Stops a run: it waits (see `parking`), is blocked, has failed, or (a child only) has completed."""
    counted, before = is_counted(run), run.status
    tree.set(run, status=status, reason=db.clean(reason, 2000), due=due, **_UNCLAIMED | wait, token=run.token + 1)
    if "blocked" in (before, status):
        PendingResponse.objects.filter(run=run.pk, status="open").update(is_blocked=status == "blocked")
    if run.parent_id is None:
        if status == "failed" and before != "failed":
            is_final = run._options.release_on_error and run.phase != UNDO
            if not (is_final and start_undoing(tree, release=True)):
                _finish(tree, release=is_final)
        return
    parent = tree.get(run.parent_id)
    if counted:
        tree.set(parent, moving=parent.moving - 1)
    while run.width and parent.moving < run.width:
        held = tree.select(Run.objects.filter(held_by=parent.pk).order_by("position")[:1])
        if not held:
            break
        wake(tree, held[0])
    if parent.moving == 0:
        gather(tree, parent)


def gather(tree: Tree, parent: Run) -> None:
    """Decides for a parent none of whose children can move."""
    tree.flush()
    for status in ("blocked", "waiting", "queued", "failed"):
        for child in Run.objects.filter(parent=parent.pk, status=status).order_by()[:1]:
            failed, reason = child if status == "failed" else _failed_below(parent), child.reason
            if failed:
                tree.set(parent, error=failed.error, traceback=failed.traceback)
                reason = reason if failed is child else f"{failed.reason[:1000]}. Meanwhile: {reason}"
            if status in ("waiting", "queued"):
                rest(tree, parent, "waiting", reason, wait=Run.Wait.CHILDREN.value)
            else:
                rest(tree, parent, status, reason)
            return
    wake(tree, parent)
    if parent.held_by_id is None:
        tree.set(parent, status="running")


def _failed_below(parent: Run) -> Run | None:
    """A failure that the top-level run's status hides, since another branch only waits."""
    failed = Run.objects.filter(root=parent.pk, status__in=spelled_out(["failed"])).exclude(pk=parent.pk)
    return None if parent.parent_id else next(iter(failed[:1]), None)


def fail(tree: Tree, run: Run, error: str, traceback: str = "") -> None:
    tree.set(run, error=error, traceback=traceback)
    rest(tree, run, "failed", _failure(run, error))


def give_up(tree: Tree, run: Run, error: str, traceback: str) -> None:
    """Fails the whole tree for good."""
    for one in (run, *tree.ancestors(run)):
        tree.set(one, error=error, traceback=traceback)
    end(tree, run, "failed", _failure(run, error))


def _failure(run: Run, error: str) -> str:
    if run.phase == UNDO:
        return f"Failed to undo {run.node}: {error}"
    place = run._path(run.node) if not run.node.startswith("__") else ""
    return f"Failed at {place}: {error}" if place else f"Failed: {error}"


def block(tree: Tree, run: Run, reason: str) -> None:
    tree.log(run, "blocked", {"reason": db.clean(reason)})
    rest(tree, run, "blocked", reason)


def complete(tree: Tree, run: Run) -> None:
    tree.set(run, error="", traceback="", ended_at=timezone.now())
    rest(tree, run, "completed")
    if run.parent_id is None:
        _finish(tree, release=not run._options.keep)


def end(tree: Tree, run: Run, status: str, reason: str, *, undo: bool = True) -> None:
    """Stops the whole tree, and undoes it. `run` and its ancestors take the status; the rest is cancelled."""
    if status == "cancelled" and tree.root.status not in MOVING:
        reason = f"{reason}. Before that: {tree.root.reason}"
    reason, now = db.clean(reason, 2000), timezone.now()
    line = [run, *tree.ancestors(run)]
    stopped: dict[str, Any] = {"reason": reason, "due": None, "moving": 0, "ended_at": now, **_UNCLAIMED}
    unfinished = Run.objects.filter(root=run.root_id, status__in=UNFINISHED)
    for one in tree.select(unfinished.filter(leased=True)):
        tree.set(one, attempt=one.attempt + 1)  # it may have acted outside already
        checkpoints.remember(tree, one, cut_short=not (one is run and status == "failed"))
    tree.set_all(unfinished, status="cancelled", token=F("token") + 1, **stopped)
    asked = PendingResponse.objects.filter(root=run.root_id, status="open")
    asked.update(status="withdrawn", outcome=status, closed_at=now, closed_by=tree.username)
    for one in line:
        tree.set(one, status=status)
    release = status == "failed" or not run._options.keep
    if not start_undoing(tree, release=release, undo=undo):
        _finish(tree, release=release)


def start_undoing(tree: Tree, *, release: bool, undo: bool = True) -> bool:
    """For a top-level run that has its last status. If it has something to undo, it goes on until that is done."""
    root = tree.root
    if root._options.undoable and not undo and effects.leave_all(root):
        tree.set(root, reason=f"Not undone. {root.reason}")
    if not (root._options.undoable and (effect := effects.take_next(root))):
        return False
    ending = {name: getattr(root, name) for name in _KEPT_FOR_THE_END}
    _turn_to(tree, effect, {**ending, "release": release, "by": tree.username})
    tree.set(root, ended_at=None, pausing=False)
    wake(tree, root)
    return True


def go_on_undoing(tree: Tree) -> None:
    """After one undo has committed. The run stays claimed for the next."""
    if effect := effects.take_next(tree.root):
        _turn_to(tree, effect, tree.root._memo.ending)
    else:
        _end_undoing(tree, tree.root._memo.ending)


def stop_undoing(tree: Tree) -> None:
    """Ends the run as it was going to end, and leaves what remains."""
    root, ending = tree.root, tree.root._memo.ending
    effects.leave_all(root)
    stopped = f"Not fully undone: stopped at {root.node}" + (f" by {tree.username}" if tree.by else "")
    _end_undoing(tree, {**ending, "reason": f"{stopped}. {ending['reason']}"})


def _end_undoing(tree: Tree, ending: dict[str, Any]) -> None:
    root = tree.root
    restored = {name: ending[name] for name in _KEPT_FOR_THE_END}
    tree.set(root, **restored, version=root._version, visit=root.visit + 1)
    tree.set(root, **_UNCLAIMED, due=None, token=root.token + 1)
    _finish(tree, release=ending["release"], by=ending["by"])


def _turn_to(tree: Tree, effect: Effect, ending: dict[str, Any]) -> None:
    root, node = tree.root, effect.path[-100:]
    visit = {**NEW_VISIT, "visit": root.visit + 1, "memo": Memo(undoing=effect.pk, ending=ending).dumps()}
    place = {"phase": UNDO, "node": node, "queue": "", "reason": f"Undoing {node}", "error": "", "traceback": ""}
    tree.set(root, **visit, **place, version=root.version | NEEDS_FORMAT_2)


def _finish(tree: Tree, *, release: bool, by: str = "") -> None:
    root = tree.root
    tree.set(root, ended_at=timezone.now())
    data = {name: text for name, text in (("reason", root.reason), ("error", root.error), ("by", by)) if text}
    tree.log(root, root.status, data, node="" if root.node == END else root.node)
    threads.leave(tree, release=release)
    notify.finished(tree)
