"""Types under which pydantic-ai's values can be state, which must come back from storage as it went in."""

import operator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import pydantic
from pydantic import ValidationError, ValidationInfo, WrapSerializer, WrapValidator

from agentflow import InvalidState
from agentflow.graph.codec import Key

_VALIDATORS = (pydantic.AfterValidator, pydantic.BeforeValidator, pydantic.PlainValidator, WrapValidator)


def one_of(kinds: list[Any]) -> Any:
    """Their union. A value that would come back as another member is stored as `{"_type": NAME, "value": ...}`."""
    union = reduce(operator.or_, kinds)
    members = get_args(union) if get_origin(union) in (Union, UnionType) else ()
    if len(set(map(repr, members)) - {repr(type(None))}) < 2:
        return union
    names = [kind.__name__ if isinstance(kind, type) else repr(kind) for kind in members]
    names = [repr(kind) if names.count(name) > 1 else name for kind, name in zip(members, names, strict=True)]
    whole, parts = Key("answer", union), {name: Key("answer", kind) for name, kind in zip(names, members, strict=True)}

    def dump(value: Any, handler: Any) -> Any:
        for name, key in [(None, whole), *parts.items()]:
            with suppress(InvalidState):
                if key.decode(plain := key.encode(value, None), None) == value:
                    return plain if name is None else {"_type": name, "value": plain}
        return handler(value)

    def load(value: Any, handler: Any, info: ValidationInfo) -> Any:
        if info.mode == "python":
            return handler(value)
        is_tagged = isinstance(value, dict) and value.keys() == {"_type", "value"} and value["_type"] in names
        try:
            return parts[value["_type"]].parse(value["value"]) if is_tagged else whole.parse(value)
        except InvalidState:
            return handler(value)  # for pydantic's own account of it

    return Annotated[union, WrapValidator(load), WrapSerializer(dump, when_used="json")]


@dataclass(frozen=True)
class Validated:
    """An argument that has been through its tool's validators."""

    value: Any


def parameter(kind: Any) -> Any:
    """The type of a review's key for a tool's parameter. It holds what the tool gets, so validators do not run again.

    They do check a reviewer's value, and may tidy it. One that converts it, as from dollars to cents, leaves it alone.
    """
    if not _has_validators(kind):
        return kind
    key = Key("argument", kind)

    def check(value: Any, handler: Any, info: ValidationInfo) -> Any:
        if isinstance(value, Validated) or info.mode == "json":
            return handler(value.value if isinstance(value, Validated) else value)
        value = handler(value)
        try:
            (once,) = key.adapter.validate_python((value,))
        except (TypeError, AttributeError):  # It expects what the model writes, such as text to parse.
            return value
        with suppress(ValidationError, TypeError, AttributeError):
            if key.adapter.validate_python((once,)) == (once,):
                return once
        return value

    return Annotated[_bare(kind), WrapValidator(check)]


def argument(key: Key, plain: Any) -> Any:
    """What to give a key of that type."""
    return Validated(key.parse(plain)) if _has_validators(key.annotation) else key.parse(plain)


def _has_validators(kind: Any) -> bool:
    return isinstance(kind, _VALIDATORS) or any(map(_has_validators, get_args(kind)))


def _bare(kind: Any) -> Any:
    """Also without its constraints, which may hold only before a validator."""
    origin, parts = get_origin(kind), get_args(kind)
    if not _has_validators(kind):
        return kind
    if origin is Annotated:
        return _bare(parts[0])
    return (Union if origin is UnionType else origin)[tuple(map(_bare, parts))]
