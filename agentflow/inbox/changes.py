"""What reviewers changed. A title keeps the values that it was asked with, so a page puts the changes ahead of it."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from datetime import date, time, timedelta
from enum import Enum
from typing import Any
from uuid import UUID

from django.db.models import QuerySet
from django.utils.translation import gettext as _

from agentflow.display import words
from agentflow.display.numerals import Number
from agentflow.display.values import even, scalar
from agentflow.graph.registry import find_plan
from agentflow.inbox.showing import public, typed
from agentflow.models import PendingResponse, masking
from agentflow.models.decision import Decision

_MOST_NAMED, _LONGEST_VALUE = 3, 40


def headlines(questions: Collection[PendingResponse], visible: QuerySet[PendingResponse]) -> dict[UUID, str]:
    """Each one's title, with its changes. `visible` bounds the earlier versions that may say what a value was."""
    own: dict[UUID, dict[str, Any]] = defaultdict(dict)
    for made in Decision.objects.filter(pending__in=[one.pk for one in questions]).order_by("pending_id", "id"):
        own[made.pending_id] |= made._plain_changes()
    changed = {
        one: values for one in questions if one.outcome != "reject" and (values := one._terms.changes | own[one.pk])
    }
    found = {one.pk: one.title for one in questions}
    if not changed:
        return found
    shown = PendingResponse.objects.only("shown").in_bulk([one.pk for one in changed])
    runs = [one.run_id for one in changed if one._terms.changes]
    replaced = list(visible.select_related(None).filter(run__in=runs, outcome="changed").order_by("-pk"))
    for pending, after in changed.items():
        before = shown[pending.pk]._plain_values()
        if not pending._terms.changes:
            found[pending.pk] = headline(pending, before, after)
        elif pending._terms.role == "ask" or pending.status != "open":  # any other was given a new title
            asked = _first_version(pending, replaced)
            before = (asked or shown[pending.pk])._plain_values()
            found[pending.pk] = headline(pending, before, after, is_retitled=pending._terms.role != "ask")
    return found


def _first_version(pending: PendingResponse, replaced: list[PendingResponse]) -> PendingResponse | None:
    earlier = (
        one for one in replaced if (one.run_id, one.key) == (pending.run_id, pending.key) and one.pk < pending.pk
    )
    return next((one for one in earlier if not one._terms.changes), None)


def headline(
    pending: PendingResponse, before: Mapping[str, Any], after: Mapping[str, Any], *, is_retitled: bool = False
) -> str:
    names = public(after)
    if len(names) > _MOST_NAMED:  # numbers first, so that an amount is not among those left out
        plan = find_plan(pending.run.graph, pending.run.scope)
        names.sort(key=lambda name: not _is_amount(typed(plan, name, after[name], lambda *_rows: {})))
    said = [text for name in names if (text := _said(pending, name, before, after))]
    if not said:
        return pending.title
    listed = "; ".join(said[:_MOST_NAMED]) + ("; …" if len(said) > _MOST_NAMED else "")
    text = _("%(changes)s, asked again as “%(title)s”") if is_retitled else _("%(changes)s, asked as “%(title)s”")
    return text % {"changes": listed, "title": pending.title}


def own_numbers(pending: PendingResponse, made: Decision) -> str:
    """The numbers that this answer gave, and nothing of what it was asked."""
    after = made._plain_changes()
    return "; ".join(filter(None, (_said(pending, name, {}, after) for name in public(after))))


def _said(pending: PendingResponse, name: str, before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    """Secrets are only named, since a confirmation may travel in a cookie."""
    plan, facts = find_plan(pending.run.graph, pending.run.scope), {"name": words.label(name)}
    if masking.secrets_among(pending.graph, {name: after[name]}):
        return _("%(name)s changed") % facts if name in before else ""
    old, new = (typed(plan, name, side.get(name), lambda *_rows: {}) for side in (before, after))
    if before.get(name) is None and not isinstance(new, Number):  # filling in a blank leaves the title true
        return ""
    is_ref = plan is not None and name in plan.codec.keys and plan.codec.keys[name].has_refs
    if is_ref or not _is_brief(new):
        return _("%(name)s changed") % facts
    facts["new"] = _quoted(new, beside=old)
    if old == new or not _is_brief(old):
        return f"{facts['name']} {facts['new']}"
    return _("%(name)s %(new)s (was %(old)s)") % {**facts, "old": _quoted(old, beside=new)}


def _quoted(value: Any, beside: Any) -> str:
    text = scalar(value, even([beside, value]))
    return _("“%s”") % text if isinstance(value, str) else text


def _is_amount(value: Any) -> bool:
    return isinstance(value, Number) and not isinstance(value, bool)


def _is_brief(value: Any) -> bool:
    if isinstance(value, str):
        return 0 < len(value) <= _LONGEST_VALUE and value.isprintable()
    return isinstance(value, Number | Enum | date | time | timedelta)
