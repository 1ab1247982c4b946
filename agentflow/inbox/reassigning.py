"""The page on which a question is handed to others."""

from typing import Any
from uuid import UUID

from django import forms
from django.contrib import messages
from django.contrib.auth import get_user_model
from django.contrib.auth.models import Group
from django.core.exceptions import PermissionDenied, ValidationError
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.utils.translation import gettext_lazy as _
from django.views.decorators.http import require_http_methods

from agentflow import access, reviews
from agentflow.display import words
from agentflow.errors import Conflict, InvalidAnswer
from agentflow.inbox import frame, question

_MOST_SUGGESTIONS = 200


class ReassignForm(forms.Form):
    people = forms.CharField(
        label=_("People"),
        help_text=_("Usernames, separated by commas."),
        required=False,
        max_length=2000,
        widget=forms.TextInput({"list": "af-people", "autocomplete": "off"}),
    )
    groups = forms.ModelMultipleChoiceField(
        Group.objects.order_by("name"), label=_("Groups"), required=False, widget=forms.CheckboxSelectMultiple
    )

    def suggestions(self) -> list[str]:
        users: Any = get_user_model()._default_manager
        stored = {field.name for field in users.model._meta.fields}
        staff = users.filter(**dict.fromkeys({"is_active", "is_staff"} & stored, True))
        return [user.get_username() for user in staff.order_by(users.model.USERNAME_FIELD)[:_MOST_SUGGESTIONS]]

    def clean_people(self) -> list[Any]:
        names = {name.strip() for name in self.cleaned_data["people"].split(",")} - {""}
        found = access.active_users(names)
        if unknown := names - found.keys():
            raise ValidationError(_("No active user is named %s.") % ", ".join(sorted(unknown)))
        return list(found.values())

    def clean(self) -> None:
        if not self.errors and not self.chosen():
            raise ValidationError(_("Choose at least one person or group."))

    def chosen(self) -> list[Any]:
        return [*self.cleaned_data["people"], *self.cleaned_data["groups"]]


@frame.for_users
@require_http_methods(["GET", "HEAD", "POST"])
def reassign(request: HttpRequest, pk: UUID) -> HttpResponse:
    if not access.may(request.user, "change_pendingresponse"):
        raise PermissionDenied
    pending = get_object_or_404(access.responses(request.user).exclude(kind="interrupt"), pk=pk)
    # A title can hold the question's values.
    may_read = access.may(request.user, "view_run") or access.own_responses(request.user).filter(pk=pk).exists()
    name = pending.title if may_read else _("Question %s") % words.short_id(str(pk))
    form = ReassignForm(request.POST if request.method == "POST" else None)
    if form.is_valid():
        try:
            handed = reviews.reassign(pending, form.chosen(), by=request.user)
        except (Conflict, InvalidAnswer) as error:
            form.add_error(None, str(error))
        else:
            messages.success(request, _("Reassigned: %s") % name, fail_silently=True)
            if shortage := question.shortage(handed):
                messages.warning(request, shortage, fail_silently=True)
            return redirect("agentflow:inbox")
    return frame.render(request, "agentflow/reassign.html", {"title": _("Reassign"), "name": name, "form": form})
