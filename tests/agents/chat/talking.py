"""Speaks either protocol through Django's test client. test_stock_clients.py has the real clients."""

from uuid import uuid4

from django.test import Client

from agentflow.testing import drain
from tests.api.servers import frames, strict_json


def headers_for(session):
    """For a real server."""
    token = "a" * 32
    return {"Cookie": f"sessionid={session}; csrftoken={token}", "X-CSRFToken": token}


def message_body(protocol, text, *, chat="c1", id=None, before=()):
    if protocol == "vercel":
        newest = {"id": id or uuid4().hex, "role": "user", "parts": [{"type": "text", "text": text}]}
        return {"id": chat, "messages": [*before, newest], "trigger": "submit-message"}
    newest = {"id": id or uuid4().hex, "role": "user", "content": text}
    return {"threadId": chat, "runId": "r1", "messages": [*before, newest]}


def answer_body(protocol, ticket, approved, *, chat="c1"):
    if protocol == "vercel":
        part = {"type": "tool-any", "state": "approval-responded", "approval": {"id": ticket, "approved": approved}}
        return {"id": chat, "messages": [{"id": "m", "role": "assistant", "parts": [part]}]}
    entry = {"interruptId": ticket, "status": "resolved", "payload": {"approved": approved}}
    return {"threadId": chat, "runId": "r2", "messages": [], "resume": [entry]}


def chunks(content):
    return (strict_json(frame["data"]) for frame in frames(content) if frame.get("data", "[DONE]") != "[DONE]")


class Heard:
    """A response, read as far as a test asks."""

    def __init__(self, response):
        assert response.status_code == 200, response.content
        self.chunks, self._coming = [], chunks(response.streaming_content)

    def until(self, state=None):
        for chunk in self._coming:
            self.chunks.append(chunk)
            if state and self.status.get("state") == state:
                break
        return self

    def finish(self):
        drain()
        return self.until()

    def of(self, *types):
        return [chunk for chunk in self.chunks if chunk["type"] in types]

    @property
    def status(self):
        told = [chunk.get("messageMetadata") or chunk["value"] for chunk in self.of("message-metadata", "CUSTOM")]
        return told[-1] if told else {}

    @property
    def text(self):
        return "".join(chunk["delta"] for chunk in self.of("text-delta", "TEXT_MESSAGE_CONTENT"))

    @property
    def reasoning(self):
        return "".join(chunk["delta"] for chunk in self.of("reasoning-delta", "REASONING_MESSAGE_CONTENT"))

    @property
    def results(self):
        found = self.of("tool-output-available", "tool-output-error", "tool-output-denied", "TOOL_CALL_RESULT")
        return [
            one.get("output") or one.get("errorText") or one.get("content", "This was not approved.") for one in found
        ]

    @property
    def errors(self):
        return [chunk.get("errorText") or chunk["message"] for chunk in self.of("error", "RUN_ERROR")]

    @property
    def ticket(self):
        [question] = self.status["questions"]
        return question["id"]


class Chat:
    def __init__(self, user, kind, protocol):
        self.user, self.kind, self.protocol, self.url = user, kind, protocol, f"/{kind}/{protocol}"
        self.client = Client()
        if user:
            self.client.force_login(user)

    def of(self, user):
        return Chat(user, self.kind, self.protocol)

    def post(self, body):
        return self.client.post(self.url, body, content_type="application/json")

    def send(self, text, **options):
        return self.post(message_body(self.protocol, text, **options))

    def say(self, text, **options):
        return Heard(self.send(text, **options)).finish()

    def answer(self, ticket, approved, **options):
        return self.post(answer_body(self.protocol, ticket, approved, **options))

    def history(self, chat="c1"):
        return strict_json(self.client.get(self.url, {"id": chat}).content)

    def resume(self, chat="c1"):
        return self.client.get(f"{self.url}/{chat}/stream")

    def lines(self, chat="c1"):
        """The history's texts and results, in order."""
        messages = self.history(chat)["messages"]
        parts = [part for message in messages for part in message.get("parts", [message])]
        denied = {"output-denied": "This was not approved."}
        fields = ("text", "content", "output", "errorText")
        found = (next((part[key] for key in fields if key in part), denied.get(part.get("state"))) for part in parts)
        return [line for line in found if line]
