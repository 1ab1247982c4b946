"""Opens, reassigns and closes the rows that runs wait on."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import QuerySet
from django.utils import timezone

from agentflow.engine import db
from agentflow.engine.state import reviews
from agentflow.engine.state.reviews import People, Question
from agentflow.engine.tree import notify
from agentflow.engine.tree.transaction import Tree
from agentflow.engine.waits import parking, shortages
from agentflow.graph import clock
from agentflow.graph.plain import dumps, dumps_exact, has_details, loads
from agentflow.graph.review import APPROVE
from agentflow.graph.terms import Terms
from agentflow.models import PendingResponse, Run, audience
from agentflow.models.assignee import Assignee
from agentflow.models.run import NEEDS_FORMAT_2
from agentflow.models.shortage import Shortage


def ask(tree: Tree, run: Run, question: Question) -> PendingResponse:
    """Stores the question, and makes the run wait for it. One that is asked again stays with those it was handed to."""
    earlier = _staying(run, question)
    if earlier:
        question = _as_handed(question, earlier._terms)
    pending = _store(tree, run, question, earlier, later(timezone.now(), question.deadline))
    if earlier:
        _make_up_numbers(pending)
    notify.remind(tree, pending, question.remind)
    announce(tree, run, pending)
    return pending


def ask_again(
    tree: Tree, run: Run, question: Question, replaces: PendingResponse, *, keep_assignees: bool
) -> PendingResponse:
    """After a reviewer's change. The deadline and the reminders stay."""
    question = replace(question, delegate=replaces.delegate, bulk=replaces.bulk)
    pending = _store(tree, run, question, replaces if keep_assignees else None, replaces.due_at)
    if pending._terms.handed:  # the changer's approval, recorded next, takes one from both those needed and those able
        _make_up_numbers(pending)
    notify.move_reminders(replaces, pending)
    announce(tree, run, pending)
    return pending


def _staying(run: Run, question: Question) -> PendingResponse | None:
    """The last version, if it had changed hands. Values for which the review names other people go to those."""
    if question.kind != "review":
        return None
    marked = PendingResponse.objects.filter(run=run.pk, stays=True).defer("shown")
    for earlier in (one for one in marked if one.key == question.key):
        PendingResponse.objects.filter(pk=earlier.pk).update(stays=False)
        named = loads(earlier.assigned)
        if named["audience"] == question.audience and reviews.are_same(named, question.assignees):
            is_strict = question.terms.quorum > 1 or not question.allow_starter
            has_unchecked_guests = "guests" in reviews.put_to(earlier) and not reviews.keeps_people_apart(earlier)
            return None if is_strict and has_unchecked_guests else earlier
    return None


def _as_handed(question: Question, earlier: Terms) -> Question:
    """It does not go through the escalations that it has been through."""
    escalations = question.terms.escalations
    passed = max(len(escalations) - len(earlier.escalations), 0)
    terms = replace(question.terms, escalations=escalations[passed:])
    terms.handed, terms.handed_by, terms.handed_at = earlier.handed, earlier.handed_by, earlier.handed_at
    return replace(question, terms=terms, deadline=escalations[passed - 1]["deadline"] if passed else question.deadline)


def _store(
    tree: Tree, run: Run, question: Question, people_of: PendingResponse | None, due_at: datetime | None
) -> PendingResponse:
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
        shown=dumps_exact(question.shown),
        terms=question.terms.dumps(),
        audience=people_of.audience if people_of else question.audience,
        assigned=people_of.assigned if people_of else dumps({"audience": question.audience, **question.assignees}),
        allow_starter=question.allow_starter,
        delegate=question.delegate,
        bulk=question.bulk,
        created_at=timezone.now(),
        due_at=due_at,
        due_fold=bool(due_at and due_at.fold),
    )
    if people_of:
        # Former assignees follow an approver's change, since it may replace what they approved, and nothing else.
        people = (
            people_of.assignees.all() if people_of.outcome == "changed" else people_of.assignees.filter(current=True)
        )
        kept = people.order_by("pk").values("user_id", "group", "guest", "by_permission", "current")
        rows = Assignee.objects.bulk_create(Assignee(pending=pending, **row) for row in kept)
    else:
        rows = _assign(pending, question.assignees)
    has_guests = any(row.guest for row in rows) or any("guests" in to for to in question.terms.escalations)
    if has_guests or has_details(question.terms.changes):
        keep_from_format_1(tree, run)
    tree.set(run, crashes=0)
    return pending


def _make_up_numbers(pending: PendingResponse) -> None:
    """If too few of those it was handed to can answer, the review's own users and groups are asked as well."""
    needed = pending._terms.quorum - pending.decisions.count()
    if pending.assigned and audience.count_able(pending, needed) < needed:
        named, has = loads(pending.assigned), reviews.put_to(pending)
        pending.audience = "permission" if named["audience"] == "permission" else "assigned"
        pending.save(update_fields=["audience"])
        _assign(pending, {kind: [one for one in named[kind] if one not in has[kind]] for kind in ("users", "groups")})


def keep_from_format_1(tree: Tree, run: Run) -> None:
    """Such a process would pass over a claim or an escalation's guests, or count a guest and their account as two."""
    tree.set(run, version=run.version | NEEDS_FORMAT_2)


def later(start: datetime, seconds: float | None) -> datetime | None:
    """Counts real seconds. Adding them to a naive time would go wrong across a change of the clocks."""
    return None if seconds is None else clock.moment(start.timestamp() + seconds)


def move_deadline(pending: PendingResponse, start: datetime, seconds: float | None) -> None:
    """The caller saves `due_at` and `due_fold`."""
    pending.due_at = later(start, seconds)
    pending.due_fold = bool(pending.due_at and pending.due_at.fold)


def announce(tree: Tree, run: Run, pending: PendingResponse, **details: Any) -> None:
    _tell(tree, run, pending, shortages.count(pending), details)
    if run.status != "blocked":
        wait_for(tree, run, pending)


def recount(tree: Tree) -> None:
    """After an edit has barred its editor: announces again each open question that this leaves short of people."""
    for pending, short in shortages.after_barring(tree):
        _tell(tree, tree.get(pending.run_id), pending, short, {})


def _tell(tree: Tree, run: Run, pending: PendingResponse, short: Shortage, details: dict[str, Any]) -> None:
    shortages.mark(pending, short)
    data = {"pending": pending.pk, "key": pending.key, "kind": pending.kind, "title": pending.title}
    tree.log(run, "waiting", {**data, **details, **({"shortage": short} if short else {})})
    notify.requested(tree, pending)


def wait_for(tree: Tree, run: Run, pending: PendingResponse) -> None:
    reason = pending.title if pending.kind == "interrupt" else f"Waiting for a decision: {pending.title}"
    until = pending.due_at.timestamp() if pending.due_at else None
    parking.park(tree, run, Run.Wait.QUESTION, reason, key=pending.pk.hex, until=until)


def pause(tree: Tree, run: Run, reason: str) -> None:
    key = run.node if not run.node.startswith("__") else "pause"
    ask(tree, run, Question("interrupt", key, db.clean(reason, 1000) or "Interrupted"))


def hand_over(tree: Tree, run: Run, pending: PendingResponse, to: People, terms: Terms) -> None:
    """Puts an open question to others. Users who had it may still read it, and a guest who stays keeps their link."""
    guests = list(dict.fromkeys(to.get("guests", ())))
    staying = dict(pending.assignees.filter(current=True, guest__in=guests).values_list("guest", "pk"))
    pending.assignees.exclude(pk__in=staying.values()).update(current=False)
    terms.handed_by, terms.handed_at = tree.username, timezone.now().isoformat()
    pending.audience, pending.terms, pending.claimant, pending.claim_ends = "assigned", terms.dumps(), None, None
    pending.save(update_fields=["audience", "terms", "due_at", "due_fold", "claimant", "claim_ends"])
    _assign(pending, {**to, "guests": [address for address in guests if address not in staying]})
    names = [db.clean(str(user.get_username())) for user in _users(pending, to).order_by("pk")]
    people = {"users": to["users"], "names": names, "groups": to["groups"]}
    if guests:
        people["guests"] = guests
        keep_from_format_1(tree, run)
    announce(tree, run, pending, **{terms.handed: people})


def hold(pending: PendingResponse, user: Any, until: float | None) -> None:
    """Sets or clears the claim on a question."""
    pending.claimant_id, pending.claim_ends = user and user.pk, until
    pending.save(update_fields=["claimant", "claim_ends"])


def _users(pending: PendingResponse, to: People) -> QuerySet[Any]:
    return get_user_model()._base_manager.db_manager(pending._state.db).filter(pk__in=to.get("users", ()))


def _assign(pending: PendingResponse, to: People) -> list[Assignee]:
    rows = [Assignee(pending=pending, user_id=pk) for pk in _users(pending, to).values_list("pk", flat=True)]
    rows += [Assignee(pending=pending, group=name) for name in dict.fromkeys(to.get("groups", ()))]
    rows += [Assignee(pending=pending, guest=address) for address in dict.fromkeys(to.get("guests", ()))]
    if pending.audience == "permission":
        rows.append(Assignee(pending=pending, by_permission=True))
    return Assignee.objects.bulk_create(rows)


def open_on(run: Run) -> PendingResponse | None:
    return PendingResponse.objects.filter(run=run.pk, status="open").first()


def close(tree: Tree, pending: PendingResponse, closed: str, outcome: str = "") -> None:
    pending.status, pending.outcome, pending.closed_at = closed, outcome, timezone.now()
    pending.closed_by, pending.claimant, pending.claim_ends = tree.username, None, None
    may_return = pending.kind == "review" and closed != "expired" and outcome not in (APPROVE, "changed")
    pending.stays = bool(may_return and pending.assigned and pending._terms.handed)
    pending.save(update_fields=["status", "outcome", "closed_at", "closed_by", "claimant", "claim_ends", "stays"])
    if pending.kind == "budget":
        for run in parking.sharing_a_budget(tree):
            parking.unpark(tree, run)
