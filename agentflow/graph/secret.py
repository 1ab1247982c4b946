"""What a secret looks like in stored JSON.

A stored secret is an envelope, {"$agentflow.secret": token}. A list is a list of envelopes that each hold some of its
items, so that it can grow. No value may hold that key itself, so every envelope in a state is one that we sealed.
"""

from collections.abc import Callable, Collection
from typing import Annotated, Any, ClassVar, NoReturn, TypeAlias, TypeVar

from pydantic import ValidationError

from agentflow.errors import InvalidGraph, UnreadableSecret
from agentflow.graph.plain import dumps_exact, loads

T = TypeVar("T")

ENVELOPE = "$agentflow.secret"
IN_JSON = f'"{ENVELOPE}":'.encode()
MASK = "[secret]"

_FROM_THE_TYPE = {
    *("gt", "ge", "lt", "le", "multiple_of", "min_length", "max_length", "pattern", "expected"),
    *("max_digits", "decimal_places", "whole_digits", "class", "class_name"),
}


class Keyring:
    decrypt: ClassVar[Callable[[str], bytes]]
    """Set by `models.keyring`, so that this package makes no query of its own."""


class SecretMarker:
    """The codec takes it off a key's type, so pydantic meets it only where it would protect nothing."""

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> NoReturn:
        raise InvalidGraph("Secret[...] goes around the whole type of a state key, as in Secret[list[str] | None]")


Secret: TypeAlias = Annotated[T, SecretMarker()]
"""`Secret[X]` is encrypted in every table, and masked for whoever may not see it. Steps get the plain value."""


def is_sealed(plain: Any) -> bool:
    """Whether any of it is. A list that was stored before its key became secret has open items too."""
    return any(map(_is_envelope, plain)) if isinstance(plain, list) else _is_envelope(plain)


def _is_envelope(plain: Any) -> bool:
    return isinstance(plain, dict) and ENVELOPE in plain


def sealed(name: str, plain: Any, encrypt: Callable[[bytes], str]) -> Any:
    """The stored form of a value of the key `name`. It opens under no other."""
    if _is_envelope(plain) or (isinstance(plain, list) and plain and all(map(_is_envelope, plain))):
        return plain
    envelope = {ENVELOPE: encrypt(dumps_exact([name, opened(name, plain)]).encode())}
    return [envelope] if isinstance(plain, list) else envelope


def opened(name: str | None, plain: Any) -> Any:
    """A stored value as it was before it was sealed. With no `name`, it may have been sealed for any key."""
    if _is_envelope(plain):
        return _content(name, plain)
    if not is_sealed(plain):
        return plain
    if len(plain) == 1:  # a copy would lose the list's own details
        return _items(name, plain[0])
    return [item for part in plain for item in (_items(name, part) if _is_envelope(part) else [part])]


def _items(name: str | None, envelope: dict[str, Any]) -> list[Any]:
    if not isinstance(items := _content(name, envelope), list):
        raise _unreadable(name, "It was moved here from another place. Restore it from a backup, or edit the run.")
    return items


def _content(name: str | None, envelope: dict[str, Any]) -> Any:
    try:
        sealed_for, plain = loads(Keyring.decrypt(str(envelope[ENVELOPE])).decode())
    except UnreadableSecret as error:
        raise _unreadable(name, str(error)) from None
    if name not in (None, sealed_for):
        raise _unreadable(name, "It was moved here from another key. Restore it from a backup, or edit the run.")
    return plain


def _unreadable(name: str | None, why: str) -> UnreadableSecret:
    return UnreadableSecret(f"{f'The secret {name!r}' if name else 'A secret'} cannot be opened. {why}", name or "")


def explain(error: ValidationError, fields: Collection[str] = ()) -> str:
    """Why a secret was refused, and in which of its declared `fields`. Other places and words could quote it."""
    reasons = []
    for found in error.errors(include_input=False)[:3]:
        is_safe = "url" in found and found.get("ctx", {}).keys() <= _FROM_THE_TYPE  # only pydantic's own have a URL
        why = found["msg"].rstrip(".") if is_safe else f"its type refuses it ({found['type']})"
        where = ".".join(str(part) for part in found["loc"] if part in fields)
        reasons.append(f"{where}: {why}" if where else why)
    return "; ".join(dict.fromkeys(reasons))
