"""The inbox's two lists."""

from collections import Counter
from typing import Any
from urllib.parse import urlencode

from django.core.paginator import Paginator
from django.db.models import Count, F, Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.translation import gettext as _
from django.views.decorators.http import require_safe

from agentflow import access
from agentflow.display import words
from agentflow.inbox import question, sites
from agentflow.models import PendingResponse
from agentflow.models.decision import Decision

PAGE_SIZE = 25
Responses = QuerySet[PendingResponse]


def waiting(user: Any) -> Responses:
    """The most urgent first."""
    return access.waiting(user).order_by(F("due_at").asc(nulls_last=True), "id")


def _decided(user: Any) -> Responses:
    return access.decided(user).order_by(F("closed_at").desc(nulls_first=True), "-id")


def filters(request: HttpRequest) -> dict[str, str]:
    """The search and the workflow, which follow the user from review to review."""
    given = {name: request.GET.get(name, "").replace("\x00", "").strip()[:200] for name in ("q", "workflow")}
    return {name: text for name, text in given.items() if text}


def query(request: HttpRequest) -> str:
    return f"?{urlencode(chosen)}" if (chosen := filters(request)) else ""


def _matching(chosen: dict[str, str]) -> Q:
    wanted = Q(graph=chosen["workflow"]) if "workflow" in chosen else Q()
    for word in chosen.get("q", "").split()[:10]:
        wanted &= Q(title__icontains=word) | Q(description__icontains=word)
    return wanted


def next_after(request: HttpRequest, pending: PendingResponse) -> Any:
    """The id of the question that follows this one in the user's list, going round at its end."""
    others = (
        waiting(request.user).filter(_matching(filters(request))).exclude(pk=pending.pk).values_list("pk", flat=True)
    )
    if pending.due_at:
        later = Q(due_at=None) | Q(due_at__gt=pending.due_at) | Q(due_at=pending.due_at, pk__gt=pending.pk)
    else:
        later = Q(due_at=None, pk__gt=pending.pk)
    return others.filter(later).first() or others.first()


@sites.for_staff
@require_safe
def inbox(request: HttpRequest) -> HttpResponse:
    tab = "decided" if request.GET.get("tab") == "decided" else "waiting"
    lists, chosen = {"waiting": waiting(request.user), "decided": _decided(request.user)}, filters(request)
    # Each pass over a long list is slow, so one gives the tab's count, its workflows and the number that match.
    grouped = lists[tab].order_by().values_list("graph")
    tallies = list(grouped.annotate(Count("pk"), matches=Count("pk", filter=_matching(chosen) or None)))
    total = sum(count for _graph, count, _matches in tallies)
    counts = {name: total if name == tab else found.count() for name, found in lists.items()}
    paginator = Paginator(lists[tab].filter(_matching(chosen)).values_list("pk", flat=True), PAGE_SIZE)
    vars(paginator)["count"] = sum(matches for _graph, _count, matches in tallies)
    page = paginator.get_page(request.GET.get("page"))
    rows = PendingResponse.objects.annotate(fork_label=F("run__fork_label")).defer("shown").in_bulk(list(page))
    made = Decision.objects.filter(pending__in=list(rows)).values_list("pending", "username")
    approvals, last, now = Counter(pk for pk, _name in made), dict(made), timezone.now()
    items = [
        {
            "pending": pending,
            "workflow": words.label(pending.graph),
            "is_new": (now - pending.created_at).total_seconds() < 60,
            "approvals": approvals[pending.pk],
            "quorum": pending._terms.quorum,
            "outcome": question.outcome(pending),
            "decider": last.get(pending.pk, ""),
            "is_due_now": pending.due_at is not None and abs((pending.due_at - now).total_seconds()) < 61,
            "is_overdue": pending.due_at is not None and pending.due_at < now,
        }
        for pending in (rows[pk] for pk in page if pk in rows)
    ]
    workflows = sorted({*(graph for graph, _count, _matches in tallies), *filter(None, [chosen.get("workflow")])})
    context = {
        "title": _("Inbox"),
        "tab": tab,
        "counts": counts,
        "items": items,
        "page": page,
        "chosen": chosen,
        "query": query(request),
        "workflows": [(name, words.label(name)) for name in workflows],
    }
    return sites.render(request, "agentflow/inbox.html", context)
