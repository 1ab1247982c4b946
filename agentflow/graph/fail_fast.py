"""Validators that stop at a collection's first bad item. pydantic's own build an error for each of a million."""

from typing import Any

from pydantic_core import SchemaValidator

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "deque", "dict", "ordered-dict", "counter", "frozendict")
_HOLD_SCHEMAS = ("schema", "choices", "steps", "definitions", "fields")


def validator(schema: Any, config: Any) -> SchemaValidator:
    """Accepts exactly what the core schema does."""
    schema = _marked(schema)
    try:
        return SchemaValidator(schema, config, _use_prebuilt=False)  # or a model's fields would keep their own way
    except TypeError:  # pydantic 2.12 has no such argument
        return SchemaValidator(schema, config)


def _marked(part: Any) -> Any:
    """A copy, since a model's schema is shared with the host's own use of it."""
    if type(part) in (list, tuple):
        return type(part)(map(_marked, part))
    if not isinstance(part, dict):
        return part
    if not isinstance(kind := part.get("type"), str):  # fields or choices by name, or a named tuple's parameter
        return {name: _marked(one) for name, one in part.items()}
    copy = {name: _marked(one) if name.endswith(_HOLD_SCHEMAS) else one for name, one in part.items()}
    return {**copy, "fail_fast": True} if kind in _COLLECTIONS else copy
