"""Opens, reassigns and closes the rows that runs wait on."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any

from django.contrib.auth import get_user_model
from django.contrib.auth.models import Group
from django.utils import timezone

from agentflow.engine import checkpoints, db, notify, status
from agentflow.engine.checkpoints import Visit
from agentflow.engine.tree import Tree
from agentflow.errors import InvalidGraph
from agentflow.graph import review as reviews
from agentflow.graph.annotations import append
from agentflow.graph.codec import dumps
from agentflow.graph.functions import evaluate, render
from agentflow.graph.policies import count, seconds
from agentflow.graph.review import Review
from agentflow.graph.state import State
from agentflow.graph.terms import Terms
from agentflow.models import PendingResponse, Run
from agentflow.models.assignee import Assignee

_OVERRIDES = re.compile(r"[\u202a-\u202e\u2066-\u2069]")
SHARED_BUDGET = "Waiting for more budget"


@dataclass
class Question:
    """A question that is ready to be stored. All of it is plain JSON, but for `terms`."""

    kind: str
    key: str
    title: str
    description: str = ""
    shown: dict[str, Any] = field(default_factory=dict)
    terms: Terms = field(default_factory=Terms)
    audience: str = "application"
    assignees: dict[str, list[str]] = field(default_factory=dict)
    allow_starter: bool = True
    deadline: float | None = None


def compose(visit: Visit, review: Review, key: str, role: str, state: State | None = None) -> Question:
    """Evaluates a review's functions. It takes no lock, and writes nothing."""
    plan, state = visit.plan, state or visit.frame.state
    view = visit.view(state)
    named = plan.keys_named(plan.node(visit.run.node)) if role == "gate" else []
    shown = {
        name: state.values.get(name, [])
        for name in (*review.show, *review.edit, *named)
        if name in state.values or plan.codec.keys[name].reducer is append
    }
    labels = evaluate(review.labels, view) or {}
    escalations = list(reviews.escalations(review))
    terms = Terms(
        role=role,
        labels={name: _readable(render(labels.get(name, ""), view), 200) for name in reviews.decisions(review)},
        routes=plan.routes(review),
        edit=list(review.edit),
        guards=plan.stored_keys({*reviews.keys_read(review), *named}),
        into=review.into,
        quorum=count(evaluate(review.quorum, view), "The review's quorum"),
        escalations=[{**assignees(evaluate(one.to, view)), "deadline": _wait(one.deadline)} for one in escalations],
        on_deadline=str(escalations[-1].then if escalations else review.on_deadline),
    )
    assign = evaluate(review.assign, view)
    return Question(
        kind="budget" if role == "budget" else "review",
        key=key,
        title=_readable(render(review.title, view), 1000),
        description=_readable(render(review.description, view), 100_000),
        shown=shown,
        terms=terms,
        # A function that finds nobody gives a question that nobody can answer, never one that anybody can.
        audience="permission" if review.assign is None else "application" if assign is False else "assigned",
        assignees=assignees(assign),
        allow_starter=review.allow_starter,
        deadline=_wait(review.deadline),
    )


def _readable(text: str, limit: int) -> str:
    """Without directional overrides, with which a payee's name could make $9001 read as $1009."""
    return _OVERRIDES.sub("", db.clean(text, limit))


def _wait(duration: Any) -> float | None:
    return None if duration is None else seconds(duration, "deadline")


def assignees(given: Any) -> dict[str, list[str]]:
    """Users' keys and groups' names, from one user, group or name, or any number of them."""
    found: dict[str, list[str]] = {"users": [], "groups": []}
    for one in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if isinstance(one, get_user_model()):
            found["users"].append(str(one.pk))
        elif isinstance(one, Group | str):
            name = one.name if isinstance(one, Group) else one.strip()
            found["groups"] += [db.clean(name, 150)] if name else []
        elif one is not None and one is not False:
            raise InvalidGraph(f"A review is assigned to users, groups or group names, not to {type(one).__name__}.")
    return found


def includes(to: dict[str, list[str]], user: Any) -> bool:
    in_group = hasattr(user, "groups") and user.groups.filter(name__in=to["groups"]).exists()
    return in_group or str(user.pk) in to["users"]


def ask(
    tree: Tree, run: Run, question: Question, replaces: PendingResponse | None = None, *, keep_assignees: bool = False
) -> PendingResponse:
    """Stores the question, and makes the run wait for it."""
    now = timezone.now()
    due_at = None if question.deadline is None else now + timedelta(seconds=question.deadline)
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
        due_at=replaces.due_at if replaces else due_at,
    )
    if replaces and keep_assignees:
        kept = replaces.assignees.values("user_id", "group", "by_permission", "current")
        Assignee.objects.bulk_create(Assignee(pending=pending, **row) for row in kept)
    else:
        _assign(pending, question.assignees)
    tree.set(run, crashes=0)
    announce(tree, run, pending)
    return pending


def announce(tree: Tree, run: Run, pending: PendingResponse, **details: Any) -> None:
    data = {"pending": pending.pk, "key": pending.key, "kind": pending.kind, "title": pending.title}
    tree.log(run, "waiting", {**data, **details})
    if run.status != "blocked":
        wait_for(tree, run, pending)
    notify.requested(tree, pending)


def wait_for(tree: Tree, run: Run, pending: PendingResponse) -> None:
    reason = pending.title if pending.kind == "interrupt" else f"Waiting for a decision: {pending.title}"
    status.rest(tree, run, "waiting", reason, due=pending.due_at.timestamp() if pending.due_at else None)


def pause(tree: Tree, run: Run, reason: str) -> None:
    key = run.node if not run.node.startswith("__") else "pause"
    ask(tree, run, Question("interrupt", key, db.clean(reason, 1000) or "Interrupted"))


def hand_over(tree: Tree, run: Run, pending: PendingResponse, to: dict[str, list[str]], terms: Terms) -> None:
    """Puts an open question to others. Those who had it may still read it."""
    pending.assignees.update(current=False)
    terms.handed_by, terms.handed_at = tree.username, timezone.now().isoformat()
    pending.audience, pending.terms = "assigned", terms.dumps()
    pending.save(update_fields=["audience", "terms", "due_at"])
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
        sharing = Run.objects.filter(root=pending.root_id, status="waiting", reason=SHARED_BUDGET)
        for run in tree.select(sharing):
            if checkpoints.recall(run).get("sharing"):
                checkpoints.remember(tree, run, sharing=None)
                status.wake(tree, run)
