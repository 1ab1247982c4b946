"""A run's log as server-sent events."""

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest, HttpResponse, HttpResponseBase

from agentflow.api import outputs, wire
from agentflow.models import Run
from agentflow.models.run import ENDED
from agentflow.streaming import poller
from agentflow.streaming.poller import Batch
from agentflow.streaming.stream import Stream

# The longest life of a stream, in seconds. Each reconnection checks the user's permission again.
WSGI_DURATION = 25.0  # below gunicorn's default timeout
ASGI_DURATION = 120.0
_OPENING = b"retry: 500\n\n"
_FRAME = b"id: %d\nevent: %s\ndata: %s\n\n"


def respond(request: HttpRequest, run: Run, after: int, *, reads_secrets: bool) -> HttpResponseBase:
    first = poller.read(run, after)
    if first.at_rest and not first.events and (run.status in ENDED or run.root.released):
        return HttpResponse(status=204)  # which tells an EventSource to stop reconnecting
    duration = ASGI_DURATION if isinstance(request, ASGIRequest) else WSGI_DURATION
    return _Log(run, first, duration, reads_secrets=reads_secrets).response(request)


class _Log(Stream):
    """It ends once it has told of the run's coming to rest. One that opens on a resting run waits for news."""

    def __init__(self, run: Run, first: Batch, duration: float, *, reads_secrets: bool) -> None:
        super().__init__(run, first.position, duration)
        self._show = outputs.Event(context={"reads_secrets": reads_secrets}).to_representation
        self.opening = _OPENING + (self.tell(first) if first.events else b"")
        self.until_rest = bool(first.events) or not first.at_rest

    def tell(self, batch: Batch) -> bytes:
        if batch.at_rest:
            self.stop()
        return b"".join(_FRAME % (one.seq, one.kind.encode(), wire.encode(self._show(one))) for one in batch.events)
