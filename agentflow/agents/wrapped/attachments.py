"""The files that come with prompts. State holds them, messages name them, and only a running agent has their bytes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, cast

from pydantic_ai.messages import BinaryContent, ModelMessage, UserContent, UserPromptPart

from agentflow import File
from agentflow.agents.messages import Attachment, Message


def described(file: File) -> Attachment:
    return Attachment(id=file._id, name=file.name, size=file.size, content_type=file.content_type)


class Contents:
    """The bytes of the files that these messages name."""

    def __init__(self, files: Iterable[File], messages: Sequence[Message]) -> None:
        named = {one["id"] for message in messages for one in message.get("attachments", ())}
        self._by_id = {file._id: _read(file) for file in files if file._id in named}

    def prompt(self, message: Message) -> str | list[UserContent]:
        if not message.get("attachments"):
            return message["content"]
        parts: list[UserContent] = [message["content"]] if message["content"].strip() else []
        for one in message["attachments"]:
            parts += [f"Attached file: {one['name']}", self._by_id.get(one["id"], "(It is no longer available.)")]
        return parts

    def within(self, messages: Sequence[Message]) -> list[Message]:
        """Only for making pydantic-ai's messages, since their `content` is no longer text."""
        return [{**message, "content": cast(str, self.prompt(message))} for message in messages]

    def emptied(self, history: list[ModelMessage]) -> list[ModelMessage]:
        return self._swapped(history, lambda whole: replace(whole, data=b""))

    def filled(self, history: list[ModelMessage]) -> list[ModelMessage]:
        return self._swapped(history, lambda whole: whole)

    def _swapped(self, history: list[Any], swap: Callable[[BinaryContent], BinaryContent]) -> list[ModelMessage]:
        def item(one: UserContent) -> UserContent:
            whole = self._by_id.get(one.identifier) if isinstance(one, BinaryContent) else None
            return swap(whole) if whole else one

        def part(one: Any) -> Any:
            has_items = isinstance(one, UserPromptPart) and not isinstance(one.content, str)
            return replace(one, content=list(map(item, one.content))) if has_items else one

        return [replace(one, parts=list(map(part, one.parts))) for one in history] if self._by_id else history


def _read(file: File) -> BinaryContent:
    with file.open() as stream:
        content = BinaryContent(stream.read(), media_type=file.content_type, identifier=file._id)
    return BinaryContent.narrow_type(content)
