"""What a client asks of a chat, and the refusal of it. Nothing else of a request is believed."""

import re
from dataclasses import dataclass
from typing import Any, NamedTuple, Self, TypeVar
from uuid import UUID

from django.conf import settings
from django.http import HttpRequest
from django.utils.translation import gettext as _
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from pydantic_core import from_json

MOST_BYTES = 10 * 2**20
MOST_CHARACTERS = 32_000
MOST_VERDICTS = 100
_CHAT_ID = re.compile(r"[A-Za-z0-9_-]{1,100}")
_APPROVAL_ID = re.compile(r"([0-9a-f]{32})-([0-9]{1,15})")


class Refusal(Exception):
    """Its text is the whole response, since stock clients show that to the user."""

    def __init__(self, status: int, text: object) -> None:
        super().__init__(str(text))
        self.status = status


class Shape(BaseModel):
    """A piece of a request. Clients add fields with each version, so unknown ones are ignored."""

    model_config = ConfigDict(alias_generator=to_camel, strict=True)


S = TypeVar("S", bound=Shape)


class Ticket(NamedTuple):
    """An approval's id: the question, and how much of the turn's log its client had been sent."""

    pending: UUID
    position: int

    def __str__(self) -> str:
        return f"{self.pending.hex}-{self.position}"

    @classmethod
    def read(cls, text: str) -> Self:
        if not (found := _APPROVAL_ID.fullmatch(text)):
            raise no_such_question()
        return cls(UUID(found[1]), int(found[2]))


@dataclass(frozen=True)
class Verdict:
    ticket: Ticket
    approved: bool
    reason: str


@dataclass(frozen=True)
class Said:
    """The newest message. Its id makes a repeat harmless."""

    id: str
    text: str

    def __post_init__(self) -> None:
        if not self.text.strip():
            raise Refusal(400, _("The message is empty."))
        if len(self.text) > MOST_CHARACTERS:
            raise Refusal(413, _("The message is too long. It can have %s characters.") % f"{MOST_CHARACTERS:,}")


def no_such_question() -> Refusal:
    return Refusal(404, _("This chat has put no such question to you."))


def only_text() -> Refusal:
    return Refusal(400, _("A message can hold only text, and no files."))


def chat_id(given: str | None) -> str:
    if not _CHAT_ID.fullmatch(given or ""):
        raise Refusal(400, "A chat's id is 1 to 100 letters, digits, hyphens or underscores.")
    return given or ""


def body_of(request: HttpRequest) -> bytes:
    if request.content_type != "application/json":  # which another site's form cannot send
        raise Refusal(415, "Send the request as application/json.")
    most = min(settings.DATA_UPLOAD_MAX_MEMORY_SIZE or MOST_BYTES, MOST_BYTES)
    body = request.read(most + 1)  # A body that comes in chunks has no Content-Length to go by.
    if len(body) > most:
        raise Refusal(413, _("The request is too large. Send only the newest message, or start a new chat."))
    return body


def parsed(body: bytes) -> Any:
    try:
        return from_json(body)
    except ValueError as error:
        raise Refusal(400, f"The request is not valid JSON: {error}.") from None


def shaped(shape: type[S], value: Any, where: str) -> S:
    if not isinstance(value, dict):
        raise Refusal(400, f"{where} must be a JSON object.")
    try:
        return shape.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[0]
        raise Refusal(400, f"{where} is malformed at {'.'.join(map(str, first['loc']))}: {first['msg']}.") from None
