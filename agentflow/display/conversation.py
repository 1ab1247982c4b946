"""Reads an agent's stored `messages` as a conversation."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import FailFast, TypeAdapter, ValidationError

KEY = "messages"


@dataclass
class Call:
    id: str
    name: str
    arguments: str


@dataclass
class Message:
    """Only what may be shown: the provider's `replay` is left behind."""

    role: Literal["user", "assistant", "tool", "feedback"]
    content: str
    tool_calls: tuple[Call, ...] = ()
    name: str = ""
    status: str = ""
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: Decimal | None = None
    cut_off: bool = False


_MESSAGES = TypeAdapter[list[Message]](Annotated[list[Message], FailFast()])
_STORED = {*Message.__dataclass_fields__, "call_id", "replay", "window"}


def read(name: str, plain: Any) -> list[Message] | None:
    """None for any other value, such as another graph's own `messages`, of which this view might hide a part."""
    if name != KEY or not isinstance(plain, list):
        return None
    if not all(isinstance(item, dict) and item.keys() <= _STORED for item in plain):
        return None
    try:
        return _MESSAGES.validate_python(plain) or None
    except ValidationError:
        return None


def tools_among(plain: Any) -> list[str]:
    """The tools whose results are among some messages, the last of which may have been cut short."""
    results = [item for item in plain if isinstance(item, dict)] if isinstance(plain, list) else []
    return list(dict.fromkeys(str(item["name"]) for item in results if item.get("role") == "tool" and "name" in item))
