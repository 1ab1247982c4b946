"""Whether a question has fewer people than it needs. The engine, the mail and the pages all ask here."""

from itertools import islice
from typing import Any, Literal
from uuid import UUID

from django.utils.translation import gettext as _

from agentflow.graph.review import Review
from agentflow.models import audience, links
from agentflow.models.family import Family
from agentflow.models.pending import PendingResponse
from agentflow.models.run import Run

Shortage = Literal["", "nobody", "too_few", "no_link"]
_RECOUNTED, _MOST_COUNTED = 25, 10


def of(pending: PendingResponse) -> Shortage:
    """Empty if enough people can answer, as for any question that is closed."""
    if pending.status != "open":
        return ""
    quorum = pending._terms.quorum
    return _among(pending, quorum - pending.decisions.count() if quorum > 1 else 1, afresh=False)


def if_asked_again(pending: PendingResponse, root: UUID) -> Shortage:
    """Were it put to the same people in that top-level run, whose editors may be others, with no approval yet."""
    again = PendingResponse.objects.defer("shown").get(pk=pending.pk)
    again.root_id = root
    return _among(again, pending._terms.quorum, afresh=True)


def after_editing(run: Run, family: Family) -> tuple[list[str], list[str]]:
    """The paths of the reviews, open or ahead, that bar whoever has edited or forked it, and of those left short.

    An editor is barred in the whole tree. A step's own `ctx.ask` is known only once some run has been asked it.
    """
    ahead = family.ahead(run.root_id)
    strict = PendingResponse.objects.filter(root__in=family.roots, allow_starter=False, path__in=ahead)
    strict = strict.exclude(audience="application").defer("shown", "description").order_by("-pk")
    coded = {path: node.review for path, node in ahead.items() if isinstance(node.review, Review)}
    barred = {path for path, review in coded.items() if not review.allow_starter and review.assign is not False}
    barred |= set(strict.order_by().values_list("path", flat=True).distinct())
    short = {
        one.path for one in strict.filter(root=run.root_id, status="open", was_short=True)[:_MOST_COUNTED] if of(one)
    }
    for path in sorted(barred - short)[:_MOST_COUNTED]:
        last = strict.filter(path=path).first()
        if last and if_asked_again(last, run.root_id) in ("nobody", "too_few"):
            short.add(path)
    return sorted(barred), sorted(short)


def _among(pending: PendingResponse, needed: int, *, afresh: bool) -> Shortage:
    if pending.audience == "application" or (pending.audience == "permission" and not audience.permission_holders()):
        return ""
    users, guests = audience.headcount(pending, needed, afresh=afresh)
    if users + guests < needed:
        return "too_few" if users or guests else "nobody"
    return "no_link" if guests and not links.site() else ""


def in_words(shortage: Shortage) -> str:
    return {
        "": "",
        "nobody": _(
            "Nobody can answer this. Its group is missing or empty, or its people are inactive, cannot see the run, "
            "have already approved, or may not because they started or edited the run. Reassign it, or add someone "
            "to its group."
        ),
        "too_few": _("This needs more approvals than its people can give. Hand it to more people."),
        "no_link": _("This needs a guest's answer, and this site is not set up to mail guests their links."),
    }[shortage]


def still_short(viewer: Any, but: list[UUID], limit: int, **only: Any) -> list[tuple[UUID, str]]:
    """The ids and titles of questions in the viewer's scope that the engine found short, and that still are.

    Each is counted again, since people may have joined, so only the newest are looked at.
    """
    marked = PendingResponse.objects.filter(audience.in_scope(viewer, "root"), was_short=True, status="open", **only)
    newest = marked.exclude(pk__in=but).defer("shown", "description").order_by("-id")[:_RECOUNTED]
    return [(one.pk, one.title) for one in islice(filter(of, newest), limit)]
