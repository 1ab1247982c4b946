"""A run's log, as pages or as a stream."""

from typing import Any

from django.db import connections
from django.http import HttpRequest, HttpResponseBase
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from agentflow import access
from agentflow.api import inputs, outputs, paging, streams, wire
from agentflow.api.base import Route, View, find
from agentflow.api.errors import invalid
from agentflow.models.event import read_events
from agentflow.streaming import poller
from agentflow.streaming.stream import brief_connection, without_atomic_requests


def _wants_stream(request: HttpRequest | Request) -> bool:
    return request.method == "GET" and wire.EVENT_STREAM in request.headers.get("Accept", "").lower()


class Events(View):
    @classmethod
    def as_view(cls, **initkwargs: Any) -> Any:
        return without_atomic_requests(super().as_view(**initkwargs))

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        if not _wants_stream(request):
            return super().dispatch(request, *args, **kwargs)
        with brief_connection():
            return super().dispatch(request, *args, **kwargs)

    def handle_exception(self, exc: Exception) -> Response:
        # DRF marks the open transaction for rollback, taking it for the request's. Here it can only be the host's.
        usable = [
            one for one in connections.all(initialized_only=True) if one.in_atomic_block and not one.get_rollback()
        ]
        response = super().handle_exception(exc)
        for connection in usable:
            connection.set_rollback(False)
        return response

    @Route(
        "runs_events_list",
        ("view_run",),
        outputs.Event,
        many=True,
        query=inputs.Position,
        headers={"Last-Event-ID": "The last `seq` seen. It overrides `after`."},
        streams=True,
    )
    def get(self, request: Request, id: str) -> HttpResponseBase:
        """The run's events in order, its children's included. `Accept: text/event-stream` follows them live."""
        after = _last_event_id(request, default=self.given["after"])
        run = find(access.runs(request.user).select_related("root"), id)
        reads_secrets = access.reads_secrets(request.user)
        if _wants_stream(request):
            return streams.respond(request._request, run, after, reads_secrets=reads_secrets)
        events, position, _ = read_events(run, after, poller.BATCH)
        following = replace_query_param(request.build_absolute_uri(), "after", position)
        has_more = position < run.root.seq
        return paging.respond(outputs.Event, events, next=following if has_more else None, reads_secrets=reads_secrets)


def _last_event_id(request: Request, *, default: int) -> int:
    if not (given := request.headers.get("Last-Event-ID", "").strip()):
        return default
    position = inputs.Position(data={"after": given})
    if not position.is_valid():
        raise invalid({"Last-Event-ID": ["Give the id of the last event that you received."]})
    return int(position.validated_data["after"])
