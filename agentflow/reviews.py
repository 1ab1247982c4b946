"""The verbs for questions that runs wait on."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from django.db.models import QuerySet

from agentflow.engine import db
from agentflow.engine.commands import answering, arguments
from agentflow.engine.execution.context import refuse_own_thread
from agentflow.engine.state import reviews
from agentflow.engine.tree import threads
from agentflow.engine.tree.transaction import Tree, locked
from agentflow.engine.waits import questions, upgrade
from agentflow.errors import Conflict, InvalidAnswer, InvalidGraph, NotAllowed
from agentflow.graph.builder import Graph
from agentflow.models import PendingResponse, Run, audience

__all__ = ["answer", "get", "reassign", "waiting_for"]

_LONGEST_COMMENT = 10_000


def waiting_for(user: Any) -> QuerySet[PendingResponse]:
    """The open questions that this user may answer, oldest first."""
    if not audience.is_active(user):
        return PendingResponse.objects.none()
    theirs = PendingResponse.objects.filter(audience.addressed_to(user), status="open", is_blocked=False)
    return theirs.filter(~audience.decided_by(user)).order_by("created_at", "id")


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
    if by is not None and not audience.is_active(by):
        raise NotAllowed("Only an active, signed-in user can answer.")
    if not isinstance(comment, str) or len(comment) > _LONGEST_COMMENT:
        raise InvalidAnswer({"comment": [f"A comment is text of at most {_LONGEST_COMMENT:,} characters."]})
    comment = db.clean(comment.replace("\r\n", "\n").strip())
    with _acting_on(pending, by) as (tree, run, current):
        return answering.answer(tree, run, current, decision, changes, comment)


def reassign(pending: PendingResponse, to: Any, *, by: Any) -> PendingResponse:
    """Hands an open question to other users or groups. Its deadline and its approvals so far stay."""
    try:
        assignees = reviews.assignees(to)
    except InvalidGraph as error:
        raise InvalidAnswer({"to": [str(error)]}) from None
    if not any(assignees.values()):
        raise InvalidAnswer({"to": ["Name at least one user or group."]})
    with _acting_on(pending, by) as (tree, run, current):
        answering.check_open(current)
        if current.audience == "application":
            raise Conflict("Only the application answers this question, so it cannot be handed to a person.")
        questions.hand_over(tree, run, current, assignees, replace(current._terms, handed="reassigned"))
    return current


@contextmanager
def _acting_on(pending: PendingResponse, by: Any) -> Iterator[tuple[Tree, Run, PendingResponse]]:
    refuse_own_thread(pending.run.graph, pending.run.thread)
    upgrade.upgrade_if_old(pending.run)
    with locked(pending.run, arguments.actor(by)) as (tree, run):
        yield tree, run, PendingResponse.objects.get(pk=pending.pk)
