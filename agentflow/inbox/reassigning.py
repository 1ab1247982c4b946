"""The page on which an operator, or an assignee who may delegate, hands a question to others."""

import re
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

from agentflow import access
from agentflow.conf import setting
from agentflow.errors import Conflict, InvalidAnswer, InvalidState, NotAllowed
from agentflow.graph.guest import Guest
from agentflow.inbox import changes, frame, question, sites
from agentflow.inbox.fields import tidy

_MOST_SUGGESTIONS = 200
_ADDRESS = re.compile(r"[^<>@;\n]*<[^<>]*>|[^,;\n]+")  # a name may hold a comma: Doe, Jo <jo@example.com>


class ReassignForm(forms.Form):
    assignment = forms.CharField(required=False, widget=forms.HiddenInput)
    people = forms.CharField(
        label=_("People"),
        help_text=_("Usernames, separated by commas."),
        required=False,
        max_length=2000,
        widget=forms.TextInput({"list": "af-people", "autocomplete": "off"}),
    )
    guests = forms.CharField(
        label=_("Guests"),
        help_text=_("Email addresses of people with no account, separated by commas. Each is sent a link."),
        required=False,
        max_length=2000,
        widget=forms.TextInput({"inputmode": "email", "autocomplete": "off"}),
    )
    groups = forms.ModelMultipleChoiceField(
        Group.objects.order_by("name"), label=_("Groups"), required=False, widget=forms.CheckboxSelectMultiple
    )

    def __init__(self, *arguments: Any, may_invite: bool = True, may_browse: bool = True, **options: Any) -> None:
        """Without `may_browse` the form lists no names, since a delegate may be a customer."""
        super().__init__(*arguments, **options)
        self._may_browse = may_browse
        if not setting("BASE_URL"):
            self.fields["guests"].help_text = _(
                "Email addresses of people with no account, separated by commas. "
                "This site is not set up to mail them their links."
            )
        if not may_invite and not self.data.get("guests"):  # what was typed stays, and the verb refuses it
            del self.fields["guests"]
        if not may_browse:
            del self.fields["groups"]

    def suggestions(self) -> list[str]:
        if not self._may_browse:
            return []
        users: Any = get_user_model()._default_manager
        stored = {field.name for field in users.model._meta.fields}
        staff = users.filter(**dict.fromkeys({"is_active", "is_staff"} & stored, True))
        return [user.get_username() for user in staff.order_by(users.model.USERNAME_FIELD)[:_MOST_SUGGESTIONS]]

    def clean_people(self) -> list[Any]:
        names = {tidy(name) for name in self.cleaned_data["people"].split(",")} - {""}
        found = access.active_users(names)
        if unknown := names - found.keys():
            raise ValidationError(_("No active user is named %s.") % ", ".join(sorted(unknown)))
        return list(found.values())

    def clean_guests(self) -> list[Guest]:
        guests, wrong = [], []
        for address in filter(None, map(tidy, _ADDRESS.findall(self.cleaned_data["guests"]))):
            try:
                guests.append(Guest(address))
            except InvalidState as error:
                wrong.append(str(error))
        if wrong:
            raise ValidationError(wrong)
        return guests

    def clean(self) -> None:
        if not self.errors and not self.chosen():
            has_groups = "groups" in self.fields
            raise ValidationError(_("Choose at least one person or group.") if has_groups else _("Name someone."))

    def chosen(self) -> list[Any]:
        return [one for name in ("people", "guests", "groups") for one in self.cleaned_data.get(name, ())]


@frame.for_users
@require_http_methods(["GET", "HEAD", "POST"])
def reassign(request: HttpRequest, pk: UUID) -> HttpResponse:
    user, is_operator = request.user, access.may(request.user, "change_pendingresponse")
    pending = get_object_or_404(access.reassignable(user), pk=pk)
    readable = question.readable(user)
    may_read = readable.filter(pk=pk).exists()
    name = changes.headlines([pending], readable)[pk] if may_read else question.nameless(pending)
    if not is_operator and not pending.delegate:
        raise PermissionDenied
    form = ReassignForm(
        request.POST if request.method == "POST" else None,
        initial={"assignment": pending.assignment},
        may_invite=access.may_name_guests(pending),
        may_browse=is_operator or getattr(user, "is_staff", False),
    )
    if form.is_valid():
        try:
            handed = access.reassign(user, pending, form.chosen(), assignment=form.cleaned_data["assignment"] or None)
        except InvalidAnswer as error:
            form.add_error(None, ValidationError([reason for reasons in error.fields.values() for reason in reasons]))
        except (Conflict, NotAllowed) as error:
            pending.refresh_from_db()
            if pending.status == "open":  # or else the page says who closed it
                form.add_error(None, str(error))
            form.data = request.POST.copy()
            form.data["assignment"] = pending.assignment  # now that they have been told, sending it again is meant
        else:
            people = question.names(user, list(question.current_assignees().filter(pending=handed)))
            done = _("Reassigned to %(people)s: %(title)s") % {"people": people, "title": name}
            messages.success(request, done, fail_silently=True)
            if shortage := question.shortage(handed):
                messages.warning(request, shortage, fail_silently=True)
            return redirect("agentflow:inbox")
    may_reassign = access.may_reassign(user, pending)
    context = {
        "title": _("Reassign") if is_operator else _("Delegate"),
        "name": name,
        "form": form,
        "why": question.who_decides(user, pending),
        "read_url": sites.admin_link(request, sites.site_for(request), pending),
        "closing": question.closing(pending, list(pending.decisions.all())) if may_read else "",
        "holder": pending.claimed_by,
        "may_reassign": may_reassign,
    }
    return frame.render(request, "agentflow/reassign.html", context, 409 if form.is_bound and not may_reassign else 200)
