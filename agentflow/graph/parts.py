"""Takes apart, and puts together, the kinds of value that hold others.

A part's label is its position in a sequence, its name in a model or dataclass, and its JSON in a set. A mapping's entry
is two parts, its value and its key, and both are labelled after the key.
"""

import dataclasses
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping
from copy import copy
from enum import Enum
from typing import Any

from django.db.models import Model
from django.utils.functional import Promise
from pydantic import BaseModel
from pydantic_core import to_json

from agentflow.graph.file import File
from agentflow.graph.plain import spelling

_SEQUENCES, _SETS = (list, tuple, deque), (set, frozenset)


def of(value: Any) -> dict[Any, Any] | None:
    """Its parts by label, or None if it is not of a kind that has any."""
    if isinstance(value, Enum | File):
        return None
    if isinstance(value, _SEQUENCES):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        found = {}
        for name, (key, part) in zip(_labels(value), value.items(), strict=True):
            found[f"={name}"] = part
            found[f"#{name}"] = key
        return found
    if isinstance(value, _SETS):
        return dict(zip(_labels(value), value, strict=True))
    if isinstance(value, BaseModel):
        fields = {name: part for name, part in vars(value).items() if name in type(value).__pydantic_fields__}
        return {**fields, **(value.__pydantic_extra__ or {}), **(value.__pydantic_private__ or {})}
    if _is_dataclass(value):
        return {one.name: getattr(value, one.name) for one in dataclasses.fields(value) if hasattr(value, one.name)}
    return None


def label(value: Any) -> str:
    """The same in every process, and with or without the value's details."""
    if isinstance(value, _SETS):
        return str(sorted(map(label, value)))
    if isinstance(value, Model):
        return str(value.pk)
    try:
        return to_json(value, inf_nan_mode="constants", bytes_mode="base64", fallback=_key_or_type).decode()
    except ValueError:
        return type(value).__name__


def _labels(values: Iterable[Any]) -> Iterator[str]:
    """No two are alike, even where only a key's own serializer tells the values apart."""
    seen: dict[str, int] = {}
    for name in map(label, values):
        seen[name] = count = seen.get(name, 0) + 1
        yield name if count == 1 else f"{name} {count}"


def _key_or_type(value: Any) -> Any:
    return value.pk if isinstance(value, Model) else type(value).__name__


def by_item(value: Any) -> list[list[str]]:
    """For a collection: the labels of each item's parts, in the order of its JSON."""
    if isinstance(value, Mapping):
        return [[f"={name}", f"#{name}"] for name in _labels(value)]
    return [[str(name)] for name in of(value) or ()] if isinstance(value, _SEQUENCES + _SETS) else []


def paired(old: Any, ours: dict[Any, Any], theirs: dict[Any, Any]) -> dict[Any, Any]:
    """For each part of an edited value, the label that it had. A sequence's items may have moved."""
    if not isinstance(old, _SEQUENCES):
        return {name: name for name in theirs if name in ours}
    places: dict[str, deque[int]] = {}
    for index, part in ours.items():
        places.setdefault(label(part), deque()).append(index)
    moved = {index: left.popleft() for index, part in theirs.items() if (left := places.get(label(part)))}
    edited = sorted(theirs.keys() - moved.keys()), sorted(ours.keys() - set(moved.values()))
    return moved | dict(zip(*edited, strict=False))


def is_field(value: Any, name: Any) -> bool:
    """Whether the code, and not the data, chose this label."""
    return name in type(value).__pydantic_fields__ if isinstance(value, BaseModel) else _is_dataclass(value)


def is_hidden(value: Any, name: Any) -> bool:
    """Whether it is a private attribute, or a field that a dataclass does not compare."""
    if isinstance(value, BaseModel):
        return name in value.__private_attributes__
    return _is_dataclass(value) and any(one.name == name and not one.compare for one in dataclasses.fields(value))


def is_alike(one: Any, other: Any) -> bool:
    """Whether they are collections that Python compares by their parts alone."""
    return any(isinstance(one, kind) and isinstance(other, kind) for kind in (list, tuple, dict, _SETS))


def replaced(value: Any, changed: dict[Any, Any]) -> Any:
    """A copy with some other parts. It runs none of a model's or dataclass's code."""
    if isinstance(value, BaseModel) or _is_dataclass(value):
        value = copy(value)
        for name, part in changed.items():
            if isinstance(value, BaseModel) and not is_field(value, name):
                held: Any = value.__pydantic_private__ if is_hidden(value, name) else value.__pydantic_extra__
                held[name] = part
            else:
                object.__setattr__(value, name, part)
        return value
    new = list({**(of(value) or {}), **changed}.values())
    if isinstance(value, dict):
        value = copy(value)
        value.clear()
        for key, part in zip(new[1::2], new[::2], strict=True):
            value[key] = part
        return value
    if isinstance(value, Mapping):
        return dict(zip(new[1::2], new[::2], strict=True))
    return deque(new, value.maxlen) if isinstance(value, deque) else rebuilt(type(value), new)


def rebuilt(kind: Any, value: Any) -> Any:
    """The same content in another class."""
    value = value.value if isinstance(value, Enum) else value
    if issubclass(kind, tuple):
        return tuple.__new__(kind, value)  # a named tuple takes its items one by one
    if issubclass(kind, dict):
        made = kind()  # a defaultdict takes a factory first
        for key, part in value.items():
            (OrderedDict if isinstance(made, OrderedDict) else dict).__setitem__(made, key, part)
        return made
    return kind(value)


def spoken(value: Any) -> Any:
    """With each lazy text as a `str`, in the active language. The very same object if it has none."""
    if isinstance(value, Promise):
        return str(value)
    if spelling(value) is not None:
        return value
    if isinstance(value, dict) and any(isinstance(key, Promise) for key in value):
        value = {spoken(key): part for key, part in value.items()}
    if isinstance(value, _SETS) and any(isinstance(part, Promise) for part in value):
        value = type(value)(map(spoken, value))
    changed = {name: new for name, part in (of(value) or {}).items() if (new := spoken(part)) is not part}
    return replaced(value, changed) if changed else value


def _is_dataclass(value: Any) -> bool:
    return hasattr(type(value), "__dataclass_fields__")
