"""Answers one request to a chat."""

from dataclasses import dataclass

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from django.utils.translation import gettext as _
from pydantic_core import to_json

from agentflow.agents.chat import asking
from agentflow.agents.chat.asking import Refusal, Said
from agentflow.agents.chat.conversation import Conversation
from agentflow.agents.chat.protocol import Protocol
from agentflow.agents.chat.reply import Reply, duration_for
from agentflow.agents.chat.standing import Standing
from agentflow.models import Run
from agentflow.models.audience import is_active
from agentflow.streaming.stream import brief_connection


@dataclass(frozen=True)
class Server:
    request: HttpRequest
    graph: str
    protocol: Protocol

    def get(self, chat_id: str | None) -> HttpResponseBase:
        with brief_connection():
            self._admit()
            conversation = Conversation(self.graph, self.request.user, asking.chat_id(chat_id))
            if self.request.path.rstrip("/").endswith(f"/{chat_id}/stream"):
                run = conversation.latest()
                return self._reply(conversation, run, has_seen=None) if run else HttpResponse(status=204)
            turns = conversation.history()
        standing = turns[-1].standing if turns else Standing("done")
        # A model may write NaN as an argument, and a browser's parser refuses it.
        body = to_json({"messages": self.protocol.history(turns), **standing.shown()}, inf_nan_mode="null")
        return HttpResponse(body, content_type="application/json")

    def post(self) -> HttpResponseBase:
        body = asking.body_of(self.request)  # first, so that a slow upload keeps nobody from a connection
        with brief_connection():
            self._admit()
            chat_id, asked = self.protocol.read(asking.parsed(body))
            conversation = Conversation(self.graph, self.request.user, asking.chat_id(chat_id))
            if isinstance(asked, Said):
                run, is_new = conversation.say(asked)
                return self._reply(conversation, run, has_seen=0 if is_new else None)
            run, is_new = conversation.answer(asked)
            if not is_new and self.protocol.replays_for_a_repeated_answer:
                return self._reply(conversation, run, has_seen=None)
            return self._reply(conversation, run, has_seen=max(verdict.ticket.position for verdict in asked))

    def _admit(self) -> None:
        if not is_active(getattr(self.request, "user", None)):
            raise Refusal(403, _("Sign in to chat."))

    def _reply(self, conversation: Conversation, run: Run, *, has_seen: int | None) -> HttpResponseBase:
        reply = Reply(conversation, run, self.protocol, duration_for(self.request))
        reply.open(has_seen=has_seen)
        return reply.response(self.request, self.protocol.adapter.response_headers)
