"""What the admin's pages share."""

import re
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar

from django.core.exceptions import ObjectDoesNotExist, PermissionDenied, ValidationError
from django.db.models import Model, QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import reverse

from agentflow import access
from agentflow.display import words
from agentflow.models import Run

View = Callable[..., HttpResponse]
M = TypeVar("M", bound=Model)
ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def needs(*codenames: str) -> Callable[[View], View]:
    def decorate(view: View) -> View:
        @wraps(view)
        def checked(request: HttpRequest, *arguments: Any, **named: Any) -> HttpResponse:
            if not all(access.may(request.user, codename) for codename in codenames):
                raise PermissionDenied
            return view(request, *arguments, **named)

        return checked

    return decorate


def find(rows: QuerySet[M], pk: Any) -> M:
    try:
        return rows.get(pk=pk)
    except (ObjectDoesNotExist, ValidationError, ValueError):
        raise Http404 from None


def url(request: HttpRequest, name: str, *arguments: Any) -> str:
    """One of our pages on the site that is being served."""
    site = request.resolver_match.namespace if request.resolver_match else None
    return reverse(f"admin:agentflow_{name}", args=arguments, current_app=site)


def thread_name(run: Run) -> str:
    """A thread that was given no key is named after its first run's id."""
    return words.short_id(run.thread) if ID.fullmatch(run.thread) else run.thread


def listed_name(run: Run) -> str:
    """As the list of runs has it."""
    name = " · ".join(filter(None, (run.about, thread_name(run))))
    return name if run.fork_label == "a" else f"{name} ({run.fork_label})"


def name_of(run: Run) -> str:
    return f"{words.label(run.graph)} · {run.about or thread_name(run)}"
