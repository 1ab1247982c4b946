"""Opens, reassigns and closes the rows that runs wait on."""

from datetime import datetime
from typing import Any

from django.contrib.auth import get_user_model
from django.utils import timezone

from agentflow.engine import db
from agentflow.engine.state.reviews import Question
from agentflow.engine.tree import notify
from agentflow.engine.tree.transaction import Tree
from agentflow.engine.waits import parking
from agentflow.graph import clock
from agentflow.graph.codec import dumps
from agentflow.graph.terms import Terms
from agentflow.models import PendingResponse, Run
from agentflow.models.assignee import Assignee


def ask(
    tree: Tree, run: Run, question: Question, replaces: PendingResponse | None = None, *, keep_assignees: bool = False
) -> PendingResponse:
    """Stores the question, and makes the run wait for it."""
    now = timezone.now()
    due_at = replaces.due_at if replaces else later(now, question.deadline)
    tree.flush()
    pending = PendingResponse.objects.create(
        run_id=run.pk,
        root_id=run.root_id,
        is_blocked=run.status == "blocked",
        graph=run.graph,
        started_by_id=tree.root.started_by_id,
        key=question.key,
        path=run._path(run.node),
        kind=question.kind,
        title=question.title,
        description=question.description,
        shown=dumps(question.shown),
        terms=question.terms.dumps(),
        audience=replaces.audience if replaces and keep_assignees else question.audience,
        allow_starter=question.allow_starter,
        created_at=now,
        due_at=due_at,
        due_fold=bool(due_at and due_at.fold),
    )
    if replaces and keep_assignees:
        kept = replaces.assignees.values("user_id", "group", "by_permission", "current")
        Assignee.objects.bulk_create(Assignee(pending=pending, **row) for row in kept)
    else:
        _assign(pending, question.assignees)
    tree.set(run, crashes=0)
    announce(tree, run, pending)
    return pending


def later(start: datetime, seconds: float | None) -> datetime | None:
    """Counts real seconds. Adding them to a naive time would go wrong across a change of the clocks."""
    return None if seconds is None else clock.moment(start.timestamp() + seconds)


def move_deadline(pending: PendingResponse, start: datetime, seconds: float | None) -> None:
    """The caller saves `due_at` and `due_fold`."""
    pending.due_at = later(start, seconds)
    pending.due_fold = bool(pending.due_at and pending.due_at.fold)


def announce(tree: Tree, run: Run, pending: PendingResponse, **details: Any) -> None:
    data = {"pending": pending.pk, "key": pending.key, "kind": pending.kind, "title": pending.title}
    tree.log(run, "waiting", {**data, **details})
    if run.status != "blocked":
        wait_for(tree, run, pending)
    notify.requested(tree, pending)


def wait_for(tree: Tree, run: Run, pending: PendingResponse) -> None:
    reason = pending.title if pending.kind == "interrupt" else f"Waiting for a decision: {pending.title}"
    until = pending.due_at.timestamp() if pending.due_at else None
    parking.park(tree, run, Run.Wait.QUESTION, reason, key=pending.pk.hex, until=until)


def pause(tree: Tree, run: Run, reason: str) -> None:
    key = run.node if not run.node.startswith("__") else "pause"
    ask(tree, run, Question("interrupt", key, db.clean(reason, 1000) or "Interrupted"))


def hand_over(tree: Tree, run: Run, pending: PendingResponse, to: dict[str, list[str]], terms: Terms) -> None:
    """Puts an open question to others. Those who had it may still read it."""
    pending.assignees.update(current=False)
    terms.handed_by, terms.handed_at = tree.username, timezone.now().isoformat()
    pending.audience, pending.terms = "assigned", terms.dumps()
    pending.save(update_fields=["audience", "terms", "due_at", "due_fold"])
    _assign(pending, to)
    announce(tree, run, pending, **{terms.handed: {"users": to["users"], "groups": to["groups"]}})


def _assign(pending: PendingResponse, to: dict[str, list[str]]) -> None:
    users = get_user_model()._base_manager.db_manager(pending._state.db).filter(pk__in=to.get("users", ()))
    rows = [Assignee(pending=pending, user_id=pk) for pk in users.values_list("pk", flat=True)]
    rows += [Assignee(pending=pending, group=name) for name in dict.fromkeys(to.get("groups", ()))]
    if pending.audience == "permission":
        rows.append(Assignee(pending=pending, by_permission=True))
    Assignee.objects.bulk_create(rows)


def open_on(run: Run) -> PendingResponse | None:
    return PendingResponse.objects.filter(run=run.pk, status="open").first()


def close(tree: Tree, pending: PendingResponse, closed: str, outcome: str = "") -> None:
    pending.status, pending.outcome, pending.closed_at = closed, outcome, timezone.now()
    pending.closed_by = tree.username
    pending.save(update_fields=["status", "outcome", "closed_at", "closed_by"])
    if pending.kind == "budget":
        for run in parking.sharing_a_budget(tree):
            parking.unpark(tree, run)
