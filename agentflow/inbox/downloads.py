"""Serves a `File` to someone who may see the value that holds it. Every door's download ends here."""

from collections.abc import AsyncIterator, Callable
from typing import Any
from uuid import UUID

from asgiref.sync import sync_to_async
from django.http import FileResponse, Http404, HttpRequest
from django.shortcuts import get_object_or_404
from django.utils.cache import add_never_cache_headers
from django.views.decorators.http import require_safe

from agentflow import access
from agentflow.graph.file import ANY_TYPE, ID, File, path_of, storage
from agentflow.graph.registry import find_plan
from agentflow.inbox import frame, sites
from agentflow.inbox.showing import public
from agentflow.models import PendingResponse, Run
from agentflow.models.audience import in_scope
from agentflow.models.file_hold import FileHold


class Attachment(FileResponse):
    block_size = 256 * 1024

    async def __aiter__(self) -> AsyncIterator[bytes]:
        """Under ASGI, Django's own would read the whole file into a list."""
        parts = iter(self)
        read = sync_to_async(lambda: next(parts, None), thread_sensitive=False)
        while (part := await read()) is not None:
            yield part


@frame.for_users
@require_safe
def review_file(request: HttpRequest, pk: UUID, id: str) -> Any:
    return of_question(get_object_or_404(access.own_responses(request.user).select_related("run"), pk=pk), id)


def of_question(pending: PendingResponse, id: str) -> FileResponse:
    """The caller has checked that this person may see the question."""
    if (file := _shown_in(pending).get(id)) is None:
        raise Http404
    return _attachment(id, file.name)


def links(request: HttpRequest, pending: PendingResponse) -> Callable[[File], str]:
    """The addresses of a question's files. A page with its own door sets `request.agentflow_file_url`."""
    shown = _shown_in(pending)
    own_door = getattr(request, "agentflow_file_url", None)

    def link(file: File) -> str:
        if file._id not in shown:
            return ""
        return str(own_door(file._id)) if own_door else sites.link("agentflow:file", pending.pk, file._id)

    return link


def of_run(user: Any, run: Run, id: str) -> FileResponse:
    """A file that a run in the user's scope holds, or that this one inherited. The caller has checked `view_run`."""
    if not ID.fullmatch(id):
        raise Http404
    if hold := FileHold.objects.filter(in_scope(user, "root"), file=id).first():
        return _attachment(id, hold.name)
    if plan := find_plan(run.graph, run.scope):
        for checkpoint in filter(None, (run.head, run.checkpoints.order_by("pk").first())):
            if file := plan.codec.files(checkpoint._plain_state()).get(id):
                return _attachment(id, file.name)
    raise Http404


def _shown_in(pending: PendingResponse) -> dict[str, File]:
    plan = find_plan(pending.run.graph, pending.run.scope)
    if plan is None or not plan.codec.has_files:
        return {}
    found: dict[str, File] = {}
    for values in (pending._plain_values(), *(made._plain_changes() for made in pending.decisions.all())):
        found |= plan.codec.files({name: values[name] for name in public(values)})
    return found


def _attachment(id: str, name: str) -> FileResponse:
    """Whatever type its sender claimed, no browser is to show or run it on this site."""
    try:
        content = storage().open(path_of(id), "rb")
    except FileNotFoundError:
        raise Http404 from None
    headers = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "default-src 'none'; sandbox"}
    response = Attachment(content, as_attachment=True, filename=name, content_type=ANY_TYPE, headers=headers)
    add_never_cache_headers(response)
    return response
