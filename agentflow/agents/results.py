"""What a tool returned, as the model reads it."""

import dataclasses
import logging
import sys
from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel

from agentflow.agents.messages import as_text
from agentflow.conf import setting
from agentflow.graph.codec import dumps

logger = logging.getLogger("agentflow.agents")
_NOT_SHOWN = "The call ran, but its result could not be shown ({})."


class _NotText(Exception):
    pass


def shown(value: Any) -> str:
    """Never raises: the tool has acted by now, and a model that is told of a failure would call it again."""
    try:
        text = "\n\n".join("Done." if part is None else as_text(part) for part in _meant_for_the_model(value))
    except _NotText as error:
        logger.warning("A tool's result holds a %s, which an Agent cannot send. Return text or JSON.", error)
        return _NOT_SHOWN.format(f"it holds a {error}")
    except Exception as error:
        return _NOT_SHOWN.format(type(error).__name__)
    room = setting("MAX_STATE_BYTES") // 4  # the state holds it twice, beside the call
    return _NOT_SHOWN.format("too large") if len(dumps(text).encode()) > room else text


def _meant_for_the_model(value: Any) -> list[Any]:
    """A `ToolReturn`'s value and content, and never its metadata."""
    kinds = sys.modules.get("pydantic_ai.messages")  # A tool that has not imported it cannot have used it.
    if kinds is None:
        return [value]
    parts = [value]
    if isinstance(value, kinds.ToolReturn):
        content = [value.content] if isinstance(value.content, str) else value.content or ()
        parts = [value.return_value, *(part for part in content if not isinstance(part, kinds.CachePoint))]
    parts = [part.content if isinstance(part, kinds.TextContent) else part for part in parts]
    _refuse(parts, (kinds.ToolReturn, kinds.TextContent, *kinds.MULTI_MODAL_CONTENT_TYPES))
    return parts


def _refuse(values: Iterable[Any], kinds: tuple[type, ...]) -> None:
    for value in values:
        if isinstance(value, kinds):
            raise _NotText(type(value).__name__)
        if isinstance(value, Mapping):
            _refuse(value.values(), kinds)
        elif isinstance(value, list | tuple | set | frozenset):
            _refuse(value, kinds)
        elif isinstance(value, BaseModel):
            _refuse((field for _, field in value), kinds)
        elif dataclasses.is_dataclass(value):
            _refuse((getattr(value, field.name, None) for field in dataclasses.fields(value)), kinds)
