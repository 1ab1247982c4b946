"""A page of a run's checkpoints."""

from collections import defaultdict
from contextlib import suppress
from typing import Any
from uuid import UUID

from django.db.models import Case, F, OuterRef, Q, Subquery, UUIDField, When
from django.db.models.functions import Substr
from django.http import HttpRequest
from django.utils.translation import gettext as _
from pydantic_core import from_json

from agentflow.admin.activity import detour
from agentflow.admin.story import Story
from agentflow.display import conversation, words
from agentflow.graph.terms import Terms
from agentflow.inbox import question
from agentflow.inbox.showing import public
from agentflow.models import Checkpoint
from agentflow.models.decision import Decision
from agentflow.models.event import Event
from agentflow.models.message import Delivery

PAGE_SIZE = 40
_DELTA_PREFIX = 20_000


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
        asked=Case(When(kind="review", then=Subquery(settling.values("pending")[:1])), output_field=UUIDField()),
        ready_at=F("parent__created_at"),
        opening=Substr("delta", 1, _DELTA_PREFIX),
        role=F("run__role"),
        position=F("run__position"),
        depth=F("run__depth"),
        fork=F("run__fork_label"),
    )
    first, last = (pks[0], pks[-1]) if pks else (None, None)
    entries = list(rows)
    acts = _acts(story, entries)
    return {
        "entries": [_entry(row, story, chosen) | acts.get(row.pk, {}) for row in entries],
        "earlier": first if first and listed.filter(pk__lt=first).exists() else None,
        "later": last if last and listed.filter(pk__gt=last).exists() else None,
    }


def _acts(story: Story, rows: list[Any]) -> dict[UUID, dict[str, Any]]:
    """The people behind each checkpoint that people made."""
    deciders = defaultdict(list)
    decided = Decision.objects.filter(pending__in=[row.asked for row in rows if row.asked]).exclude(username="")
    for pending, decision, username in decided.values_list("pending", "decision", "username"):
        deciders[pending, decision].append(username)
    acts: dict[UUID, dict[str, Any]] = {
        row.pk: {"by": ", ".join(deciders[row.asked, row.decision])} for row in rows if row.asked
    }
    acts |= {row.pk: {"by": story.forkers.get(row.root_id)} for row in rows if row.kind == "fork"}
    taken = Delivery.objects.filter(root=story.run.pk, checkpoint__in=[row.pk for row in rows if row.kind == "message"])
    acts |= {pk: {"sender": name} for pk, name in taken.values_list("checkpoint", "message__username")}
    if edits := [row for row in rows if row.kind == "edit"]:
        logged = Event.objects.filter(root__in={row.root_id for row in edits}, kind="edited")
        for data in (event.data for event in logged.filter(run__in={row.run_id for row in edits})):
            if "upgrade" not in data:
                acts[UUID(data["checkpoint"])] = {"by": data.get("by"), "detour": detour(data)}
    return acts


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
        "tools": ", ".join(conversation.tools_among(delta.get("add", {}).get(conversation.KEY))),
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
    if checkpoint.kind == "skip" and story.atlas and story.atlas.is_review(checkpoint.path):
        return {"text": _("not needed"), "tone": "cancelled"}
    return {
        "skip": {"text": _("skipped"), "tone": "cancelled"},
        "message": {"text": _("message received"), "tone": "completed"},
        "undo": {"text": _("undone"), "tone": "undone"},
    }.get(checkpoint.kind)
