"""Sends the stored mail: to each recipient separately, at least once, with retries for a day."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.contrib.auth import get_user_model
from django.core import mail
from django.db.models import F, QuerySet
from django.urls import reverse
from django.utils import formats, timezone, translation
from django.utils.translation import gettext as _

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.execution.failure import describe
from agentflow.models import PendingResponse, Run, audience
from agentflow.models.notice import Notice, a_day_of_tries

logger = logging.getLogger("agentflow")
TIMEOUT = 30  # for each exchange with the server, unless the host has set one
CLAIMED_FOR = 120
_FIRST_DELAY, _LONGEST_DELAY = 5, 900


def claim(**only: Any) -> Notice | None:
    """Takes the notice that has been due longest. If its sender dies or hangs, it becomes due again."""
    while setting("BASE_URL"):
        now = time.time()
        notice = Notice.objects.filter(due__lte=now, **only).order_by("due", "id").first()
        if notice is None:
            break
        unchanged = Notice.objects.filter(pk=notice.pk, due=notice.due)
        if notice.attempts and now > notice.give_up_at:
            if unchanged.update(due=None):
                logger.error("Gave up an email about response %s.", notice.pending_id)
        elif unchanged.update(due=now + CLAIMED_FOR, attempts=F("attempts") + 1, error=notice.error or "No reply."):
            notice.attempts += 1
            return notice
    return None


def send(notice: Notice, connected: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
    """`connected` surrounds each use of the database, so that no connection waits on the mail server."""
    row = Notice.objects.filter(pk=notice.pk)
    try:
        with translation.override(settings.LANGUAGE_CODE), timezone.override(None):
            with connected():
                message = _prepare(notice)
            if message and not _backend().send_messages([message]):
                raise ConnectionError("The email backend sent nothing.")
    except Exception as error:
        logger.warning("Could not send an email about response %s (%s).", notice.pending_id, type(error).__name__)
        delay = min(_FIRST_DELAY * 2 ** min(notice.attempts - 1, 10), _LONGEST_DELAY)
        with connected():
            row.update(due=time.time() + delay, error=describe(error))
    else:
        with connected():
            row.delete()


def try_again(notices: QuerySet[Notice]) -> int:
    """Gives those that were given up another day."""
    return notices.filter(due=None).update(**a_day_of_tries())


def _prepare(notice: Notice) -> mail.EmailMessage | None:
    pending = PendingResponse.objects.filter(pk=notice.pending_id, status="open").defer("shown").first()
    if pending is None or pending._terms.handed_at != notice.handed_at:
        return None
    if notice.recipient:
        return _compose(notice, pending)
    field = get_user_model().get_email_field_name()
    addresses = {getattr(user, field, "") for user in audience.answerers(pending) if _may_see(user, pending)}
    shared = {name: getattr(notice, name) for name in ("root_id", "pending_id", "handed_at", "created_at")}
    times = a_day_of_tries()
    with db.writing():
        if Notice.objects.filter(pk=notice.pk).delete()[0]:
            Notice.objects.bulk_create(
                Notice(**shared, **times, recipient=to) for to in sorted(filter(None, addresses))
            )
    return None


def _may_see(user: Any, pending: PendingResponse) -> bool:
    scope = audience.in_scope(user, "root")
    return not scope or Run.objects.filter(scope, pk=pending.root_id).exists()


def _compose(notice: Notice, pending: PendingResponse) -> mail.EmailMessage:
    site = setting("BASE_URL").strip().rstrip("/")
    link = site + reverse("agentflow:review", args=[pending.pk])
    paragraphs = [pending.title, _("Review it here: %(link)s") % {"link": link}]
    if due := pending.due_at:
        when = formats.date_format(timezone.localtime(due) if timezone.is_aware(due) else due, "DATETIME_FORMAT")
        paragraphs.append(_("Please decide by %(when)s.") % {"when": when})
    # The same on each attempt, so that a mail program can drop a repeat.
    domain = (urlsplit(site).hostname or "agentflow").encode("idna").decode()
    headers = {"Message-ID": f"<{notice.pk.hex}@{domain}>"}
    subject = " ".join(pending.title.split())[:200]
    return mail.EmailMessage(subject, "\n\n".join(paragraphs), to=[notice.recipient], headers=headers)


def _backend() -> Any:
    mailers = getattr(mail, "mailers", None)  # since Django 6.1
    backend = mail.get_connection() if mailers is None else mailers.default
    if getattr(backend, "timeout", 0) is None:
        vars(backend)["timeout"] = TIMEOUT
    return backend
