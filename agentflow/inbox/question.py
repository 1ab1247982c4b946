"""What a page says about one question, in plain words."""

from dataclasses import replace
from datetime import datetime
from itertools import islice
from typing import Any

from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils import timezone
from django.utils.functional import Promise
from django.utils.text import get_text_list
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from agentflow import access
from agentflow.display import words
from agentflow.display.values import moment
from agentflow.graph.functions import placeholders, render
from agentflow.graph.terms import Terms
from agentflow.inbox import changes, downloads, repeats, sites
from agentflow.inbox.showing import Shower, public
from agentflow.models import PendingResponse, audience, masking
from agentflow.models import shortage as shortages
from agentflow.models.assignee import Assignee
from agentflow.models.base import typed
from agentflow.models.decision import Decision

_MOST_ASSIGNEES = 20


def terms_of(pending: PendingResponse) -> Terms:
    """Its terms, with lazy labels in the reader's language. They were stored in the language of whoever asked."""
    terms = pending._terms
    review = pending._as_coded() if any(terms.labels.values()) else None
    coded = review.labels if review and review.labels and not callable(review.labels) else {}
    labels = dict(terms.labels)
    for name, text in coded.items():
        if isinstance(text, Promise) and name in labels:
            needed = set(placeholders(text))
            is_loaded = "shown" not in pending.get_deferred_fields()
            values = masking.for_reader(pending.graph, pending._plain_values()) if needed and is_loaded else {}
            if needed <= values.keys():
                labels[name] = render(text, typed(pending.run, {key: values[key] for key in needed}))
    return replace(terms, labels=labels)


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
        return verdict(terms_of(pending), pending.outcome)
    return {"text": pending.get_status_display(), "tone": "waiting" if pending.status == "open" else "cancelled"}


def describe(
    request: HttpRequest, pending: PendingResponse, visible: QuerySet[PendingResponse], editing: list[str]
) -> dict[str, Any]:
    """`visible` bounds the other questions that may be mentioned. The keys in `editing` are left to the form."""
    user, terms, values = request.user, terms_of(pending), pending._plain_values()
    in_inbox = request.resolver_match is not None and "admin" not in request.resolver_match.app_names
    link = downloads.links(request, pending) if in_inbox else None
    shower = Shower(request, pending.run, link, reads_secrets=lambda: access.reads_secrets(user, pending))
    decisions = list(pending.decisions.all())
    earlier = _earlier(pending, visible)
    if earlier and pending.root.erased_at:  # two empty versions would read as unchanged
        earlier = None
    successor = None
    if pending.status == "withdrawn" or pending.outcome not in ("", "approve"):
        successor = visible.filter(run=pending.run_id, key=pending.key, pk__gt=pending.pk).order_by("pk").last()
    is_open = pending.status == "open"
    assignees = _current(pending)
    changed = decisions[-1]._plain_changes() if decisions and pending.status == "answered" else {}
    unedited = [name for name in public(values) if name not in editing]
    since = shower.changes(*_comparable(user, earlier, values)) if earlier else []
    # The approval whose change had it asked again is kept here, where the values already include it.
    own_change = since if earlier and earlier.outcome == "changed" else []
    return {
        "title": changes.headlines([pending], visible)[pending.pk],
        "pending": pending,
        "workflow": words.label(pending.run.graph),
        "outcome": outcome(pending),
        "rows": shower.decided(values, changed) if changed else shower.rows(values, unedited),
        "since": since,
        "earlier": earlier,
        "earlier_decision": earlier.decisions.last() if earlier and earlier.status != "withdrawn" else None,
        "repeat": repeats.describe(pending, visible),
        "decisions": [
            {
                "made": made,
                "who": _who(pending, made),
                "verdict": verdict(terms, made.decision),
                "changes": shower.changes(values, values | made._plain_changes())
                or (own_change if made._plain_changes() else []),
            }
            for made in decisions
        ],
        "quorum": terms.quorum,
        "why": who_decides(user, pending, assignees),
        "is_shared": is_open and _is_shared(user, pending, assignees),
        "shortage": shortage(pending),
        "sequel": sequel(pending),
        "is_overdue": is_open
        and pending.due_at is not None
        and pending.due_at.timestamp() < timezone.now().timestamp(),
        "then": _at_deadline(terms),
        "closing": closing(pending, decisions),
        "successor": successor,
        "run_url": sites.admin_link(request, sites.site_for(request), pending.root),
        "reassign_url": sites.link("agentflow:reassign", pending.pk) if access.may_reassign(user, pending) else "",
        "reassign_text": _("Reassign") if access.may(user, "change_pendingresponse") else _("Delegate"),
        "is_cut": shower.is_cut,
    }


def _is_shared(user: Any, pending: PendingResponse, assignees: list[Assignee]) -> bool:
    """Whether anyone else could answer, so that a claim would mean something."""
    if [one.user_id for one in assignees] == [user.pk]:
        return False
    return list(islice(audience.able(pending), 2)) != [user]


def sequel(pending: PendingResponse) -> dict[str, Any] | None:
    """How the run has gone since the decision. Its errors are left out, since a reviewer may not read the run."""
    if pending.status not in ("answered", "expired"):
        return None
    status = pending.root.status
    badge, text = {
        "completed": ("", _("The work has finished.")),
        "failed": (_("Work failed"), _("The work failed after this decision. It may not have been carried out.")),
        "blocked": (_("Work held up"), _("The work is held up by a problem with its workflow.")),
        "cancelled": (_("Work stopped"), _("The work was stopped after this decision.")),
        "rejected": (_("Work rejected"), _("The work ended with a rejection.")),
        "waiting": ("", _("The work is waiting at a later step.")),
    }.get(status, ("", _("The work is going on.")))
    is_news = status in ("failed", "blocked", "cancelled") or (status == "rejected" and pending.outcome == "approve")
    return {"badge": badge, "text": text, "tone": status, "is_news": is_news}


def shortage(pending: PendingResponse) -> str:
    """Says so if too few people are left to approve an open question."""
    return shortages.in_words(shortages.of(pending))


def _earlier(pending: PendingResponse, visible: QuerySet[PendingResponse]) -> PendingResponse | None:
    """The last version of this question. After an approval, a loop asks about something else."""
    last = visible.filter(run=pending.run_id, key=pending.key, pk__lt=pending.pk).order_by("pk").last()
    return last if last and last.outcome != "approve" and pending.kind == "review" else None


def _comparable(user: Any, earlier: PendingResponse, now: dict[str, Any]) -> list[dict[str, Any]]:
    """Reviewing this version is no right to the secrets of the last."""
    values = earlier._plain_values()
    secrets = masking.secrets_among(earlier.graph, values)
    if not secrets or access.reads_secrets(user, earlier):
        return [values, now]
    same = {name for name in secrets if values[name] == now.get(name)}  # or a mask would differ from its ciphertext
    sides = (masking.for_reader(earlier.graph, values), now)
    return [{name: plain for name, plain in side.items() if name not in same} for side in sides]


def _who(pending: PendingResponse, made: Decision) -> str:
    return made.username or (_("The deadline") if pending.status == "expired" else _("The application"))


def _deciding(pending: PendingResponse, decisions: list[Decision]) -> list[Decision]:
    """An approval is that of everyone who gave one. Any other decision is its last person's."""
    return decisions if pending.outcome == "approve" else decisions[-1:]


def deciders(pending: PendingResponse, decisions: list[Decision]) -> str:
    return get_text_list([_who(pending, made) for made in _deciding(pending, decisions)], _("and"))


def readable(user: Any) -> QuerySet[PendingResponse]:
    """Those whose titles the user may read. A title can hold the question's values."""
    return access.responses(user) if access.may(user, "view_run") else access.own_responses(user)


def nameless(pending: PendingResponse) -> str:
    return _("Question %s") % words.short_id(str(pending.pk))


def current_assignees() -> QuerySet[Assignee]:
    return Assignee.objects.filter(current=True).select_related("user").order_by("pk")


def _current(pending: PendingResponse) -> list[Assignee]:
    return list(current_assignees().filter(pending=pending)[: _MOST_ASSIGNEES + 1])


def names(user: Any, assignees: list[Assignee], most: int = _MOST_ASSIGNEES) -> str:
    def name(one: Assignee) -> str:
        if one.user:
            return _("you") if one.user_id == user.pk else str(one.user.get_username())
        if one.guest:
            return _("the guest %s") % one.guest
        return _("the group “%s”") % one.group if one.group else _("anyone who may answer unassigned reviews")

    listed = ", ".join(map(name, assignees[:most]))
    return _("%s and others") % listed if len(assignees) > most else listed


def who_decides(user: Any, pending: PendingResponse, assignees: list[Assignee] | None = None) -> str:
    if pending.audience == "application":
        return _("Only the application answers this.")
    if pending.audience == "permission":
        return _("Open to everyone who may answer unassigned reviews.")
    sentence = {
        "escalated": _("Passed on to %s, because nobody decided in time."),
        "reassigned": _("Reassigned to %s."),
    }.get(pending._terms.handed, _("Assigned to %s."))
    if pending._terms.handed and datetime.fromisoformat(pending._terms.handed_at) < pending.created_at:
        sentence = _("Handed on earlier, and now put to %s.")  # asking again may have added people to make up numbers
    listed = names(user, _current(pending) if assignees is None else assignees)
    return sentence % listed if listed else _("Assigned to nobody.")


def _at_deadline(terms: Terms) -> str:
    if terms.escalations:
        groups = terms.escalations[0]["groups"]
        if groups and not terms.escalations[0]["users"] and not terms.escalations[0].get("guests"):
            return _("Then it is passed on to %s.") % ", ".join(_("the group “%s”") % name for name in groups)
        return _("Then it is passed on to someone else.")
    usual = {"approve": _("Then it is approved automatically."), "reject": _("Then it is rejected automatically.")}
    return usual.get(terms.on_deadline) or _("Then the decision is “%s”.") % button_text(terms, terms.on_deadline)


def closing(pending: PendingResponse, decisions: list[Decision]) -> str:
    """Who ended the question, how, and when."""
    if pending.closed_at is None:
        return ""
    facts = {"when": moment(pending.closed_at), "what": button_text(terms_of(pending), pending.outcome)}
    if pending.status == "expired":
        return _("Nobody decided in time. On %(when)s the decision became “%(what)s”.") % facts
    if pending.status == "answered":
        if not decisions:
            return _("Resumed on %(when)s.") % facts
        text = ngettext(
            "%(who)s chose “%(what)s” on %(when)s.",
            "%(who)s chose “%(what)s”, the last on %(when)s.",
            len(_deciding(pending, decisions)),
        )
        return text % {**facts, "who": deciders(pending, decisions)}
    sentence = {
        "changed": _("%(who)s changed the values on %(when)s, so it was asked again."),
        "edited": _("%(who)s edited the run on %(when)s, so this was withdrawn."),
        "cancelled": _("%(who)s stopped the run on %(when)s, so this was withdrawn."),
        "rejected": _("Another part of this work was rejected on %(when)s, so this was withdrawn."),
    }.get(pending.outcome, _("Withdrawn on %(when)s, because its workflow changed or failed."))
    return sentence % {**facts, "who": pending.closed_by or _("The application")}
