"""The verbs for questions that runs wait on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from django.db.models import QuerySet

from agentflow.engine import db
from agentflow.engine.commands import answering, arguments, assigning
from agentflow.engine.execution.context import refuse_own_thread
from agentflow.engine.state import reviews
from agentflow.engine.tree import threads
from agentflow.engine.tree.transaction import Tree, locked
from agentflow.engine.waits import upgrade
from agentflow.errors import Conflict, InvalidAnswer, InvalidGraph, NotAllowed
from agentflow.graph.builder import Graph
from agentflow.graph.guest import Guest
from agentflow.models import PendingResponse, Run, audience, links

__all__ = ["answer", "claim", "get", "link", "reassign", "unclaim", "waiting_for"]

_LONGEST_COMMENT = 10_000


def waiting_for(user: Any) -> QuerySet[PendingResponse]:
    """The open questions that this user or guest may answer, oldest first."""
    return _open_to(user, claimed=False)


def _open_to(user: Any, *, claimed: bool) -> QuerySet[PendingResponse]:
    """Those that are, or are not, `claimed` by someone else."""
    if not (isinstance(user, Guest) or audience.is_active(user)):
        return PendingResponse.objects.none()
    taken = audience.claimed_by_another(user)
    theirs = PendingResponse.objects.filter(audience.addressed_to(user), status="open", is_blocked=False)
    return theirs.filter(taken if claimed else ~taken, ~audience.has_answered(user)).order_by("created_at", "id")


def get(graph: Graph | str, thread: str, key: str) -> PendingResponse:
    """The open response with this key on this thread, or else the latest one."""
    name, cleaned = arguments.name_of(graph), arguments.checked_key(thread, "thread") or ""
    asked = PendingResponse.objects.filter(key=db.clean(key)).order_by("-created_at", "-id")
    found = asked.filter(root__in=threads.runs_on(name, cleaned))
    still_open = list(asked.filter(root__in=threads.holders(name, cleaned), status="open")[:2])
    if len(still_open) > 1:
        raise Conflict(f"Several questions with the key {key!r} are open on thread {thread!r}. Use run.pending.")
    if latest := still_open[0] if still_open else found.first():
        return latest
    raise PendingResponse.DoesNotExist(f"Thread {thread!r} of {name!r} has never asked {key!r}.")


def answer(
    pending: PendingResponse,
    decision: str = "approve",
    *,
    by: Any,
    changes: Mapping[str, Any] | None = None,
    comment: str = "",
) -> PendingResponse:
    """Records a decision, and returns the row that holds it: a new one if a change had it asked again."""
    if not (by is None or isinstance(by, Guest) or audience.is_active(by)):
        raise NotAllowed("Only an active, signed-in user can answer.")
    if not isinstance(comment, str) or len(comment) > _LONGEST_COMMENT:
        raise InvalidAnswer({"comment": [f"A comment is text of at most {_LONGEST_COMMENT:,} characters."]})
    comment = db.clean(comment.replace("\r\n", "\n").strip())
    with _acting_on(pending, by if isinstance(by, Guest) else arguments.actor(by)) as (tree, run, current):
        return answering.answer(tree, run, current, decision, changes, comment)


def reassign(pending: PendingResponse, to: Any, *, by: Any, assignment: str | None = None) -> PendingResponse:
    """Hands an open question to other users, groups or guests. Its deadline and its approvals so far stay.

    Given the `pending.assignment` that the caller saw, it is a Conflict if the question has changed hands since.
    """
    return _reassign(pending, to, by, assignment, "application")


def _reassign(
    pending: PendingResponse, to: Any, by: Any, assignment: str | None, right: assigning.Right
) -> PendingResponse:
    try:
        people = reviews.assignees(to)
    except InvalidGraph as error:
        raise InvalidAnswer({"to": [str(error)]}) from None
    if not any(people.values()):
        raise InvalidAnswer({"to": ["Name at least one user, group or guest."]})
    with _acting_on(pending, arguments.actor(by)) as (tree, run, current):
        assigning.reassign(tree, run, current, people, assignment, right)
    return current


def claim(pending: PendingResponse, *, by: Any) -> PendingResponse:
    """Keeps the question for this user for four hours, or until they answer, let go, or it changes hands."""
    if not audience.is_active(by):
        raise NotAllowed("Only an active, signed-in user can claim a question.")
    with _acting_on(pending, by) as (tree, run, current):
        assigning.claim(tree, run, current)
    return current


def unclaim(pending: PendingResponse, *, by: Any) -> PendingResponse:
    """Ends this user's claim or, with `by=None`, anyone's. With no claim it does nothing."""
    with _acting_on(pending, arguments.actor(by)) as (tree, _run, current):
        assigning.unclaim(tree, current)
    return current


def link(pending: PendingResponse, guest: Guest) -> str:
    """The signed URL at which this guest answers. Whoever has it can answer in their name."""
    current = PendingResponse.objects.defer("shown").get(pk=pending.pk)
    answering.check_open(current)
    guest = guest if isinstance(guest, Guest) else Guest(guest)
    if url := links.for_guest(current, guest):
        return url
    raise NotAllowed(f"This question is not put to the guest {guest}. Assign or reassign it to them first.")


@contextmanager
def _acting_on(pending: PendingResponse, by: Any) -> Iterator[tuple[Tree, Run, PendingResponse]]:
    refuse_own_thread(pending.run.graph, pending.run.thread)
    upgrade.upgrade_if_old(pending.run)
    with locked(pending.run, by) as (tree, run):
        yield tree, run, PendingResponse.objects.get(pk=pending.pk)
