"""Writes and sends the email that asks one person for a decision."""

from typing import Any
from urllib.parse import urlsplit

from django.core import mail
from django.core.exceptions import ImproperlyConfigured
from django.utils import formats, timezone
from django.utils.translation import gettext as _

from agentflow.graph.guest import Guest
from agentflow.models import PendingResponse, links
from agentflow.models.notice import Notice

TIMEOUT = 30  # for each exchange with the server, unless the host has set one


def compose(notice: Notice, pending: PendingResponse, person: Any) -> mail.EmailMessage:
    if not links.site():
        raise ImproperlyConfigured('This process has no AGENTFLOW["BASE_URL"].')
    is_guest, is_reminder = isinstance(person, Guest), notice.kind == "reminder"
    link = links.for_guest(pending, person) if is_guest else links.absolute("agentflow:review", pending.pk)
    if link is None:
        raise LookupError("The question has just changed hands.")
    # A title holds the run's values. It stays within a line of ours, so that it cannot pass for one.
    title = " ".join(pending.title.split())
    opening = _("Still waiting for your decision: %s") if is_reminder else _("Waiting for your decision: %s")
    paragraphs = [opening % title, _("Review it here: %(link)s") % {"link": link}]
    if due := pending.due_at:
        when = formats.date_format(timezone.localtime(due) if timezone.is_aware(due) else due, "DATETIME_FORMAT")
        facts = {"when": when, "zone": timezone.get_current_timezone_name()}
        paragraphs.append(_("Please decide by %(when)s (%(zone)s).") % facts)
    if is_guest:
        paragraphs.append(
            _("You need no account. Anyone with this link can answer in your name, so do not forward it.")
        )
    # The same on each attempt, so that a mail program can drop a repeat.
    domain = (urlsplit(links.site()).hostname or "agentflow").encode("idna").decode()
    headers = {"Message-ID": f"<{notice.pk.hex}@{domain}>"}
    subject = (_("Reminder: %s") % title if is_reminder else title)[:200]
    to = person.email if is_guest else notice.recipient
    return mail.EmailMessage(subject, "\n\n".join(paragraphs), to=[to], headers=headers)


def send(message: mail.EmailMessage) -> None:
    mailers = getattr(mail, "mailers", None)  # since Django 6.1
    backend = mail.get_connection() if mailers is None else mailers.default
    if getattr(backend, "timeout", 0) is None:
        vars(backend)["timeout"] = TIMEOUT
    if not backend.send_messages([message]):
        raise ConnectionError("The email backend sent nothing.")
