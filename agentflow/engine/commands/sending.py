"""Sends a message to the run that holds a thread, and to its forks."""

import hashlib
import json
from typing import Any

from django.utils import timezone

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.state import files, sealing
from agentflow.engine.tree.transaction import lock_thread, locked
from agentflow.engine.waits import messages
from agentflow.errors import Conflict, InvalidState
from agentflow.graph.codec import Keep, Key, loads
from agentflow.graph.file import File
from agentflow.graph.plain import dumps_exact
from agentflow.graph.plan import Plan
from agentflow.models import Run
from agentflow.models.base import load_rows
from agentflow.models.message import Message, addressees
from agentflow.models.run import ENDED, UNDO

_ANY_JSON = Key("value", Any)
_LONGEST_MATCH = 1000


def send(top: Plan, thread: str, name: Any, value: Any, *, match: Any, idempotency_key: str | None, by: Any) -> Run:
    path = top.find_wait(name)
    plan, node = top.waits[path]
    text = _checked_match(path, match) if node.action.match else ""
    key = idempotency_key and hashlib.sha256(json.dumps([top.name, thread, idempotency_key]).encode()).hexdigest()
    with db.writing():
        lock_thread(top.name, thread)
        if key and (first := Message.objects.filter(key=key).first()):
            return Run.objects.filter(pk=first.run_id).first() or first.family  # a fork may have been pruned
        # Only now, since the first delivery may have led to the deletion of a row that the value refers to.
        into, attached = plan.codec.keys[node.action.into] if node.action.into else _ANY_JSON, dict[str, File]()
        stored = _checked_value(into, value, attached.update)
        family, recipients = _recipients(top.name, thread)
        files.hold(family.pk, attached)
        if into.is_secret:
            stored = dumps_exact(sealing.value(family, into.name, loads(stored)))
        among = messages.slots(top, path, text)
        message = Message(family=family, run=recipients[0], key=key, path=path, match=db.clean(text), slot=among[0])
        message.value, message.created_at = stored, timezone.now()
        message.username = db.clean(by.get_username()) if by else ""
        message.save()
        for recipient in recipients:
            with locked(recipient, by) as (tree, _):
                messages.deliver(tree, message, among)
    return recipients[0]


def _checked_match(path: str, match: Any) -> str:
    if match is None:
        raise InvalidState(f"The wait {path!r} takes only a message with its match. Give one.", "match")
    if len(text := messages.as_text(match)) > _LONGEST_MATCH:
        raise InvalidState(f"match is at most {_LONGEST_MATCH:,} characters.", "match")
    return text


def _checked_value(key: Key, value: Any, keep: Keep) -> str:
    stored = dumps_exact(key.encode(value, load_rows, keep))
    if len(stored.encode()) > (limit := setting("MAX_STATE_BYTES")):
        raise InvalidState(f"The message's value is past MAX_STATE_BYTES ({limit:,}).", key.name)
    return stored


def _recipients(graph: str, thread: str) -> tuple[Run, list[Run]]:
    """A started run, and those of it and its forks that can still take a message, oldest first."""
    live = addressees(graph, thread)
    if not live:
        raise Run.DoesNotExist(f"Thread {thread!r} of {graph!r} has no run. Start one before sending to it.")
    if live[0].phase == UNDO or live[0].released or live[0].status in ENDED:
        outcome = "is being undone" if live[0].phase == UNDO else f"has ended as {live[0].status}"
        raise Conflict(f"The run on thread {thread!r} of {graph!r} {outcome}, so it takes no message.")
    families = {run: messages.family_of(run) for run in sorted(live, key=lambda run: run.pk)}
    newest = max(families.values(), key=lambda run: run.pk)
    return newest, [run for run, family in families.items() if family == newest]
