"""The inbox's lists."""

import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlencode
from uuid import UUID

from django.contrib.auth import get_user_model
from django.core.exceptions import PermissionDenied
from django.core.paginator import Paginator
from django.db.models import F, OuterRef, Q, QuerySet, Window
from django.db.models.functions import Coalesce, RowNumber
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils import timezone
from django.utils.translation import gettext as _
from django.views.decorators.http import require_safe

from agentflow import access
from agentflow.display import words
from agentflow.graph.registry import GRAPHS
from agentflow.graph.terms import Terms
from agentflow.inbox import changes, frame, question, searching, workers
from agentflow.models import PendingResponse, audience
from agentflow.models.assignee import Assignee
from agentflow.models.decision import Decision
from agentflow.models.planner import along_indexes, looked_up

PAGE_SIZE = 25
_MOST_COUNTED, _MOST_NAMED = 100, 3
_URGENT_FIRST = (F("due_at").asc(nulls_last=True), "id")
Responses = QuerySet[PendingResponse]


def waiting(user: Any) -> Responses:
    return access.waiting(user).order_by(*_URGENT_FIRST)


def _all_open(user: Any) -> Responses:
    return access.open_responses(user).exclude(audience="application").order_by(*_URGENT_FIRST)


def filters(request: HttpRequest) -> dict[str, str]:
    """The search and the workflow, which follow the user from review to review."""
    given = {name: request.GET.get(name, "").replace("\x00", "").strip()[:200] for name in ("q", "workflow")}
    return {name: text for name, text in given.items() if text}


def query(request: HttpRequest) -> str:
    return f"?{urlencode(chosen)}" if (chosen := filters(request)) else ""


def _matching(chosen: dict[str, str], tab: str = "waiting") -> Q:
    """Finds what the tab's rows show."""

    def also(word: str) -> Q:
        found = Q(graph__icontains=word)
        if tab == "decided":
            return found | _in_decision(word)
        return found | _in_assignees(word) if tab == "open" else found

    wanted = searching.matching(chosen.get("q", ""), "title", "description", also=also)
    return wanted & Q(graph=chosen["workflow"]) if "workflow" in chosen else wanted


def _in_decision(word: str) -> Q:
    said = searching.matching(word, "username", "comment") | searching.changed_to(word)
    verdicts = [
        name for name in ("approve", "reject") if word.lower() in question.verdict(Terms(), name)["text"].lower()
    ]
    return looked_up(Decision.objects.filter(said, pending=OuterRef("pk")).order_by()) | Q(outcome__in=verdicts)


def _in_assignees(word: str) -> Q:
    username = get_user_model().USERNAME_FIELD
    named = Q((f"user__{username}__icontains", word)) | Q(group__icontains=word) | Q(guest__icontains=word)
    assignees = Assignee.objects.filter(named, pending=OuterRef("pk"), current=True)
    return looked_up(assignees) | Q((f"claimant__{username}__icontains", word), claim_ends__gt=time.time())


def next_after(request: HttpRequest, pending: PendingResponse) -> Any:
    """The id of the question that follows this one in the user's list, going round at its end."""
    others = (
        waiting(request.user).filter(_matching(filters(request))).exclude(pk=pending.pk).values_list("pk", flat=True)
    )
    if pending.due_at:
        later = Q(due_at=None) | Q(due_at__gt=pending.due_at) | Q(due_at=pending.due_at, pk__gt=pending.pk)
    else:
        later = Q(due_at=None, pk__gt=pending.pk)
    with along_indexes():
        return others.filter(later).first() or others.first()


def _numbered_page(request: HttpRequest, rows: Responses, wanted: Q, total: int) -> tuple[list[UUID], Any]:
    """The ids on the page, and the page."""
    ids = rows.filter(wanted).values_list("pk", flat=True)
    paginator = Paginator(ids, PAGE_SIZE)
    if not wanted:
        vars(paginator)["count"] = total  # saves a pass over the list
    page = paginator.get_page(request.GET.get("page"))
    return list(page), page


@dataclass(frozen=True)
class _MarkedPage:
    """Reads in a template as Django's `Page` does, with marks for its neighbours' numbers, and no number itself."""

    previous_page_number: str
    next_page_number: str

    def has_previous(self) -> bool:
        return bool(self.previous_page_number)

    def has_next(self) -> bool:
        return bool(self.next_page_number)

    def has_other_pages(self) -> bool:
        return self.has_previous() or self.has_next()


def _decided_page(request: HttpRequest, wanted: Q) -> tuple[list[UUID], _MarkedPage]:
    """Pages start from a neighbour's id, since a page number would cost all the rows before it."""
    way, _dot, neighbour = request.GET.get("page", "").partition(".")
    user, mark, back = request.user, None, way == "before"
    with suppress(ValueError):
        mark = access.own_responses(user).filter(pk=UUID(neighbour)).first()
    found, few = access.decided(user), access.few_responses(user)
    ids = _decided_beyond(found, wanted, few, mark, back=back) if mark else []
    if not ids or (back and len(ids) <= PAGE_SIZE):  # a stale link, or the top of the list
        mark, back = None, False
        ids = _decided_beyond(found, wanted, few, None, back=False)
    has_next = back or len(ids) > PAGE_SIZE
    ids = ids[:PAGE_SIZE][:: -1 if back else 1]
    return ids, _MarkedPage(f"before.{ids[0]}" if mark else "", f"after.{ids[-1]}" if has_next else "")


def _decided_beyond(
    found: Responses, wanted: Q, few: set[UUID] | None, mark: PendingResponse | None, *, back: bool
) -> list[UUID]:
    """A page and one more, going away from the mark. Open questions come first, then the last to be closed."""
    beyond = "gt" if back else "lt"
    still_open, closed = Q(closed_at=None), Q(closed_at__isnull=False)
    if mark is None:
        parts = [still_open, closed]
    elif mark.closed_at is None:
        parts = [still_open & Q((f"pk__{beyond}", mark.pk)), *([] if back else [closed])]
    else:
        past = Q((f"closed_at__{beyond}", mark.closed_at)) | Q((f"pk__{beyond}", mark.pk))
        parts = [Q((f"closed_at__{beyond}e", mark.closed_at)) & past, *([still_open] if back else [])]
    ids: list[UUID] = []
    for part in parts:
        rows = found.filter(part, wanted)
        if few is None:
            rows = rows.order_by("closed_at", "id")
        else:  # the subquery and the function keep the database off the indexes of times, which hold everyone's
            rows = PendingResponse.objects.filter(looked_up(rows.filter(pk=OuterRef("pk"))), pk__in=few)
            rows = rows.order_by(Coalesce("closed_at", None), "id")
        ids += (rows if back else rows.reverse()).values_list("pk", flat=True)[: PAGE_SIZE + 1 - len(ids)]
    return ids


def _count_decided(user: Any) -> tuple[int, bool]:
    """How many, and whether counting stopped there."""
    is_decided = looked_up(access.decided(user).filter(pk=OuterRef("pending")))
    found: set[UUID] = set()
    for rows in audience.mentions(user):
        ids = rows.filter(is_decided).values_list("pending", flat=True)[: _MOST_COUNTED + 1]
        found.update(ids)
        if len(ids) > _MOST_COUNTED:
            return min(len(found), _MOST_COUNTED), True
    return len(found), False


def _items(request: HttpRequest, tab: str, page: list[UUID]) -> list[dict[str, Any]]:
    user, now = request.user, timezone.now()
    rows = PendingResponse.objects.annotate(fork_label=F("run__fork_label")).defer("shown")
    found = rows.select_related("claimant", "run", "root").in_bulk(page)
    decisions = Decision.objects.filter(pending__in=page).order_by("pending_id", "id")
    made: dict[UUID, list[Decision]] = defaultdict(list)
    for decision in decisions.defer("changed"):
        made[decision.pending_id].append(decision)
    own = set(access.own_responses(user).filter(pk__in=page).values_list("pk", flat=True) if tab == "open" else page)
    named: dict[UUID, list[Assignee]] = defaultdict(list)
    if tab == "open":
        place = Window(RowNumber(), partition_by="pending", order_by="pk")
        first_few = question.current_assignees().annotate(place=place)
        for one in first_few.filter(pending__in=page, place__lte=_MOST_NAMED + 1):
            named[one.pending_id].append(one)
    titles = changes.headlines([found[pk] for pk in own & found.keys()], access.own_responses(user))
    for pk in found.keys() - own:
        if not access.may(user, "view_run"):
            found[pk].title = question.nameless(found[pk])  # on the row, which a host's own template may print
    return [
        {
            "pending": pending,
            "title": titles.get(pending.pk, pending.title) or words.label(pending.graph),
            "url": reverse("agentflow:review" if pending.pk in own else "agentflow:reassign", args=[pending.pk])
            + query(request),
            "workflow": words.label(pending.graph),
            "assignees": question.names(user, named[pending.pk], _MOST_NAMED),
            "is_new": (now - pending.created_at).total_seconds() < 60,
            "approvals": len(made[pending.pk]),
            "quorum": pending._terms.quorum,
            "outcome": question.outcome(pending),
            "decider": question.deciders(pending, [one for one in made[pending.pk] if one.username]),
            "comment": made[pending.pk][-1].comment if made[pending.pk] and tab == "decided" else "",
            "sequel": question.sequel(pending),
            "is_due_now": pending.due_at is not None and abs(pending.due_at.timestamp() - now.timestamp()) < 61,
            "is_overdue": pending.due_at is not None and pending.due_at.timestamp() < now.timestamp(),
        }
        for pending in (found[pk] for pk in page if pk in found)
    ]


@frame.for_users
@require_safe
def inbox(request: HttpRequest) -> HttpResponse:
    user, chosen = request.user, filters(request)
    is_operator = access.may(user, "change_pendingresponse")
    tab = request.GET.get("tab", "")
    if tab == "open" and not is_operator:
        raise PermissionDenied
    tab = tab if tab in ("decided", "open") else "waiting"
    with along_indexes():
        tallies = Counter(waiting(user).values_list("graph", flat=True))
        decided, is_capped = _count_decided(user)
        counts: dict[str, Any] = {"waiting": tallies.total(), "decided": decided, "is_capped": is_capped}
        counts["open"] = _all_open(user).count() if is_operator else None
        if tab == "decided":
            ids, page = _decided_page(request, _matching(chosen, tab))
        elif tab == "open":
            # A search of titles that are hidden would reveal them.
            is_blind = "q" in chosen and not access.may(user, "view_run")
            rows = _all_open(user) & access.own_responses(user) if is_blind else _all_open(user)
            ids, page = _numbered_page(request, rows, _matching(chosen, tab), counts["open"])
        else:
            ids, page = _numbered_page(request, waiting(user), _matching(chosen), counts["waiting"])
        items = _items(request, tab, ids)
    # Finding every workflow that the other lists hold would take another pass over them.
    offered = tallies if tab == "waiting" else [*GRAPHS, *(item["pending"].graph for item in items)]
    workflows = sorted({*offered, *filter(None, [chosen.get("workflow")])})
    bulk = [item["pending"].pk for item in items if tab == "waiting" and item["pending"].bulk]
    context = {
        "title": _("Inbox"),
        "tab": tab,
        **workers.warning(),
        "counts": counts,
        "items": items,
        "page": page,
        "chosen": chosen,
        "query": query(request),
        "workflows": [(name, words.label(name)) for name in workflows],
        "bulk_count": len(bulk),
        "all_together": len(bulk) > 1 and f"{reverse('agentflow:together')}?{urlencode({'id': bulk, **chosen}, True)}",
    }
    return frame.render(request, "agentflow/inbox.html", context)
