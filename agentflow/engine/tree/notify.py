"""Signals and email, after commit. Neither can harm a run."""

import logging
from typing import Any

from django.contrib.auth import get_user_model
from django.core.mail import send_mass_mail
from django.dispatch import Signal
from django.urls import reverse
from django.utils import formats, timezone
from django.utils.translation import gettext as _

from agentflow import signals
from agentflow.conf import setting
from agentflow.engine.tree.transaction import Tree
from agentflow.models import PendingResponse, Run, audience

logger = logging.getLogger("agentflow")


def finished(tree: Tree) -> None:
    _announce(tree, signals.run_finished, Run, run=tree.root)


def requested(tree: Tree, pending: PendingResponse) -> None:
    _announce(tree, signals.response_requested, PendingResponse, pending=pending)
    if setting("BASE_URL") and pending.audience != "application":
        tree.after_commit(_email, pending)


def answered(tree: Tree, pending: PendingResponse) -> None:
    _announce(tree, signals.response_answered, PendingResponse, pending=pending)


def _announce(tree: Tree, signal: Signal, sender: type, **arguments: Any) -> None:
    if signal.receivers:
        tree.after_commit(lambda: signal.send_robust(sender, **arguments))


def _email(pending: PendingResponse) -> None:
    try:
        link = setting("BASE_URL").strip().rstrip("/") + reverse("agentflow:review", args=[pending.pk])
        paragraphs = [pending.title, _("Review it here: %(link)s") % {"link": link}]
        if due := pending.due_at:
            when = formats.date_format(timezone.localtime(due) if timezone.is_aware(due) else due, "DATETIME_FORMAT")
            paragraphs.append(_("Please decide by %(when)s.") % {"when": when})
        subject, field = " ".join(pending.title.split())[:200], get_user_model().get_email_field_name()
        addresses = {getattr(user, field, "") for user in audience.answerers(pending) if _may_see(user, pending)}
        send_mass_mail([(subject, "\n\n".join(paragraphs), None, [to]) for to in sorted(filter(None, addresses))])
    except Exception as error:
        logger.error("Could not email the assignees of response %s (%s).", pending.pk, type(error).__name__)


def _may_see(user: Any, pending: PendingResponse) -> bool:
    return Run.objects.filter(audience.in_scope(user, "root"), pk=pending.root_id).exists()
