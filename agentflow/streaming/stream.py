"""A response of server-sent events that follows a run, under WSGI and ASGI alike, and holds no connection."""

import asyncio
import random
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator, Mapping
from concurrent import futures
from contextlib import contextmanager
from typing import Any

from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIRequest
from django.db import connections, transaction
from django.http import HttpRequest, StreamingHttpResponse

from agentflow.models import Run
from agentflow.models.base import alias
from agentflow.streaming import poller
from agentflow.streaming.poller import Batch, Watch

KEEP_ALIVE = 5.0
_STILL_HERE = b": keep-alive\n\n"
_CONNECTED = threading.BoundedSemaphore(4)
"""Under ASGI each request has a thread and so a connection, and after a deploy every client reconnects at once."""


@contextmanager
def brief_connection() -> Iterator[None]:
    """Surrounds a stream's own queries. It waits for its turn, and disconnects afterwards."""
    with _CONNECTED:
        try:
            yield
        finally:
            _release_connections()


def without_atomic_requests(view: Any) -> Any:
    """ATOMIC_REQUESTS would connect before a stream's turn."""
    for name in connections:
        view = transaction.non_atomic_requests(name)(view)
    return view


def _release_connections() -> None:
    for connection in connections.all(initialized_only=True):
        if not connection.in_atomic_block:
            connection.close()


class Stream(ABC):
    """Sends `opening`, then what it makes of each batch, until it is stopped or its time is up."""

    def __init__(self, run: Run, position: int, duration: float) -> None:
        self.run, self.position = run, position
        self.opening, self.until_rest, self.hurry_until = b"", True, 0.0
        # Streams that opened together should not all reconnect together.
        self._deadline = time.monotonic() + duration * random.uniform(0.8, 1)
        self._watch: Watch | None = None
        # Under a test's transaction, the poller's own connection could not see the run.
        self._alone = connections[alias()].in_atomic_block

    @abstractmethod
    def tell(self, batch: Batch) -> bytes:
        """It may query, within `brief_connection`, only if the batch is at rest."""

    def closing(self) -> bytes:
        return b""

    def stop(self) -> None:
        self._deadline = 0

    def response(self, request: HttpRequest, headers: Mapping[str, str] | None = None) -> StreamingHttpResponse:
        # Django buffers the other kind of iterator to its end.
        content = self._chunks_async() if isinstance(request, ASGIRequest) else self._chunks()
        # GZipMiddleware and nginx would hold events back without these.
        headers = {"Content-Encoding": "identity", "X-Accel-Buffering": "no", **(headers or {})}
        return StreamingHttpResponse(content, content_type="text/event-stream", headers=headers)

    def _chunks(self) -> Iterator[bytes]:
        try:
            _release_connections()  # middleware may have connected again since the view
            yield self.opening
            while (patience := self._patience()) > 0:
                futures.wait([self._next_batch()], patience)
                batch = self._take()
                yield (batch and self.tell(batch)) or _STILL_HERE
            if last := self.closing():
                yield last
        finally:
            self._close()

    async def _chunks_async(self) -> AsyncIterator[bytes]:
        try:
            await sync_to_async(_release_connections)()
            yield self.opening
            while (patience := self._patience()) > 0:
                coming = await sync_to_async(self._next_batch)() if self._alone else self._next_batch()
                await asyncio.wait([asyncio.wrap_future(coming)], timeout=patience)
                batch = self._take()
                told = batch and (await sync_to_async(self.tell)(batch) if batch.at_rest else self.tell(batch))
                yield told or _STILL_HERE
            if last := self.closing():
                yield last
        finally:
            self._close()

    def _patience(self) -> float:
        return min(KEEP_ALIVE, self._deadline - time.monotonic())

    def _next_batch(self) -> futures.Future[Batch]:
        if self._watch is None:
            self._watch = Watch(self.run, self.position, self.until_rest, self.hurry_until)
            if self._alone:
                time.sleep(poller.INTERVAL)
                self._watch.hand_over(poller.read(self.run, self.position))
            else:
                poller.poller.add(self._watch)
        return self._watch.batch

    def _take(self) -> Batch | None:
        if self._watch is None or not self._watch.batch.done():
            return None
        batch, self._watch = self._watch.batch.result(), None
        self.position, self.until_rest = batch.position, True
        return batch

    def _close(self) -> None:
        if self._watch:
            self._watch.batch.cancel()
