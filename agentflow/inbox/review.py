"""The pages on which a question is answered, or handed on."""

from contextlib import suppress
from datetime import datetime
from typing import Any
from uuid import UUID

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.translation import gettext as _
from django.views.decorators.http import require_http_methods

from agentflow import access, reviews
from agentflow.display.values import moment
from agentflow.errors import Conflict, InvalidAnswer, NotAllowed, _Misfit
from agentflow.graph.registry import find_plan
from agentflow.graph.review import Review
from agentflow.inbox import frame, listing, question, undoing
from agentflow.inbox.fields import tidy
from agentflow.inbox.forms import CommentForm, CustomAnswer, GeneratedAnswer, report
from agentflow.models import PendingResponse, Run, audience
from agentflow.models.run import UNDO

Editor = GeneratedAnswer | CustomAnswer


@frame.for_users
@require_http_methods(["GET", "HEAD", "POST"])
def review(request: HttpRequest, pk: UUID) -> HttpResponse:
    visible = access.own_responses(request.user)
    pending = get_object_or_404(visible.select_related("run", "root"), pk=pk)
    editor, is_post = _editor(request, pending), request.method == "POST"
    comment = CommentForm(request.POST if is_post else None)
    if is_post:
        if recorded := _answer(request, pending, editor, comment):
            return _onwards(request, recorded, pending.root)
        pending = visible.select_related("run", "root").get(pk=pk)
    may_answer = access.waiting(request.user).filter(pk=pk).exists()
    form = editor.form if editor and may_answer else None
    following = listing.next_after(request, pending)
    context = question.describe(request, pending, visible, editor.readable if editor and form else []) | {
        "may_answer": may_answer,
        "hindrance": "" if may_answer else _hindrance(request.user, pending),
        "form": form,
        "comment": comment,
        "is_refused": is_post,
        "typed": _typed(editor, comment) if is_post and not may_answer else [],
        "buttons": [(name, question.button_text(pending._terms, name)) for name in pending._terms.labels],
        "undoes": undoing.steps(pending.root) if may_answer and _rejecting_ends_the_run(pending) else [],
        "reject_text": question.button_text(pending._terms, "reject"),
        "next_url": reverse("agentflow:review", args=[following]) + listing.query(request) if following else "",
        "query": listing.query(request),
    }
    return frame.render(request, "agentflow/review.html", context, 409 if is_post and not may_answer else 200)


def _editor(request: HttpRequest, pending: PendingResponse) -> Editor | None:
    plan, terms = find_plan(pending.run.graph, pending.run.scope), pending._terms
    if plan is None or not terms.edit:
        return None
    if (asked := _as_coded(pending)) and asked.form:
        return CustomAnswer(request, plan.codec, asked.form, pending._plain_values())
    return GeneratedAnswer(request, plan.codec, terms.edit, pending._plain_values())


def _as_coded(pending: PendingResponse) -> Review | None:
    """The review as today's code has it, if it is a node or a gate."""
    if pending._terms.role in ("node", "gate") and (plan := find_plan(pending.run.graph, pending.run.scope)):
        with suppress(_Misfit):
            asked: Review | None = plan.node(pending.path.rpartition("/")[2]).review
            return asked
    return None


def _rejecting_ends_the_run(pending: PendingResponse) -> bool:
    terms, asked = pending._terms, _as_coded(pending)
    return "reject" in terms.labels and "reject" not in {*terms.routes, *((asked and asked.routes) or ())}


def _answer(
    request: HttpRequest, pending: PendingResponse, editor: Editor | None, comment: CommentForm
) -> PendingResponse | None:
    """The row that holds the decision, or None with the reasons on the forms."""
    decision = request.POST.get("decision", "")
    changes = editor.changes(approving=decision == "approve") if editor and decision != "reject" else {}
    if not comment.is_valid() or changes is None:
        return None
    try:
        text = comment.cleaned_data["comment"]
        return reviews.answer(pending, decision, by=request.user, changes=changes, comment=text)
    except InvalidAnswer as error:
        for name, reasons in error.fields.items():
            for reason in reasons:
                report(editor.form if editor and name in editor.form.fields else comment, name, reason)
    except (Conflict, NotAllowed) as error:
        comment.add_error(None, str(error))
    return None


def _onwards(request: HttpRequest, recorded: PendingResponse, root: Run) -> HttpResponse:
    if recorded.status == "open":
        text = _("Your approval is recorded. This still needs another person: %(title)s")
    elif root._options.undoable and Run.objects.filter(pk=root.pk, phase=UNDO).exists():
        text = _("%(outcome)s, and its earlier steps are being undone: %(title)s")
    else:
        text = _("%(outcome)s: %(title)s")
    facts = {"title": recorded.title, "outcome": question.outcome(recorded)["text"]}
    messages.success(request, text % facts, fail_silently=True)
    following = listing.next_after(request, recorded)
    url = reverse("agentflow:review", args=[following]) if following else reverse("agentflow:inbox")
    return redirect(url + listing.query(request))


def _hindrance(user: Any, pending: PendingResponse) -> str:
    if pending.status != "open":
        return ""
    if pending.decisions.filter(by=user.pk).exists():
        return _("You have approved this. It still needs another person.")
    if pending.is_blocked:
        return _("This cannot be answered until a problem with its workflow is fixed. Nothing has been lost.")
    if not PendingResponse.objects.filter(audience.not_barred(user), pk=pending.pk).exists():
        return _("You have edited this run, so someone else must decide.")
    terms = pending._terms
    if not terms.handed:
        return _("This is no longer put to you.")
    facts = {"who": terms.handed_by or _("the application"), "when": moment(datetime.fromisoformat(terms.handed_at))}
    if terms.handed == "escalated":
        return _("Nobody decided in time, so on %(when)s this was passed on to someone else.") % facts
    return _("On %(when)s, %(who)s handed this to someone else.") % facts


def _typed(editor: Editor | None, comment: CommentForm) -> list[tuple[Any, str]]:
    """What the user wrote on a page that had gone stale."""
    fields = [*(editor.form if editor else ()), *comment]
    return [
        (field.label, field.data)
        for field in fields
        if isinstance(field.data, str) and tidy(field.data) != tidy("" if field.initial is None else str(field.initial))
    ]
