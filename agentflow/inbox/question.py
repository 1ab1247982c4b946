"""What a page says about one question, in plain words."""

from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.translation import gettext as _

from agentflow import access
from agentflow.display import words
from agentflow.display.values import moment
from agentflow.graph.terms import Terms
from agentflow.inbox import repeats, sites
from agentflow.inbox.showing import Shower, public
from agentflow.models import PendingResponse, audience
from agentflow.models.decision import Decision

_MOST_ASSIGNEES = 20


def button_text(terms: Terms, decision: str) -> str:
    usual = {"approve": _("Approve"), "reject": _("Reject")}
    return terms.labels.get(decision) or usual.get(decision) or words.label(decision)


def verdict(terms: Terms, decision: str) -> dict[str, str]:
    """A decision that has been made, with the run status whose colour it takes."""
    usual = {"approve": (_("Approved"), "completed"), "reject": (_("Rejected"), "rejected")}
    text, tone = usual.get(decision) or (button_text(terms, decision), "queued")
    return {"text": text, "tone": tone}


def outcome(pending: PendingResponse) -> dict[str, str]:
    if pending.status in ("answered", "expired") and pending.outcome:
        return verdict(pending._terms, pending.outcome)
    return {"text": pending.get_status_display(), "tone": "waiting" if pending.status == "open" else "cancelled"}


def describe(
    request: HttpRequest, pending: PendingResponse, visible: QuerySet[PendingResponse], editing: list[str]
) -> dict[str, Any]:
    """`visible` bounds the other questions that may be mentioned. The keys in `editing` are left to the form."""
    user, terms, values = request.user, pending._terms, pending._plain_values()
    shower, decisions = Shower(request, pending.run), list(pending.decisions.all())
    earlier = _earlier(pending, visible)
    successor = None
    if pending.status == "withdrawn":
        successor = visible.filter(run=pending.run_id, key=pending.key, pk__gt=pending.pk).order_by("pk").last()
    is_open = pending.status == "open"
    may_reassign = is_open and pending.audience != "application" and access.may(user, "change_pendingresponse")
    return {
        "title": pending.title,
        "pending": pending,
        "workflow": words.label(pending.run.graph),
        "outcome": outcome(pending),
        "rows": shower.rows(values, [name for name in public(values) if name not in editing]),
        "since": shower.changes(earlier._plain_values(), values) if earlier else [],
        "earlier": earlier,
        "earlier_decision": earlier.decisions.last() if earlier and earlier.status != "withdrawn" else None,
        "repeat": repeats.describe(pending, visible),
        "decisions": [
            {
                "made": made,
                "who": _who(pending, made),
                "verdict": verdict(terms, made.decision),
                "changes": shower.changes(values, values | made._plain_changes()),
            }
            for made in decisions
        ],
        "quorum": terms.quorum,
        "why": _why(user, pending, terms),
        "is_overdue": is_open
        and pending.due_at is not None
        and pending.due_at.timestamp() < timezone.now().timestamp(),
        "then": _at_deadline(terms),
        "closing": _closing(pending, decisions),
        "successor": successor,
        "run_url": sites.admin_link(request, sites.site_for(request), pending.root),
        "reassign_url": sites.link("agentflow:reassign", pending.pk) if may_reassign else "",
        "is_cut": shower.is_cut,
    }


def shortage(pending: PendingResponse) -> str:
    """Says so if too few people are left to approve an open question."""
    if pending.status != "open" or pending.audience == "application":
        return ""
    if pending.audience == "permission" and audience.permission_holders() is None:
        return ""
    needed = pending._terms.quorum - pending.decisions.count()
    if (able := audience.answerers(pending).values("pk").distinct()[:needed].count()) == needed:
        return ""
    if able:
        return _("This needs more approvals than its people can give. Hand it to more people.")
    return _(
        "Nobody can answer this. Its group is missing or empty, or its people are inactive, have already approved, "
        "or may not because they started or edited the run. Reassign it, or add someone to its group."
    )


def _earlier(pending: PendingResponse, visible: QuerySet[PendingResponse]) -> PendingResponse | None:
    """The last version of this question. After an approval, a loop asks about something else."""
    last = visible.filter(run=pending.run_id, key=pending.key, pk__lt=pending.pk).order_by("pk").last()
    return last if last and last.outcome != "approve" and pending.kind == "review" else None


def _who(pending: PendingResponse, made: Decision) -> str:
    return made.username or (_("The deadline") if pending.status == "expired" else _("The application"))


def _why(user: Any, pending: PendingResponse, terms: Terms) -> str:
    if pending.audience == "application":
        return _("Only the application answers this.")
    if pending.audience == "permission":
        return _("Open to everyone who may answer unassigned reviews.")
    assignees = pending.assignees.filter(current=True).select_related("user").order_by("pk")
    names = []
    for one in assignees[:_MOST_ASSIGNEES]:
        if one.user is None:
            names.append(_("the group “%s”") % one.group)
        else:
            names.append(_("you") if one.user_id == user.pk else one.user.get_username())
    sentence = {
        "escalated": _("Passed on to %s, because nobody decided in time."),
        "reassigned": _("Reassigned to %s."),
    }.get(terms.handed, _("Assigned to %s."))
    return sentence % ", ".join(names) if names else _("Assigned to nobody.")


def _at_deadline(terms: Terms) -> str:
    if terms.escalations:
        groups = terms.escalations[0]["groups"]
        if groups and not terms.escalations[0]["users"]:
            return _("Then it is passed on to %s.") % ", ".join(_("the group “%s”") % name for name in groups)
        return _("Then it is passed on to someone else.")
    usual = {"approve": _("Then it is approved automatically."), "reject": _("Then it is rejected automatically.")}
    return usual.get(terms.on_deadline) or _("Then the decision is “%s”.") % button_text(terms, terms.on_deadline)


def _closing(pending: PendingResponse, decisions: list[Decision]) -> str:
    """Who ended the question, how, and when."""
    if pending.closed_at is None:
        return ""
    facts = {"when": moment(pending.closed_at), "what": button_text(pending._terms, pending.outcome)}
    if pending.status == "expired":
        return _("Nobody decided in time. On %(when)s the decision became “%(what)s”.") % facts
    if pending.status == "answered":
        if not decisions:
            return _("Resumed on %(when)s.") % facts
        return _("%(who)s chose “%(what)s” on %(when)s.") % {**facts, "who": _who(pending, decisions[-1])}
    sentence = {
        "changed": _("%(who)s changed the values on %(when)s, so it was asked again."),
        "edited": _("%(who)s edited the run on %(when)s, so this was withdrawn."),
        "cancelled": _("%(who)s stopped the run on %(when)s, so this was withdrawn."),
        "rejected": _("Another part of this work was rejected on %(when)s, so this was withdrawn."),
    }.get(pending.outcome, _("Withdrawn on %(when)s, because its workflow changed or failed."))
    return sentence % {**facts, "who": pending.closed_by or _("The application")}
