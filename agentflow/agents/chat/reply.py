"""Streams one turn's reply, until it has ended or has a question for the user."""

import time
from collections.abc import Iterator
from typing import Any

from django.core.handlers.asgi import ASGIRequest
from django.http import HttpRequest

from agentflow.agents.chat.conversation import Conversation
from agentflow.agents.chat.protocol import Protocol
from agentflow.agents.chat.standing import WORKING, Standing, standing_of
from agentflow.agents.chat.transcript import Transcript, Words, inherited
from agentflow.models import Run
from agentflow.models.event import Event, read_events
from agentflow.streaming.poller import Batch
from agentflow.streaming.stream import Stream, brief_connection

# The longest life of a stream, in seconds. Stock clients do not reconnect by themselves, so it outlasts a long reply.
DURATION = 300.0
SINGLE_THREAD_DURATION = 25.0  # gunicorn kills such a worker at 30
HURRY = 3.0
"""For this long, or until its first words, a stream is polled more often."""
_PAGE = 2000


def duration_for(request: HttpRequest) -> float:
    shares_its_process = isinstance(request, ASGIRequest) or request.META.get("wsgi.multithread")
    return DURATION if shares_its_process else SINGLE_THREAD_DURATION


class Reply(Stream):
    def __init__(self, conversation: Conversation, run: Run, protocol: Protocol, duration: float) -> None:
        super().__init__(run, 0, duration)
        self._conversation, self._protocol = conversation, protocol
        self._transcript, self._standing = Transcript(), WORKING
        self.hurry_until = time.monotonic() + HURRY

    def open(self, *, has_seen: int | None) -> None:
        """`has_seen` is the place in the log up to which the client has the reply, or None if that is unknown."""
        log, at_rest = self._log_so_far()
        seen = sum(event.seq <= (has_seen or 0) for event in log)
        self._transcript.read(log[:seen])
        pieces, protocol = self._transcript.read(log[seen:]), self._protocol
        events = [*protocol.begin(self._conversation.chat_id, self.run), protocol.status(WORKING)]
        events += protocol.replay(self._conversation, self.run, pieces) if has_seen is None else protocol.tell(pieces)
        self.opening = protocol.encode([*events, *(self._rest() if at_rest else ())])

    def tell(self, batch: Batch) -> bytes:
        pieces = self._transcript.read(batch.events)
        if any(isinstance(piece, Words) for piece in pieces):
            self.hurry_until = 0
        events = [*(self._stand(WORKING) if pieces else ()), *self._protocol.tell(pieces)]
        if batch.at_rest:
            with brief_connection():
                events += self._rest()
        return self._protocol.encode(events)

    def closing(self) -> bytes:
        return self._protocol.encode(self._protocol.end(self._standing))

    def _log_so_far(self) -> tuple[list[Event], bool]:
        log = inherited(self.run)
        while True:
            after = self.position
            events, self.position, at_rest = read_events(self.run, after, _PAGE)
            log += events
            if self.position < after + _PAGE:
                return log, at_rest

    def _rest(self) -> Iterator[Any]:
        run, transcript = Run.objects.filter(pk=self.run.pk).first(), self._transcript
        if run is None:  # pruned
            self.stop()
            return
        standing = standing_of(run, self._conversation.user, transcript.open_calls, self.position)
        if standing.state == "waiting":
            self.until_rest, self.hurry_until = False, 0
            yield from self._stand(standing)
        elif standing.state != "working":
            self.stop()
            self._standing = standing
            yield from self._protocol.tell(transcript.abandon_calls() if standing.state == "failed" else ())

    def _stand(self, standing: Standing) -> Iterator[Any]:
        """Tells of a change. A notice goes as text, which is all that a stock front end is sure to show."""
        if standing != self._standing:
            self._standing = standing
            if standing.notice:
                yield from self._protocol.end_words()
                yield from self._protocol.tell([Words("text", standing.notice)])
                yield from self._protocol.end_words()
            yield self._protocol.status(standing)
