"""Delivers stored notices: to each address and function separately, at least once, with retries for a day."""

import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from django.conf import settings
from django.contrib.auth import get_user_model
from django.db.models import F, Q
from django.utils import timezone, translation

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.execution.failure import describe
from agentflow.engine.worker import calls, mail
from agentflow.graph.guest import Guest
from agentflow.models import PendingResponse, audience, shortage
from agentflow.models.notice import FOR_EVERYONE, Notice, a_day_of_tries

logger = logging.getLogger("agentflow")
CLAIMED_FOR = 120
_FIRST_DELAY, _LONGEST_DELAY = 5, 900


def claim(**only: Any) -> Notice | None:
    """Takes the notice that has been due longest. If its sender dies or hangs, it becomes due again."""
    while setting("BASE_URL") or setting("NOTIFY"):
        now = time.time()
        notice = Notice.objects.filter(due__lte=now, **only).order_by("due", "id").first()
        if notice is None:
            break
        unchanged = Notice.objects.filter(pk=notice.pk, due=notice.due)
        if notice.attempts and now > notice.give_up_at:
            if unchanged.update(due=None):
                logger.error("Gave up a notice about run %s.", notice.root_id)
        elif unchanged.update(due=now + CLAIMED_FOR, attempts=F("attempts") + 1, error=notice.error or "No reply."):
            notice.attempts += 1
            return notice
    return None


def send(notice: Notice, connected: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
    """`connected` surrounds each use of the database, so that no connection waits on another server."""
    row = Notice.objects.filter(pk=notice.pk)
    try:
        with translation.override(settings.LANGUAGE_CODE), timezone.override(None):
            with connected():
                deliver = _prepare(notice)
            if deliver:
                deliver()
    except Exception as error:
        logger.warning("Could not send a notice about run %s (%s).", notice.root_id, type(error).__name__)
        delay = min(_FIRST_DELAY * 2 ** min(notice.attempts - 1, 10), _LONGEST_DELAY)
        with connected():
            row.update(due=time.time() + delay, error=describe(error))
    else:
        with connected():
            row.delete()


def _prepare(notice: Notice) -> Callable[[], None] | None:
    """What is left to do without the database, if anything."""
    if notice.pending_id is None:
        return partial(calls.make, notice.function, calls.about_the_run(notice))
    pending = PendingResponse.objects.filter(pk=notice.pending_id, status="open").defer("shown").first()
    if pending is None or _is_stale(notice, pending):
        return None
    if notice.function:
        people = _people(pending, notice.kind)
        return partial(calls.make, notice.function, calls.about_the_question(notice, pending, people))
    if notice.recipient:
        return _prepare_mail(notice, pending)
    _make_one_for_each(notice, pending)
    return None


def _prepare_mail(notice: Notice, pending: PendingResponse) -> Callable[[], None] | None:
    if people := _people(pending, notice.kind, notice.recipient):
        return partial(mail.send, mail.compose(notice, pending, people[0]))
    for operator in _to_warn(pending):
        if audience.address_of(operator) == notice.recipient.lower():
            return partial(mail.send, mail.compose_warning(notice, pending, operator))
    return None


def _to_warn(pending: PendingResponse) -> list[Any]:
    """Those who can mend it, while it has too few people. A reminder finds it so if its people have left since."""
    return audience.operators(pending) if shortage.of(pending) else []


def _is_stale(notice: Notice, pending: PendingResponse) -> bool:
    """A reminder that is for everyone is for whoever has the question when it falls due."""
    if notice.kind == "reminder" and (pending.is_blocked or not (notice.recipient or notice.function)):
        return pending.is_blocked
    return notice.handed_at != pending._terms.handed_at


def _people(pending: PendingResponse, kind: str, address: str = "") -> list[Any]:
    """Those who can still answer, guests first. While it is claimed, only the holder is reminded."""
    holder = pending.claimed_by if kind == "reminder" else None
    return [one for one in audience.able(pending, address) if holder is None or one == holder]


def _make_one_for_each(notice: Notice, pending: PendingResponse) -> None:
    """All that is due about one question is told once, so that an outage ends in no burst."""
    about = Notice.objects.filter(pending=pending.pk)
    addresses = _addresses([*_to_warn(pending), *audience.able(pending)]) if setting("BASE_URL") else []
    with db.writing():
        is_due = Q(due__lte=time.time()) | Q(attempts__gt=0)
        due = list(about.filter(FOR_EVERYONE, is_due).select_for_update().order_by("id"))
        if notice not in due:
            return
        # One that was stored since the question was read is about other people, and is left to its own turn.
        handed_at = pending._terms.handed_at
        due = [one for one in due if one.kind == "reminder" or one.handed_at == handed_at]
        about.filter(pk__in=[one.pk for one in due]).delete()
        kind = "requested" if any(one.kind == "requested" for one in due) else "reminder"
        targets = [(address, "") for address in addresses] + [("", path) for path in dict.fromkeys(setting("NOTIFY"))]
        on_their_way = set(about.filter(handed_at=handed_at, due__isnull=False).values_list("recipient", "function"))
        shared = {"root_id": pending.root_id, "pending": pending, "kind": kind, "handed_at": handed_at}
        Notice.objects.bulk_create(
            Notice(**shared, **a_day_of_tries(), created_at=timezone.now(), recipient=address, function=path)
            for address, path in targets
            if (address, path) not in on_their_way
        )


def _addresses(people: list[Any]) -> list[str]:
    """One for each mailbox, spelt as its owner has it."""
    field = get_user_model().get_email_field_name()
    spelt = {
        audience.address_of(one): one.email if isinstance(one, Guest) else getattr(one, field, "") for one in people
    }
    return sorted(str(address).strip() for mailbox, address in spelt.items() if mailbox)
