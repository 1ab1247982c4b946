"""Calls the functions of NOTIFY, which are not trusted to return."""

import threading
from collections import defaultdict
from concurrent.futures import Future
from dataclasses import dataclass
from inspect import iscoroutinefunction
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.urls import NoReverseMatch
from django.utils.module_loading import import_string

from agentflow import event_loop
from agentflow.conf import setting
from agentflow.engine import db
from agentflow.models import PendingResponse, Run, audience, links
from agentflow.models.notice import Notice

TIMEOUT = 20
_MOST_LEFT_BEHIND = 64
_left_behind: dict[str, list[threading.Thread]] = defaultdict(list)


@dataclass(frozen=True, kw_only=True)
class Notification:
    """What a function of NOTIFY is given."""

    kind: str
    run: Run
    pending: PendingResponse | None
    recipients: list[Any]
    link: str
    idempotency_key: str


def about_the_question(notice: Notice, pending: PendingResponse, people: list[Any]) -> Notification:
    link = "" if pending.audience == "application" else _link("agentflow:review", pending.pk)
    return Notification(
        kind=notice.kind, run=notice.root, pending=pending, recipients=people, link=link, idempotency_key=notice.pk.hex
    )


def about_the_run(notice: Notice) -> Notification:
    run = notice.root
    people = [run.started_by] if audience.is_active(run.started_by) else []
    link = _link("admin:agentflow_run_change", run.pk)
    return Notification(
        kind=notice.kind, run=run, pending=None, recipients=people, link=link, idempotency_key=notice.pk.hex
    )


def _link(route: str, pk: Any) -> str:
    try:
        return links.absolute(route, pk)
    except NoReverseMatch:  # a host need not mount the inbox or the admin
        return ""


def make(path: str, notification: Notification) -> None:
    if path not in setting("NOTIFY"):  # a stored row must not choose what is imported
        raise ImproperlyConfigured(f'{path} is not in this process\'s AGENTFLOW["NOTIFY"].')
    current: Any = db.connection()
    if current.in_atomic_block or (current.vendor == "sqlite" and current.is_in_memory_db()):
        _call(path, notification)  # in a test, whose rows no other thread could read
        return
    hanging = _left_behind[path] = [thread for thread in _left_behind[path] if thread.is_alive()]
    if len(hanging) >= _MOST_LEFT_BEHIND:
        raise TimeoutError(f"{len(hanging)} earlier calls of {path} have never returned.")
    outcome: Future[None] = Future()
    thread = threading.Thread(target=_apart, args=[outcome, path, notification], name="agentflow-notify", daemon=True)
    thread.start()
    thread.join(TIMEOUT)
    if not outcome.done():
        _left_behind[path].append(thread)
        raise TimeoutError(f"{path} did not return within {TIMEOUT:g} seconds.")
    outcome.result()


def _apart(outcome: Future[None], path: str, notification: Notification) -> None:
    try:
        _call(path, notification)
        outcome.set_result(None)
    except BaseException as error:  # even its `sys.exit` is only a failed call
        outcome.set_exception(error if isinstance(error, Exception) else RuntimeError(repr(error)))
    finally:
        connections.close_all()


def _call(path: str, notification: Notification) -> None:
    function = import_string(path)
    if iscoroutinefunction(function):
        event_loop.run(function, notification)
    else:
        function(notification)
