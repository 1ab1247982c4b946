"""Writes and sends the email that asks one person for a decision, or warns an operator that too few can give it."""

from typing import Any
from urllib.parse import urlsplit

from django.core import mail
from django.core.exceptions import ImproperlyConfigured
from django.utils import formats, timezone
from django.utils.translation import gettext as _

from agentflow.graph.guest import Guest
from agentflow.models import PendingResponse, audience, links, shortage
from agentflow.models.notice import Notice

TIMEOUT = 30  # for each exchange with the server, unless the host has set one


def compose(notice: Notice, pending: PendingResponse, person: Any) -> mail.EmailMessage:
    is_guest, is_reminder = isinstance(person, Guest), notice.kind == "reminder"
    link = links.for_guest(pending, person) if is_guest else links.absolute("agentflow:review", pending.pk)
    if link is None:
        raise LookupError("The question has just changed hands.")
    title = _title(pending)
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
    elif short := shortage.of(pending):
        paragraphs.append(shortage.in_words(short))
    subject = _("Reminder: %s") % title if is_reminder else title
    return _message(notice, subject, paragraphs, person.email if is_guest else notice.recipient)


def compose_warning(notice: Notice, pending: PendingResponse, operator: Any) -> mail.EmailMessage:
    """The right to reassign is no right to read a title."""
    title = _title(pending) if audience.has_perm(operator, "agentflow.view_run") else pending.graph
    subject = _("Too few people can answer: %s") % title
    link = _("Reassign it here: %(link)s") % {"link": links.absolute("agentflow:reassign", pending.pk)}
    return _message(notice, subject, [subject, shortage.in_words(shortage.of(pending)), link], notice.recipient)


def _title(pending: PendingResponse) -> str:
    """A title holds the run's values. It stays within a line of ours, so that it cannot pass for one."""
    return " ".join(pending.title.split())


def _message(notice: Notice, subject: str, paragraphs: list[str], to: str) -> mail.EmailMessage:
    if not links.site():
        raise ImproperlyConfigured('This process has no AGENTFLOW["BASE_URL"].')
    # The same on each attempt, so that a mail program can drop a repeat.
    domain = (urlsplit(links.site()).hostname or "agentflow").encode("idna").decode()
    headers = {"Message-ID": f"<{notice.pk.hex}@{domain}>"}
    return mail.EmailMessage(subject[:200], "\n\n".join(paragraphs), to=[to], headers=headers)


def send(message: mail.EmailMessage) -> None:
    mailers = getattr(mail, "mailers", None)  # since Django 6.1
    backend = mail.get_connection() if mailers is None else mailers.default
    if getattr(backend, "timeout", 0) is None:
        vars(backend)["timeout"] = TIMEOUT
    if not backend.send_messages([message]):
        raise ConnectionError("The email backend sent nothing.")
