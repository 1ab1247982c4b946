"""The links that mail and notices carry. A guest's holds a key, which is all that admits them."""

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode, urlsplit

from django.conf import settings
from django.core.signing import BadSignature, Signer
from django.urls import get_script_prefix, reverse

from agentflow.conf import setting
from agentflow.graph.guest import Guest
from agentflow.models.assignee import Assignee
from agentflow.models.pending import PendingResponse

_LONGEST_KEY = 200


@dataclass(frozen=True)
class Invitation:
    pending: PendingResponse
    guest: Guest
    is_live: bool
    """False once the question has closed or was taken from them. Nothing of it may then be shown."""


def site() -> str:
    return str(setting("BASE_URL") or "").strip().rstrip("/")


def absolute(route: str, *arguments: Any) -> str:
    """Without BASE_URL, only the path. A worker's threads have no script prefix, so the setting is read here."""
    path = reverse(route, args=arguments).removeprefix(get_script_prefix())
    prefix = (settings.FORCE_SCRIPT_NAME or get_script_prefix()).rstrip("/")
    return f"{site()}{'' if urlsplit(site()).path.endswith(prefix) else prefix}/{path}"


def for_guest(pending: PendingResponse, guest: Guest) -> str | None:
    """None unless it is put to them. The key names their row, and a question that is given back gets a new row.

    It is in the query, which Django's request log leaves out.
    """
    row = pending.assignees.filter(current=True, guest=guest.email).first()
    if row is None:
        return None
    # The signature comes first, since mail programs drop a final "-".
    key = f"{_signer(pending.pk).signature(str(row.pk))}.{row.pk}"
    return f"{absolute('agentflow:guest', pending.pk)}?{urlencode({'key': key})}"


def invitation(pending: Any, key: str) -> Invitation | None:
    """What a guest's key opens, or None if we never made it, or its run was pruned."""
    if len(text := f"{pending}{key}") > _LONGEST_KEY or not text.isascii():
        return None
    signature, _, value = key.strip().partition(".")
    try:
        pk = _signer(pending).unsign(f"{value}:{signature}")
    except BadSignature:
        return None
    row = Assignee.objects.select_related("pending__run", "pending__root").filter(pk=pk, pending=pending).first()
    if row is None or not row.guest:
        return None
    return Invitation(row.pending, Guest(row.guest), row.current and row.pending.status == "open")


def _signer(pending: Any) -> Signer:
    return Signer(salt=f"agentflow.guest.{pending}.")
