"""Starts a run for a user, who may not use a thread to read, cancel or queue behind other people's runs."""

from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from rest_framework.request import Request

from agentflow import access, runs
from agentflow.api.base import require
from agentflow.api.errors import Refusal, forbidden, invalid
from agentflow.api.values import typed
from agentflow.errors import ThreadBusy, _suggest
from agentflow.graph.registry import GRAPHS
from agentflow.models import Run
from agentflow.models.base import alias


def start(request: Request, given: dict[str, Any], idempotency_key: str | None) -> tuple[Run, bool]:
    """The run, and whether it is new."""
    user = request.user
    name, thread, if_busy = given["graph"], given.get("thread"), given["if_busy"]
    if access.is_a_chats(thread):
        raise invalid({"thread": [f"Threads that start with {access.CHAT_PREFIX!r} belong to chats. Choose another."]})
    if if_busy == "replace":
        require(user, "change_run", "Replacing a run")
    priority, lane = given.get("priority") or 0, given.get("lane") or ""
    if priority or lane:
        require(user, "change_run", "Setting a priority" if priority else "Setting a lane")
    values = _input(request, name, given.get("input"))
    try:
        # The verb holds the thread's lock until this ends, so nothing can slip in between it and the checks.
        with transaction.atomic(using=alias()):
            run = runs.start(
                name,
                values,
                thread=thread,
                by=user,
                idempotency_key=idempotency_key,
                if_busy=if_busy,
                at=given.get("at"),
                priority=priority,
                lane=lane,
            )
            created: bool = vars(run)["_created"]
            if not created:
                _check_sharing(user, Run.objects.filter(pk=run.pk))
            elif thread:
                _check_sharing(user, access.neighbours(run))
                if if_busy == "replace":
                    cancelled = Run.objects.filter(graph=name, thread=run.thread, parent=None, status="cancelled")
                    _check_scope(user, cancelled.filter(reason__contains=str(run.pk)))
    except ThreadBusy as busy:
        holder = Run.objects.filter(pk=busy.run.pk)
        _check_sharing(user, holder)
        _check_scope(user, holder)
        raise Refusal(409, "thread_busy", str(busy), run=busy.run.pk) from None
    return run, created


def _input(request: Request, name: str, given: dict[str, Any] | None) -> dict[str, Any]:
    if name not in GRAPHS:
        startable = [known for known, graph in GRAPHS.items() if graph._plan.inputs is not None]
        raise invalid({"graph": [f"No graph named {name!r} is registered. {_suggest(name, startable)}"]})
    plan = GRAPHS[name]._plan
    if plan.inputs is None:
        raise invalid({"graph": [f"{name!r} cannot be started over HTTP, because it does not declare its inputs."]})
    return typed(request, plan, given, plan.inputs)


def _check_sharing(user: Any, sharing: QuerySet[Run]) -> None:
    match access.bar_to_sharing(user, sharing):
        case "permission":
            raise forbidden("change_run", "A thread that someone else's run holds or remembers")
        case "scope":
            raise _in_use()


def _check_scope(user: Any, touched: QuerySet[Run]) -> None:
    if access.any_hidden(user, touched):
        raise _in_use()


def _in_use() -> Refusal:
    return Refusal(409, "thread_busy", "This thread is in use. Choose another.")
