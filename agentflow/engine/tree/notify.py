"""Tells the world of a change: signals after its commit, and notices stored with it. Neither can harm a run."""

import time
from typing import Any

from django.dispatch import Signal
from django.utils import timezone

from agentflow import signals
from agentflow.conf import setting
from agentflow.engine.db import sessions
from agentflow.engine.tree.transaction import Tree
from agentflow.graph import host
from agentflow.models import PendingResponse, Run
from agentflow.models.notice import FOR_EVERYONE, Notice, a_day_of_tries


def finished(tree: Tree) -> None:
    _announce(tree, signals.run_finished, Run, run=tree.root)
    for function in dict.fromkeys(setting("NOTIFY")):
        _store(tree, kind="finished", function=function)


def requested(tree: Tree, pending: PendingResponse) -> None:
    _announce(tree, signals.response_requested, PendingResponse, pending=pending)
    if _is_told(pending):
        _store(tree, pending_id=pending.pk, handed_at=pending._terms.handed_at)


def remind(tree: Tree, pending: PendingResponse, times: list[float]) -> None:
    """Who is reminded is settled when each falls due."""
    for after in times if _is_told(pending) else ():
        _store(tree, after, kind="reminder", pending_id=pending.pk)


def move_reminders(old: PendingResponse, new: PendingResponse) -> None:
    """Those that are due already are dropped, since everyone is about to be asked."""
    if _is_told(old):
        to_come = Notice.objects.filter(FOR_EVERYONE, pending=old.pk, kind="reminder", attempts=0, due__gt=time.time())
        to_come.update(pending=new.pk)


def _is_told(pending: PendingResponse) -> bool:
    is_mailed = setting("BASE_URL") and pending.audience != "application"
    return pending.kind != "interrupt" and bool(is_mailed or setting("NOTIFY"))


def _store(tree: Tree, after: float = 0, **fields: Any) -> None:
    notice = Notice(root_id=tree.root.pk, created_at=timezone.now(), **fields, **a_day_of_tries(after))
    tree.insert(Notice, vars(notice))


def answered(tree: Tree, pending: PendingResponse) -> None:
    _announce(tree, signals.response_answered, PendingResponse, pending=pending)


def _announce(tree: Tree, signal: Signal, sender: type, **arguments: Any) -> None:
    def send() -> None:
        with sessions.unnamed():
            host.call_as("a signal's receiver", signal.send_robust, sender, **arguments)

    if signal.receivers:
        tree.after_commit(send)
