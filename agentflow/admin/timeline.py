"""A page of a run's checkpoints, and its latest events."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import Case, F, OuterRef, Q, Subquery, When
from django.db.models.functions import Substr
from django.http import HttpRequest
from django.utils.translation import gettext as _
from pydantic_core import from_json

from agentflow.admin.story import Story
from agentflow.display import words
from agentflow.display.values import moment
from agentflow.graph.terms import Terms
from agentflow.inbox import question
from agentflow.inbox.showing import Shower, public
from agentflow.models import Checkpoint, Run
from agentflow.models.decision import Decision
from agentflow.models.event import Event
from agentflow.models.message import Delivery

PAGE_SIZE = 40
_MOST_EVENTS, _MOST_ENTRIES, _DELTA_PREFIX, _MOST_TEXT = 300, 30, 20_000, 2000


def page(request: HttpRequest, story: Story, chosen: Checkpoint | None) -> dict[str, Any]:
    """The latest checkpoints, or those around `?before=` or `?after=`, oldest first."""
    # A child's first checkpoint only repeats its parent's, unless a fork changed something there.
    repeats = Q(kind="input", seq=None) | Q(kind="fork", delta="{}") & ~Q(run=F("root"))
    listed = story.checkpoints.exclude(repeats)
    ids = listed.values_list("pk", flat=True)
    if after := _cursor(request, "after"):
        pks = list(ids.filter(pk__gt=after).order_by("pk")[:PAGE_SIZE])
    else:
        before = _cursor(request, "before")
        pks = list((ids.filter(pk__lt=before) if before else ids).order_by("-pk")[:PAGE_SIZE])[::-1]
    found = Checkpoint.objects.filter(pk__in=pks).defer("delta", "snapshot").order_by("pk")
    settling = Decision.objects.filter(
        pending__run=OuterRef("run"), pending__path=OuterRef("path"), created_at__lte=OuterRef("created_at")
    ).order_by("-pk")
    rows = found.annotate(
        decision=Case(When(kind="review", then=Subquery(settling.values("decision")[:1]))),
        decider=Case(When(kind="review", then=Subquery(settling.values("username")[:1]))),
        ready_at=F("parent__created_at"),
        opening=Substr("delta", 1, _DELTA_PREFIX),
        role=F("run__role"),
        position=F("run__position"),
        depth=F("run__depth"),
        fork=F("run__fork_label"),
    )
    first, last = (pks[0], pks[-1]) if pks else (None, None)
    taken = Delivery.objects.filter(root=story.run.pk, checkpoint__in=[row.pk for row in rows if row.kind == "message"])
    senders = dict(taken.values_list("checkpoint", "message__username"))
    return {
        "entries": [_entry(row, story, chosen) | {"sender": senders.get(row.pk)} for row in rows],
        "earlier": first if first and listed.filter(pk__lt=first).exists() else None,
        "later": last if last and listed.filter(pk__gt=last).exists() else None,
    }


def _cursor(request: HttpRequest, name: str) -> UUID | None:
    with suppress(ValueError):
        return UUID(request.GET.get(name, ""))
    return None


def title(checkpoint: Checkpoint) -> str:
    if checkpoint.kind == "undo":
        return _("Undo of %s") % checkpoint.path
    named = {"input": _("Input"), "join": _("Branches joined"), "edit": _("State edited"), "fork": _("Forked")}
    return checkpoint.path if checkpoint.node else named.get(checkpoint.kind, checkpoint.kind)


def _entry(row: Any, story: Story, chosen: Checkpoint | None) -> dict[str, Any]:
    delta = from_json(row.opening, allow_partial=True, allow_inf_nan=True)
    has_waited = row.ready_at is not None and row.kind in ("step", "skip", "review", "message")
    return {
        "checkpoint": row,
        "title": row.node or title(row),
        "within": row.path.removesuffix(row.node).rstrip("/").rpartition("/")[2],
        "verdict": question.verdict(Terms(), row.decision) if row.decision else _outcome(story, row),
        "keys": ", ".join(public([*delta.get("set", ()), *delta.get("add", ())])),
        "waited": words.span((row.created_at - row.ready_at).total_seconds() - row.seconds) if has_waited else "",
        "ran": words.span(row.seconds) if row.kind in ("step", "undo") else "",
        "item": row.position + 1 if row.role == "map" and row.node else None,
        "depth": min(row.depth, 3),
        "inherited_from": row.fork if row.root_id != story.run.pk else "",
        "is_chosen": chosen is not None and chosen.pk == row.pk,
    }


def _outcome(story: Story, checkpoint: Checkpoint) -> dict[str, str] | None:
    if story.is_missed_deadline(checkpoint):
        return {"text": _("no message in time"), "tone": "waiting"}
    return {
        "skip": {"text": _("skipped"), "tone": "cancelled"},
        "message": {"text": _("message received"), "tone": "completed"},
        "undo": {"text": _("undone"), "tone": "undone"},
    }.get(checkpoint.kind)


@dataclass
class Happening:
    """An event, or a stretch of text that one attempt emitted piece by piece."""

    event: Event
    text: str = ""
    html: str = ""
    pieces: list[str] = field(default_factory=list)


def activity(story: Story, shower: Shower) -> list[Happening]:
    """Newest first."""
    events = Event.objects.filter(root=story.run.pk).order_by("-seq").defer("payload")
    happenings: list[Happening] = []
    streams: dict[tuple[Any, ...], Happening] = {}
    for event in events.annotate(opening=Substr("payload", 1, _DELTA_PREFIX))[:_MOST_EVENTS]:
        data = from_json(event.opening, allow_partial="trailing-strings", allow_inf_nan=True)
        attempt = event.run_id, event.node, event.attempt, event.kind
        if isinstance(data, str) and attempt in streams:
            streams[attempt].pieces.append(data)
        elif len(happenings) < _MOST_ENTRIES:
            happenings.append(happening := Happening(event))
            streams = {key: stream for key, stream in streams.items() if key[0] != event.run_id}
            if event.kind not in ("custom", "reasoning"):
                happening.text = " ".join(_sentences(event, data))
            elif isinstance(data, str):
                streams[attempt], happening.pieces = happening, [data]
            else:
                happening.html = shower.painter().paint(data)
    for happening in happenings:
        if text := "".join(reversed(happening.pieces)):
            happening.text = text if len(text) <= _MOST_TEXT else f"…{text[-_MOST_TEXT:]}"
    return sorted([*happenings, *_milestones(story)], key=lambda one: -one.event.seq)[:_MOST_ENTRIES]


def _milestones(story: Story) -> Iterator[Happening]:
    """Messages, missed deadlines and undos, whose checkpoints stand for their events."""
    if not (story.atlas and (story.atlas.has_waits or story.atlas.has_undos)):
        return
    texts = {"message": _("Message received"), "undo": _("Undone"), "skip": _("No message came before the deadline")}
    found = Checkpoint.objects.filter(root=story.run.pk, seq__isnull=False, kind__in=texts).defer("delta", "snapshot")
    for one in found.order_by("-seq")[:_MOST_EVENTS]:
        if one.kind != "skip" or story.is_missed_deadline(one):
            event = Event(seq=one.seq or 0, node=one.node, path=one.path, created_at=one.created_at)
            yield Happening(event, texts[one.kind])


def _sentences(event: Event, data: dict[str, Any]) -> Iterator[str]:
    if event.kind == "waiting" and data.get("kind") in ("message", "sleep"):
        until = data.get("until") and moment(datetime.fromisoformat(data["until"]))
        if data["kind"] == "sleep":
            yield _("Sleeping until %s") % until
        else:
            yield _("Waiting for a message until %s") % until if until else _("Waiting for a message")
    elif event.kind == "waiting" and data.get("kind") != "interrupt":
        handed = _("Escalated") if "escalated" in data else _("Reassigned") if "reassigned" in data else _("Asked")
        to = data.get("escalated") or data.get("reassigned") or {}
        names = ", ".join(name for kind in ("names", "groups", "guests") for name in to.get(kind, ()))
        yield f"{handed}: {data.get('title', '')}"
        if names:
            yield _("To %s") % names
    elif event.kind == "answered":
        yield _("Answered “%s”") % data.get("decision", "")
    elif event.kind == "edited":
        yield _("Edited %s") % ", ".join(data.get("keys", ()))
    elif event.kind == "erased":
        yield _("Erased")
    elif event.kind == "retry":
        yield _("Attempt %(attempt)d failed: %(error)s") % {"attempt": event.attempt, "error": data.get("error", "")}
    else:
        named = {"started": _("Started"), "forked": _("Forked"), "resumed": _("Resumed"), **dict(Run.Status.choices)}
        yield str(data.get("reason") or data.get("title") or named.get(event.kind, event.kind))
    if data.get("by") and event.kind != "cancelled":
        yield f"({data['by']})"
