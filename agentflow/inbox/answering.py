"""A review's form and its sending, for users and guests alike."""

from typing import Any
from uuid import UUID

from django.http import HttpRequest
from django.utils.translation import gettext as _

from agentflow import reviews
from agentflow.display.values import moment
from agentflow.errors import InvalidAnswer
from agentflow.graph.guest import Guest
from agentflow.graph.registry import find_plan
from agentflow.graph.secret import MASK
from agentflow.inbox import changes, question, undoing, unsent
from agentflow.inbox.fields import tidy
from agentflow.inbox.forms import CommentForm, CustomAnswer, GeneratedAnswer, report
from agentflow.inbox.uploader import Picked
from agentflow.models import PendingResponse, masking
from agentflow.models.decision import Decision


class AnswerForms:
    """The fields for the review's `edit` keys, if it has any, and the comment."""

    def __init__(self, request: HttpRequest, pending: PendingResponse) -> None:
        self._pending, self._editor, self._files = pending, _editor(request, pending), request.FILES
        self.decision = request.POST.get("decision", "")
        self.comment = CommentForm(request.POST if request.method == "POST" else None)
        self.readable = self._editor.readable if self._editor else []

    def send(self, by: Any) -> PendingResponse | None:
        """The row that holds the decision, or None with the reasons on the forms. Raises Conflict and NotAllowed."""
        editor, decision = self._editor, self.decision
        changed = editor.changes(approving=decision == "approve") if editor and decision != "reject" else {}
        if not self.comment.is_valid() or changed is None:
            return None
        try:
            text = self.comment.cleaned_data["comment"]
            return reviews.answer(self._pending, decision, by=by, changes=changed, comment=text)
        except InvalidAnswer as error:
            for name, reasons in error.fields.items():
                for reason in reasons:
                    report(editor.form if editor and name in editor.form.fields else self.comment, name, reason)
        return None

    def context(self, *, may_answer: bool) -> dict[str, Any]:
        terms = question.terms_of(self._pending)
        return {
            "may_answer": may_answer,
            "form": self._editor.form if self._editor and may_answer else None,
            "comment": self.comment,
            "typed": [] if may_answer else self.typed(),
            "buttons": [(name, question.button_text(terms, name)) for name in terms.labels],
        }

    def typed(self, *, is_blind: bool = False) -> list[tuple[Any, str]]:
        """What the person wrote, for a page that can no longer take it.

        For someone who may not see the values, leaving out the unchanged ones would confirm a guess.
        """
        found = []
        for field in (*(self._editor.form if self._editor else ()), *self.comment):
            text = field.data.text if isinstance(field.data, Picked) else field.data
            initial = "" if is_blind or field.initial is None else str(field.initial)
            if isinstance(text, str) and tidy(text) != tidy(initial):
                found.append((field.label, MASK if unsent.concealment(field) else text))
            found += [(field.label, str(upload.name)) for upload in self._files.getlist(field.html_name)]
        return found

    def is_touched(self) -> bool:
        return bool(self.typed()) or (self._editor is not None and self._editor.changes(approving=False) != {})


def _editor(request: HttpRequest, pending: PendingResponse) -> GeneratedAnswer | CustomAnswer | None:
    plan, terms = find_plan(pending.run.graph, pending.run.scope), pending._terms
    if plan is None or not terms.edit:
        return None
    values = masking.opened(pending._plain_values())  # only its reviewers get here
    if (asked := pending._as_coded()) and asked.form:
        custom = CustomAnswer(request, plan.codec, asked.form, values)
        for name, field in custom.form.fields.items():
            vars(field)["is_secret"] = name in plan.codec.secrets
        return custom
    return GeneratedAnswer(request, plan.codec, terms.edit, values)


def left_blank(request: HttpRequest, pending: PendingResponse) -> dict[str, None]:
    """The changes of an approval on the review's own page, with no field touched."""
    editor = _editor(request, pending)
    return editor.blanks if isinstance(editor, GeneratedAnswer) else {}


def undone_by_rejecting(questions: list[PendingResponse]) -> dict[UUID, list[undoing.Step]]:
    ending = [pending for pending in questions if _rejecting_ends_the_run(pending)]
    steps = undoing.steps_of_each(pending.root for pending in ending)
    return {pending.pk: steps[pending.root_id] if pending in ending else [] for pending in questions}


def _rejecting_ends_the_run(pending: PendingResponse) -> bool:
    terms, asked = pending._terms, pending._as_coded()
    return "reject" in terms.labels and "reject" not in {*terms.routes, *((asked and asked.routes) or ())}


def standing_answer(pending: PendingResponse, who: Any) -> Decision | None:
    """What this user or guest has decided here, unless someone's later act withdrew the question."""
    name = who.get_username()
    theirs = Decision.objects.filter(**{"is_guest": True, "username": name} if isinstance(who, Guest) else {"by": who})
    if pending.status != "withdrawn":
        return theirs.filter(pending=pending).first()
    if (pending.outcome, pending.closed_by) != ("changed", name):
        return None
    # An approval with changes may be kept on the question that it caused.
    later = theirs.filter(pending__run=pending.run_id, pending__key=pending.key, created_at__gte=pending.closed_at)
    return later.first()


def confirmation(pending: PendingResponse, made: Decision, *, is_another: bool) -> str:
    """It quotes only the guest's own answer, since their link shows nothing of the review once they have answered."""
    said = (changes.own_numbers(pending, made), _choice(pending, made, is_another=is_another))
    return ". ".join(filter(None, said))


def _choice(pending: PendingResponse, made: Decision, *, is_another: bool) -> str:
    if is_another:
        text = _("You chose “%(what)s” on %(when)s, and that answer stands. Sending another changed nothing.")
    else:
        text = _("You chose “%(what)s” on %(when)s. You can close this page.")
    what = question.button_text(question.terms_of(pending), made.decision)
    return text % {"what": what, "when": moment(made.created_at)}


def already_said(pending: PendingResponse, made: Decision) -> str:
    text = _choice(pending, made, is_another=True)
    headline = changes.headline(pending, pending._plain_values(), made._plain_changes())
    return text if headline == pending.title else f"{headline}. {text}"
