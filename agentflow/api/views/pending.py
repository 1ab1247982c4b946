"""The questions that runs wait on."""

from contextlib import nullcontext, suppress
from typing import Any

from django.contrib.auth.models import Group
from django.db.models import Prefetch, QuerySet
from django.db.models.functions import Lower
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response

from agentflow import access, reviews
from agentflow.api import inputs, paging, values
from agentflow.api.base import SIGNED_IN, Route, View, find
from agentflow.api.errors import forbidden, invalid
from agentflow.api.outputs import PendingReceipt, PendingResponse, PendingResult
from agentflow.errors import InvalidState
from agentflow.graph.guest import Guest
from agentflow.graph.registry import find_plan
from agentflow.graph.review import REJECT
from agentflow.models.decision import Decision
from agentflow.models.planner import along_indexes


class Questions(View):
    @Route("pending_list", SIGNED_IN, PendingResponse, many=True, query=inputs.PendingFilter)
    def get(self, request: Request) -> Response:
        """The questions that you may answer now, oldest first."""
        user, status = request.user, self.given.get("status")
        filters = self.filters(graph="graph", thread="root__thread", key="key")
        if is_one_thread := "thread" in self.given:  # best read from its runs, and then sorted
            filters["root__parent"] = None
        decisions = Prefetch("decisions", Decision.objects.order_by("pending_id", "id"))
        with nullcontext() if is_one_thread else along_indexes():
            found = _ever_asked(user, status, is_one_thread) if status else access.waiting(user)
            rows = found.filter(**filters).select_related("run", "claimant").prefetch_related(decisions)
            return paging.page(request, PendingResponse, rows, newest_first=False)


def _ever_asked(user: Any, status: str, is_one_thread: bool) -> QuerySet[Any]:
    found = access.own_responses(user)
    if not is_one_thread:
        if (few := access.few_responses(user)) is None:
            return found.filter(status=status)
        found = found.filter(pk__in=few)
    # The function keeps the database off the index of statuses, which leads through everyone else's questions.
    return found.alias(plain=Lower("status")).filter(plain=status)


class Question(View):
    @Route("pending_retrieve", SIGNED_IN, PendingResponse)
    def get(self, request: Request, id: str) -> Response:
        """A question that you may answer, or once could."""
        return _whole(request, find(access.own_responses(request.user), id))


class Answer(View):
    @Route("pending_answer", SIGNED_IN, PendingResponse, body=inputs.Answer, uploads=True)
    def post(self, request: Request, id: str) -> Response:
        """Records your decision, and returns the row that holds it: a new one if a change had it asked again."""
        pending, decision = find(access.own_responses(request.user), id), self.given["decision"]
        plan = find_plan(pending.run.graph, pending.run.scope)
        # The verb ignores a rejection's changes, and has a better reason to refuse a late answer.
        counted = decision != REJECT and pending.status == "open"
        given = self.given.get("changes")
        changes = values.typed(request, plan, given, pending._terms.edit, pending._plain_values) if counted else None
        comment = self.given.get("comment") or ""
        answered = reviews.answer(pending, decision, by=request.user, changes=changes, comment=comment)
        return _whole(request, answered)


class Claim(View):
    @Route("pending_claim", SIGNED_IN, PendingResponse)
    def post(self, request: Request, id: str) -> Response:
        """Keeps a question for you for four hours, or until you answer, let go, or it is reassigned."""
        pending = find(access.own_responses(request.user), id)
        return _whole(request, reviews.claim(pending, by=request.user))


class Unclaim(View):
    @Route("pending_unclaim", SIGNED_IN, PendingResponse)
    def post(self, request: Request, id: str) -> Response:
        """Lets go of your claim. With no claim on the question, it does nothing."""
        pending = find(access.own_responses(request.user), id)
        return _whole(request, reviews.unclaim(pending, by=request.user))


class Reassign(View):
    @Route("pending_reassign", SIGNED_IN, PendingResult, body=inputs.Reassign)
    def post(self, request: Request, id: str) -> Response:
        """Hands an open question to other users, groups or guests.

        Permission: `agentflow.change_pendingresponse`, unless the question has `delegate` and you may answer it.
        """
        pending, given = _to_reassign(request.user, id), self.given
        to = [*_users(given.get("users", [])), *_groups(given.get("groups", [])), *_guests(given.get("guests", []))]
        if not to:
            raise invalid({"users": ["Name at least one user, group or guest."]})
        handed = access.reassign(request.user, pending, to, assignment=given.get("assignment"))
        readable = access.own_responses(request.user).filter(pk=handed.pk).exists()
        return _whole(request, handed) if readable else Response(PendingReceipt(handed).data)


def _to_reassign(user: Any, id: str) -> Any:
    """Refuses before any name is looked up, so that not every user can learn which users exist."""
    if access.may(user, "change_pendingresponse"):
        return find(access.responses(user), id)
    with suppress(NotFound):
        return find(access.own_responses(user).filter(delegate=True), id)
    raise forbidden("change_pendingresponse")


def _guests(addresses: list[str]) -> list[Guest]:
    try:
        return [Guest(address) for address in addresses]
    except InvalidState as error:
        raise invalid({"guests": [str(error)]}) from None


def _whole(request: Request, pending: Any) -> Response:
    return Response(PendingResponse(pending, context={"request": request}).data)


def _users(usernames: list[str]) -> list[Any]:
    return _all_found("users", "active user", usernames, access.active_users(usernames))


def _groups(names: list[str]) -> list[Any]:
    return _all_found("groups", "group", names, {group.name: group for group in Group.objects.filter(name__in=names)})


def _all_found(field: str, noun: str, names: list[str], found: dict[str, Any]) -> list[Any]:
    if missing := [name for name in names if name not in found]:
        raise invalid({field: [f"No {noun} is named {missing[0]!r}."]})
    return list(found.values())
