"""Tells the world of a change: signals after its commit, and mail that is stored with it. Neither can harm a run."""

from typing import Any

from django.dispatch import Signal
from django.utils import timezone

from agentflow import signals
from agentflow.conf import setting
from agentflow.engine.db import sessions
from agentflow.engine.tree.transaction import Tree
from agentflow.graph import host
from agentflow.models import PendingResponse, Run
from agentflow.models.notice import Notice, a_day_of_tries


def finished(tree: Tree) -> None:
    _announce(tree, signals.run_finished, Run, run=tree.root)


def requested(tree: Tree, pending: PendingResponse) -> None:
    _announce(tree, signals.response_requested, PendingResponse, pending=pending)
    if setting("BASE_URL") and pending.audience != "application":
        notice = Notice(root_id=pending.root_id, pending_id=pending.pk, handed_at=pending._terms.handed_at)
        tree.insert(Notice, {**vars(notice), "created_at": timezone.now(), **a_day_of_tries()})


def answered(tree: Tree, pending: PendingResponse) -> None:
    _announce(tree, signals.response_answered, PendingResponse, pending=pending)


def _announce(tree: Tree, signal: Signal, sender: type, **arguments: Any) -> None:
    def send() -> None:
        with sessions.unnamed():
            host.call_as("a signal's receiver", signal.send_robust, sender, **arguments)

    if signal.receivers:
        tree.after_commit(send)
