"""An error as journal data, so that a replay meets the error that the code handled the first time."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json, to_json

from agentflow.agents.messages import storable


def dump(error: BaseException) -> dict[str, Any]:
    stored = {
        "classes": _names(type(error)),
        "args": [_plain(part) for part in error.args],
        "fields": {name: _plain(value) for name, value in vars(error).items() if not name.startswith("_pydantic")},
    }
    if isinstance(error, BaseExceptionGroup):
        stored |= {"args": [_plain(error.message)], "group": [dump(one) for one in error.exceptions]}
    return stored


def load(stored: dict[str, Any]) -> BaseException:
    """Of its own class, or else its nearest base that is loaded. It imports nothing, and calls no `__init__`."""
    known = {tuple(_names(kind)): kind for kind in _family(Exception)}
    names, args = stored["classes"], stored["args"]
    if "group" in stored:
        args = [*args, [load(one) for one in stored["group"]]]
    for start in range(len(names)):
        if kind := known.get(tuple(names[start:])):
            with suppress(TypeError):  # as pydantic's ValidationError does
                error = kind.__new__(kind, *args)
                error.args = tuple(args)
                vars(error).update(stored["fields"])
                return error
    return Exception(*args)


def _names(kind: type) -> list[str]:
    return [f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__[:-2]]


def _family(kind: type[Exception]) -> Iterator[type[Exception]]:
    yield kind
    for child in type.__subclasses__(kind):
        yield from _family(child)


def _plain(value: Any) -> Any:
    try:
        return from_json(to_json(value, fallback=str, inf_nan_mode="strings"))
    except ValueError:
        return storable(str(value))
