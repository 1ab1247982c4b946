"""Server-sent events, under WSGI and ASGI alike."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Iterator
from concurrent import futures

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.db import connections
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse

from agentflow.api import poller, wire
from agentflow.api.poller import Batch, Watch
from agentflow.models import Run
from agentflow.models.base import alias
from agentflow.models.run import ENDED

# The longest life of a stream, in seconds. Each reconnection checks the user's permission again.
WSGI_DURATION = 25.0  # below gunicorn's default timeout
ASGI_DURATION = 120.0
KEEP_ALIVE = 5.0
_OPENING = b"retry: 500\n\n"
_STILL_HERE = b": keep-alive\n\n"


def respond(request: HttpRequest, run: Run, after: int) -> HttpResponseBase:
    first = poller.read(run, after)
    if first.at_rest and not first.frames and (run.status in ENDED or run.root.released):
        return HttpResponse(status=204)  # which tells an EventSource to stop reconnecting
    is_asgi = isinstance(request, ASGIRequest)
    # Streams that opened together should not all reconnect together.
    stream = _Stream(run, first, (ASGI_DURATION if is_asgi else WSGI_DURATION) * random.uniform(0.8, 1))
    # Django buffers the other kind of iterator to its end.
    content = stream.chunks_async() if is_asgi else stream.chunks()
    # GZipMiddleware and nginx would hold events back without these.
    headers = {"Content-Encoding": "identity", "X-Accel-Buffering": "no"}
    return StreamingHttpResponse(content, content_type=wire.EVENT_STREAM, headers=headers)


def release_connections() -> None:
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()


class _Stream:
    """It ends once it has told of the run's coming to rest. One that opens on a resting run waits for news."""

    def __init__(self, run: Run, first: Batch, duration: float) -> None:
        self.run, self.position, self.opening = run, first.position, _OPENING + first.frames
        self.until_rest = bool(first.frames) or not first.at_rest
        self.deadline = 0 if first.at_rest and first.frames else time.monotonic() + duration
        self.watch: Watch | None = None
        # Under a test's transaction, the poller's own connection could not see the run.
        self.alone = connections[alias()].in_atomic_block

    def chunks(self) -> Iterator[bytes]:
        try:
            release_connections()  # middleware may have connected again since the view
            yield self.opening
            while (patience := self._patience()) > 0:
                futures.wait([self._next_batch()], patience)
                yield self._take()
        finally:
            self._close()

    async def chunks_async(self) -> AsyncIterator[bytes]:
        try:
            await sync_to_async(release_connections)()
            yield self.opening
            while (patience := self._patience()) > 0:
                batch = await sync_to_async(self._next_batch)() if self.alone else self._next_batch()
                await asyncio.wait([asyncio.wrap_future(batch)], timeout=patience)
                yield self._take()
        finally:
            self._close()

    def _patience(self) -> float:
        return min(KEEP_ALIVE, self.deadline - time.monotonic())

    def _next_batch(self) -> futures.Future[Batch]:
        if self.watch is None:
            self.watch = Watch(self.run, self.position, self.until_rest)
            if self.alone:
                time.sleep(poller.INTERVAL)
                self.watch.hand_over(poller.read(self.run, self.position))
            else:
                poller.poller.add(self.watch)
        return self.watch.batch

    def _take(self) -> bytes:
        if self.watch is None or not self.watch.batch.done():
            return _STILL_HERE
        batch, self.watch = self.watch.batch.result(), None
        self.position, self.until_rest = batch.position, True
        if batch.at_rest:
            self.deadline = 0
        return batch.frames or _STILL_HERE

    def _close(self) -> None:
        if self.watch:
            self.watch.batch.cancel()
