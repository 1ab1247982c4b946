"""What has happened to a run, and who did it, newest first."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from itertools import islice
from typing import Any

from django.db.models import QuerySet
from django.db.models.functions import Substr
from django.utils.translation import gettext as _
from pydantic_core import from_json

from agentflow.admin.story import Story
from agentflow.display.values import moment
from agentflow.graph.terms import Terms
from agentflow.inbox import question
from agentflow.inbox.showing import Shower, public
from agentflow.models import Checkpoint, Run, shortage
from agentflow.models.decision import Decision
from agentflow.models.event import EMITTED, Event
from agentflow.models.message import Delivery

FEW, MANY = 30, 1000
_MOST_EMITTED, _PAYLOAD_PREFIX, _MOST_TEXT = 300, 20_000, 2000
_ACTS = ("paused", "unpaused", "resumed", "edited", "forked", "undoing", "released", "unclaimed", "erased")


@dataclass
class Happening:
    """An event, or a stretch of text that one attempt emitted piece by piece."""

    event: Event
    text: str = ""
    by: str = ""
    html: str = ""
    pieces: list[str] = field(default_factory=list)


def latest(story: Story, shower: Shower, most: int) -> list[Happening]:
    """Clocks differ, so the log keeps its own order. Only what has no number in it is placed by its time."""
    numbered = sorted([*_logged(story, shower, most), *_milestones(story, most)], key=lambda one: -one.event.seq)
    sources = numbered, _sent(story, most), _forks(story)
    return list(islice(heapq.merge(*sources, key=lambda one: one.event.created_at, reverse=True), most))


def _read(events: QuerySet[Event], most: int) -> list[tuple[Event, Any]]:
    found = events.order_by("-seq").defer("payload").annotate(opening=Substr("payload", 1, _PAYLOAD_PREFIX))
    return [(one, from_json(one.opening, allow_partial="trailing-strings", allow_inf_nan=True)) for one in found[:most]]


def _logged(story: Story, shower: Shower, most: int) -> list[Happening]:
    """What steps emit is read apart, so that no flood of it can hide an act."""
    log = Event.objects.filter(root=story.run.pk)
    events = _read(log.exclude(kind__in=EMITTED), most) + _read(log.filter(kind__in=EMITTED), _MOST_EMITTED)
    _add_changed_keys([data for event, data in events if event.kind == "answered"])
    happenings: list[Happening] = []
    streams: dict[tuple[Any, ...], Happening] = {}
    for event, data in sorted(events, key=lambda pair: -pair[0].seq):
        attempt = event.run_id, event.node, event.attempt, event.kind
        if isinstance(data, str) and attempt in streams:
            streams[attempt].pieces.append(data)
        elif len(happenings) < most:
            happenings.append(happening := Happening(event))
            streams = {key: stream for key, stream in streams.items() if key[0] != event.run_id}
            if event.kind not in EMITTED:
                happening.text, happening.by = _sentence(event, data), _actor(story.run, event, data)
            elif isinstance(data, str):
                streams[attempt], happening.pieces = happening, [data]
            else:
                happening.html = shower.painter().paint(data)
    for happening in happenings:
        if text := "".join(reversed(happening.pieces)):
            happening.text = text if len(text) <= _MOST_TEXT else f"…{text[-_MOST_TEXT:]}"
    return happenings


def _add_changed_keys(answers: list[dict[str, Any]]) -> None:
    """Without them, an approval would read as one of the values that the title was asked with."""
    decisions = Decision.objects.filter(pending__in=[data["pending"] for data in answers if "pending" in data])
    changed = {(str(one.pending_id), one.username): public(one._plain_changes()) for one in decisions}
    for data in answers:
        data["keys"] = changed.get((data.get("pending", ""), data.get("by") or ""), [])


def _milestones(story: Story, most: int) -> Iterator[Happening]:
    """Messages, missed deadlines and undos, whose checkpoints stand for their events."""
    if not (story.atlas and (story.atlas.has_waits or story.atlas.has_undos)):
        return
    texts = {"message": _("Message received"), "undo": _("Undone"), "skip": _("No message came before the deadline")}
    found = Checkpoint.objects.filter(root=story.run.pk, seq__isnull=False, kind__in=texts).defer("delta", "snapshot")
    for one in found.order_by("-seq")[: max(most, _MOST_EMITTED)]:
        if one.kind != "skip" or story.is_missed_deadline(one):
            event = Event(seq=one.seq or 0, node=one.node, path=one.path, created_at=one.created_at)
            yield Happening(event, texts[one.kind])


def _sent(story: Story, most: int) -> Iterator[Happening]:
    if story.atlas and story.atlas.has_waits:
        found = Delivery.objects.filter(root=story.run.pk).order_by("-message")
        for path, username, when in found.values_list("message__path", "message__username", "message__created_at")[
            :most
        ]:
            by = username or _unnamed(story.run)
            yield Happening(Event(node=path, path=path, created_at=when), _("Message sent"), by)


def _forks(story: Story) -> list[Happening]:
    """Each is in the log of the fork, and not in that of its source."""
    made = [twig for _depth, twig in story.family if twig.point and twig.point.root_id == story.run.pk]
    return [
        Happening(
            Event(created_at=twig.run.created_at),
            _("Fork %s was started from this run") % twig.run.fork_label,
            twig.by or _unnamed(twig.run),
        )
        for twig in sorted(made, key=lambda twig: twig.run.created_at, reverse=True)
    ]


def _unnamed(run: Run) -> str:
    """Who acted, where the record has no name. Erasing takes names out."""
    return "" if run.erased_at else _("the application")


def _actor(run: Run, event: Event, data: dict[str, Any]) -> str:
    if event.kind == "cancelled" and str(data.get("reason")).startswith(f"Cancelled by {data.get('by')}"):
        return ""
    if event.kind == "waiting" and "reassigned" not in data:
        return ""  # the engine asks, whoever's act led to it
    is_the_engines = "upgrade" in data or (event.kind == "resumed" and data.get("reason", "Retried") != "Retried")
    is_an_act = event.kind == "waiting" or (event.kind in _ACTS and not is_the_engines)
    return str(data.get("by") or (_unnamed(run) if is_an_act else ""))


def _sentence(event: Event, data: dict[str, Any]) -> str:
    if event.kind == "waiting":
        return f"{_waiting(data)} {shortage.in_words(data['shortage'])}" if "shortage" in data else _waiting(data)
    if event.kind == "answered":
        verdict, keys = question.verdict(Terms(), data.get("decision", ""))["text"], ", ".join(data["keys"])
        return _("%(verdict)s, having changed %(keys)s") % {"verdict": verdict, "keys": keys} if keys else verdict
    if event.kind == "edited":
        keys = ", ".join(public(data.get("keys", ())))
        edited = _("Upgraded to a new version") if "upgrade" in data else _("Edited %s") % keys if keys else _("Edited")
        return ". ".join(filter(None, (edited, detour(data))))
    if event.kind == "retry":
        return _("Attempt %(attempt)d failed: %(error)s") % {"attempt": event.attempt, "error": data.get("error", "")}
    named = {
        **dict(Run.Status.choices),
        "forked": _("Forked"),
        "paused": _("Asked to pause"),
        "unpaused": _("Resumed before it had paused"),
        "resumed": _("Resumed for one step") if data.get("step") else _("Resumed"),
        "undoing": _("Cancelled, and to be undone"),
        "released": _("Released"),
        "claimed": _("Claimed"),
        "unclaimed": _("Ended the claim of %s") % data.get("holder", ""),
        "erased": _("Erased"),
    }
    return str(data.get("reason") or named.get(event.kind, event.kind))


def detour(edited: dict[str, Any]) -> str:
    """Where an edit led the run, if that was elsewhere."""
    if "skipped" in edited:
        return _("Skipped %(skipped)s, and moved on to %(next)s") % {**edited, "skipped": ", ".join(edited["skipped"])}
    return _("Moved on to %(next)s") % edited if "next" in edited else ""


def _waiting(data: dict[str, Any]) -> str:
    until = data.get("until") and moment(datetime.fromisoformat(data["until"]))
    if data.get("kind") == "sleep":
        return _("Sleeping until %s") % until
    if data.get("kind") == "message":
        return _("Waiting for a message until %s") % until if until else _("Waiting for a message")
    if data.get("kind") == "interrupt":
        return str(data.get("title", ""))
    to = data.get("escalated") or data.get("reassigned") or {}
    people = [*to.get("names", ()), *(_("the group “%s”") % name for name in to.get("groups", ()))]
    people += [_("the guest %s") % address for address in to.get("guests", ())]
    facts = {"people": ", ".join(people), "title": data.get("title", "")}
    if "escalated" in data:
        return _("Escalated to %(people)s: %(title)s") % facts
    return (_("Reassigned to %(people)s: %(title)s") if "reassigned" in data else _("Asked: %(title)s")) % facts
