"""Forms for a run's values, and for an answer's comment."""

from collections.abc import Iterable, Mapping
from typing import Any

from django import forms
from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from agentflow.display import conversation
from agentflow.graph.codec import Codec, dumps
from agentflow.graph.secret import MASK
from agentflow.inbox import reading
from agentflow.inbox.fields import ABSENT, FileValueField, ValueField, plainly, tidy
from agentflow.models.base import load_rows

PREFIX = "value"
_LONGEST_EDITABLE = 200_000  # a browser sends every field back, and Django refuses a post of 2.5 MB


class StateForm(forms.Form):
    """A typed field for each of these keys. `left_out` names those that a page cannot edit."""

    def __init__(self, request: HttpRequest, codec: Codec, names: Iterable[str], values: Mapping[str, Any]) -> None:
        super().__init__(request.POST if request.method == "POST" else None, request.FILES or None, prefix=PREFIX)
        _keep_from_error_reports(request, codec)
        self.left_out = []
        for name in names:
            value = values.get(name)
            if name not in codec.stored or len(dumps(value)) > _LONGEST_EDITABLE or conversation.read(name, value):
                self.left_out.append(name)
            else:
                field = FileValueField if codec.stored[name].has_files else ValueField
                self.fields[name] = field(
                    request, codec.stored[name], ABSENT if value == MASK else values.get(name, ABSENT)
                )
                if value == MASK:
                    self.fields[name].help_text = _("Its value is secret. Leave this empty to keep it.")
        _keep_from_browsers(self, codec)

    def changes(self) -> dict[str, Any]:
        return {name: value for name, value in self.cleaned_data.items() if value is not ABSENT}


class GeneratedAnswer:
    """The changes that come with an answer, from fields made for the review's `edit` keys."""

    def __init__(self, request: HttpRequest, codec: Codec, names: list[str], values: Mapping[str, Any]) -> None:
        self._form = StateForm(request, codec, names, values)
        self.form: forms.BaseForm = self._form
        self.readable = [name for name, one in self.form.fields.items() if getattr(one, "is_readable", False)]
        self.blanks: dict[str, None] = {}
        """Leaving an optional question blank answers it."""
        for name, field in self.form.fields.items():
            if name in values:
                continue
            if isinstance(field, ValueField) and field.is_nullable:
                self.blanks[name] = None
            else:
                field.help_text = " ".join([gettext("Required to approve."), str(field.help_text)]).strip()

    def changes(self, *, approving: bool) -> dict[str, Any] | None:
        """None if a field is wrong."""
        if not self.form.is_valid():
            return None
        return (self.blanks if approving else {}) | self._form.changes()


class CustomAnswer:
    """The same, from a review's own `form`. `reviews.answer` runs that form, so it is given what was typed."""

    def __init__(self, request: HttpRequest, codec: Codec, form_class: Any, values: Mapping[str, Any]) -> None:
        _keep_from_error_reports(request, codec)
        data = None
        if request.method == "POST":
            data = request.POST.copy()
            for name in data:
                data.setlist(name, [text.replace("\r\n", "\n") for text in data.getlist(name)])
        self._values = values
        files = {"files": request.FILES} if request.FILES else {}
        initial = codec.typed(values, load_rows)
        self.form: forms.BaseForm = form_class(data=data, initial=initial, prefix=PREFIX, **files)
        for name, field in self.form.fields.items():
            reading.as_shown(field, initial.get(name))
            if self.form.add_prefix(name) in request.FILES:  # seen only if the form comes back
                field.help_text = _("Your browser has not kept the file that you chose. Choose it again.")
        _keep_from_browsers(self.form, codec)
        self.readable = [field.name for field in self.form.visible_fields() if isinstance(field.initial, str)]

    def changes(self, *, approving: bool) -> dict[str, Any] | None:
        changes = {}
        for field in self.form:
            if self._is_touched(field) or (approving and field.name not in self._values):
                if field.errors:
                    return None
                changes[field.name] = self._given(field)
        return changes

    def _given(self, field: forms.BoundField) -> Any:
        if isinstance(field.field.widget, forms.MultiWidget):
            return self.form.cleaned_data[field.name]
        is_read_here = "to_python" in vars(field.field)  # by `as_shown`: the verb's form would read it Django's way
        return field.field.to_python(field.data) if is_read_here else field.data

    def _is_touched(self, field: forms.BoundField) -> bool:
        if field.name not in self._values:
            return field.data not in (None, "", [], False)
        if isinstance(field.initial, str) and isinstance(field.data, str):
            untouched = {tidy(field.initial)}
            if isinstance(field.field.widget, forms.widgets.Input):  # a browser drops the line breaks from its value
                untouched.add(tidy(field.initial).replace("\n", ""))
            return tidy(field.data) not in untouched
        return field.name in self.form.changed_data


def _keep_from_error_reports(request: HttpRequest, codec: Codec) -> None:
    """Django's mail to ADMINS lists what was posted. This is what `sensitive_post_parameters()` sets."""
    if codec.secrets:
        vars(request)["sensitive_post_parameters"] = "__ALL__"


def _keep_from_browsers(form: forms.BaseForm, codec: Codec) -> None:
    """A browser offers what was typed to its next user, and may send it away to check the spelling."""
    for name in form.fields.keys() & codec.secrets:
        form.fields[name].widget.attrs |= {"autocomplete": "off", "spellcheck": "false"}


def report(form: forms.BaseForm, name: str, message: str) -> None:
    """Puts a verb's complaint beside its field, or above the form."""
    place = name if name in form.fields else "__all__"
    message = plainly(message, place)
    if message not in form.errors.get(place, ()):
        form.add_error(None if place == "__all__" else place, message)


class CommentForm(forms.Form):
    comment = forms.CharField(
        label=_("Comment"),
        help_text=_("Required if you reject."),
        required=False,
        max_length=10_000,
        widget=forms.Textarea({"rows": 3}),
    )

    def clean_comment(self) -> str:
        comment: str = self.cleaned_data["comment"]
        if self.data.get("decision") == "reject" and not comment:
            raise ValidationError(_("Say why you are rejecting this."))
        return comment
