"""Finds what a value loses on its way through JSON, and puts it back.

Details are a tree in the value's own shape. Each node may have:

    type     The class, where an equal value of another came back. With `json`, the value is built anew from that.
    zone     A zone's key.            name   A fixed offset's name.        fold   1, in the hour that autumn repeats.
    set      A model's set fields.    maxlen A deque's bound.              factory  A defaultdict's.
    row      Where a `Ref`'s row is, if not in its model's own table and database.
    hidden   That it is a private attribute or the like, which the value's JSON does not hold at all.
    carried  The details of a plain value that was itself stored.
    parts    The details of each part, by its label.
    item     On the plain item of a set or mapping: its label, and the details of its key.

Details outlive the code that wrote them, so those that no longer apply are passed over.
"""

import dataclasses
import inspect
import sys
import warnings
from collections import defaultdict, deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from copy import copy
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from functools import cache
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from django.core.files import File as DjangoFile
from django.db.models import Model
from pydantic import BaseModel, TypeAdapter

from agentflow.graph import annotations, parts
from agentflow.graph.file import File
from agentflow.graph.plain import Carrier, Details, can_carry, carrying, dumps, spelling
from agentflow.graph.schemas import is_masked

_SIMPLE = frozenset({str, int, bool, type(None), bytes, UUID, date, timedelta})
_DATA = (str, bytes, int, float, Decimal, list, tuple, dict, set, frozenset, Enum)
_ABSENT = object()

Members = Collection[str] | None
"""The kinds that a key's unions choose between. None within a hidden part, where no type is declared."""


class Changed(Exception):
    """A part would not come back equal. It names types and fields, and never a value."""

    def __init__(self, why: str) -> None:
        super().__init__(why)
        self.why, self.fields = why, list[str]()

    def __str__(self) -> str:
        return f"{'.'.join(self.fields)}: {self.why}" if self.fields else self.why


def between(given: Any, back: Any, members: Members) -> Details:
    """What `back` lacks of `given`."""
    kind = type(given)
    if kind is type(back):
        if (kind in _SIMPLE and given == back) or (kind is Decimal and str(given) == str(back)):
            return {}
        if kind in (list, dict, tuple, float) and (spelt := spelling(given)) and spelt == spelling(back):
            return {}
    if isinstance(given, Model) and isinstance(back, Model):
        return _of_row(given, back)
    if isinstance(given, DjangoFile | File) and isinstance(back, File):
        return {}
    if isinstance(given, Carrier):
        return {**between(kind.__bases__[1](given), back, members), "carried": given.details}
    if kind is not type(back):
        return _of_type(given, back, members)
    return _of_same_type(given, back, members)


def _of_same_type(given: Any, back: Any, members: Members) -> Details:
    if isinstance(given, datetime | time):
        return _of_clock(given, back)
    if (ours := parts.of(given)) is None:
        if not (given == back or (given != given and back != back)):
            raise _changed(given, back)
        return _anew(given) if isinstance(given, Decimal) and str(given) != str(back) else {}
    found = _own(given, back)
    theirs, inner, is_equal = parts.of(back) or {}, {}, None
    for label in {**ours, **theirs}:
        try:
            if lacking := _of_part(given, label, ours.get(label, _ABSENT), theirs.get(label, _ABSENT), members):
                inner[str(label)] = lacking
        except Changed as error:
            is_equal = members is not None and bool(given == back) if is_equal is None else is_equal
            if not is_equal:  # a class's own idea of equality was enough for format 1
                error.fields[:0] = [label] if parts.is_field(given, label) or parts.is_hidden(given, label) else []
                raise
    return {**found, "parts": inner} if inner else found


def _of_part(whole: Any, label: Any, given: Any, back: Any, members: Members) -> Details:
    try:
        if given is _ABSENT or back is _ABSENT:
            raise _unmatched(whole)
        return between(given, back, members)
    except Changed:
        if not parts.is_hidden(whole, label):
            if members is None and back is not _ABSENT:
                return _of_hidden(given, back)
            raise
    try:
        return _of_hidden(given, back)
    except Changed:  # format 1 took such a value, and it is mostly a client or a cache
        what = f"{type(whole).__name__}.{label} holds a {type(given).__name__} that cannot be stored"
        warnings.warn(f"{what}, so it comes back as a new instance has it.", RuntimeWarning, stacklevel=1)
        return {}


def _own(given: Any, back: Any) -> Details:
    if isinstance(given, BaseModel) and given.model_fields_set != back.model_fields_set:
        return {"set": sorted(given.model_fields_set)}
    if isinstance(given, deque) and given.maxlen != back.maxlen:
        return {"maxlen": given.maxlen}
    if isinstance(given, defaultdict) and given.default_factory is not back.default_factory:
        path = _path(given.default_factory)
        return {"factory": path} if _factory(path) or given.default_factory is None else {}
    return {}


def _of_row(given: Model, back: Model) -> Details:
    if not isinstance(given, type(back)):
        raise _changed(given, back)
    place = annotations.place_of(given, type(back))
    return {"row": place} if place else {}


def _of_clock(given: Any, back: Any) -> Details:
    zone, found = given.tzinfo, dict[str, Any]({"fold": 1} if given.fold else {})
    if isinstance(zone, ZoneInfo) and zone.key:
        found["zone"] = zone.key
    elif isinstance(zone, timezone) and zone.tzname(None) != timezone(zone.utcoffset(None)).tzname(None):
        found["name"] = zone.tzname(None)
    again = _on_clock(back, found)
    # Python finds no time in the hour that autumn repeats equal to one in another zone.
    if again.isoformat() != given.isoformat() and again != given:
        raise _changed(given, back)
    return found


def _of_type(given: Any, back: Any, members: Members) -> Details:
    """Where the declared type merely validates a value, as `float` does 1, that type stands."""
    kind = type(given)
    if not (parts.is_alike(given, back) or given == back):
        raise _changed(given, back)
    is_meant = isinstance(given, type(back) | Enum) or isinstance(back, Enum) or members is None
    if (is_meant or kind.__name__.lower() in (members or ())) and (path := _path(kind)):
        for found in ({"type": path}, _anew(given)):
            again = _retyped(back, found)
            if type(again) is kind and (not isinstance(given, Decimal) or str(again) == str(given)):
                return found | _of_same_type(given, again, members)
    if parts.is_alike(given, back):
        return between(parts.rebuilt(type(back), given), back, members)
    return _of_clock(given, back) if isinstance(given, datetime | time) else {}


def _of_hidden(given: Any, back: Any) -> Details:
    """For a private attribute, or a field that equality ignores. It is written out in the details themselves."""
    if given is _ABSENT:
        return {}
    found = {**_anew(given), "hidden": True}
    with suppress(Changed):
        if "type" in found and type(again := _retyped(_ABSENT, found)) is type(given):
            return found | between(given, again, None)
    if type(given) is not type(back) or is_masked(type(given)):
        raise Changed(f"this {type(given).__name__} cannot be stored, and the class does not make it again")
    # Such as a client or a lock, which the class makes for itself.
    return {} if parts.of(given) is None else _of_same_type(given, back, None)


def _anew(given: Any) -> Details:
    try:
        kind: Any = type(given)
        path = _path(kind)
        return {"type": path, "json": _adapter(kind).dump_json((given,)).decode()} if path else {}
    except Exception:  # pydantic raises several unrelated classes for a type that it cannot handle
        return {}


def _changed(given: Any, back: Any) -> Changed:
    ours, theirs = type(given).__name__, type(back).__name__
    if is_masked(type(given)):
        return Changed(f"a {ours} is stored as stars, so it would be lost. Declare the key as Secret[str]")
    if type(given) is type(back):
        advice = "Check that its validators undo what is written for it, and that it has no exclude=True or init=False"
        return Changed(f"this {ours} would not come back equal. {advice}")
    why = f"a {ours} would come back from storage as a {theirs}"
    if isinstance(given, type(back)):
        return Changed(f"{why}, the class that is declared. Declare the subclass")
    if isinstance(back, BaseModel | Model | Enum) or dataclasses.is_dataclass(back):
        return Changed(f"{why}, which looks the same in JSON. Tell them apart, as with a Literal field in each")
    return Changed(f"{why}. Declare its exact type, with no Any or other member of a union that takes its JSON")


def _unmatched(given: Any) -> Changed:
    what = "keys" if isinstance(given, Mapping) else "parts"
    return Changed(f"this {type(given).__name__} would come back from storage with other {what}. Declare their types")


def restored(value: Any, found: Details) -> Any:
    """A value that has just been read, with its details. It may be changed in place."""
    if "type" in found:
        value = _retyped(value, found)
    if isinstance(value, datetime | time):
        return _on_clock(value, found)
    if "row" in found and isinstance(value, Model):
        return annotations.placed(value, found["row"])
    if inner := found.get("parts"):
        have = {str(label): (label, part) for label, part in (parts.of(value) or {}).items()}
        changed = {}
        for name, one in inner.items():
            label, part = have.get(name, (name, _ABSENT))
            is_wanted = name in have or (one.get("hidden") and parts.is_hidden(value, name))
            if is_wanted and (part := restored(part, one)) is not _ABSENT:
                changed[label] = part
        value = parts.replaced(value, changed) if changed else value
    if "set" in found and isinstance(value, BaseModel):
        known = {*type(value).model_fields, *(value.model_extra or ())}
        value = copy(value)
        object.__setattr__(value, "__pydantic_fields_set__", known.intersection(found["set"]))
    if "maxlen" in found and isinstance(value, deque) and len(value) <= (found["maxlen"] or len(value)):
        value = deque(value, found["maxlen"])
    if "factory" in found and isinstance(value, defaultdict):
        value.default_factory = _factory(found["factory"])
    return carrying(value, found["carried"]) if "carried" in found and can_carry(value) else value


def _on_clock(value: Any, found: Details) -> Any:
    offset, fold = value.utcoffset(), found.get("fold", 0)
    if "zone" not in found:
        named = "name" in found and offset is not None
        return value.replace(fold=fold, tzinfo=timezone(offset, found["name"]) if named else value.tzinfo)
    zone = ZoneInfo(found["zone"])
    local = value.replace(fold=fold, tzinfo=zone)
    if isinstance(value, time):
        return local if offset is None else value
    if offset is None:
        return value
    # JSON drops an offset's seconds. A greater difference means that the zone's rules have changed: the moment stands.
    return local if abs(local.utcoffset() - offset) < timedelta(minutes=1) else value.astimezone(zone)


def _retyped(value: Any, found: Details) -> Any:
    try:
        kind = _named(found["type"])
        if "json" in found:
            [again] = _adapter(kind).validate_json(found["json"])
        else:
            again = parts.rebuilt(kind, value) if issubclass(kind, _DATA) else value
    except Exception:  # the class has gone, or no longer takes it
        return value
    return again if found.get("hidden") or parts.is_alike(again, value) or again == value else value


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(tuple[kind], config=annotations.CONFIG)


_UNIMPORTABLE: dict[str, Any] = {"builtins:NoneType": type(None)}


def _path(kind: Any) -> str | None:
    """A name by which any process finds this class."""
    path = f"{getattr(kind, '__module__', '')}:{getattr(kind, '__qualname__', '')}"
    return path if _named(path) is kind else None


def _named(path: str | None) -> Any:
    """A class that this process has already loaded. Stored text must never import a module, or choose a function."""
    module, _, names = (path or "").partition(":")
    found: Any = sys.modules.get(module)
    for name in names.split("."):
        found = inspect.getattr_static(found, name, None)
    return found if isinstance(found, type) else _UNIMPORTABLE.get(path or "")


def _factory(path: str | None) -> Any:
    kind = _named(path)
    return kind if kind and (issubclass(kind, (*_DATA, deque, BaseModel)) or dataclasses.is_dataclass(kind)) else None


def attached(plain: Any, value: Any, found: Details) -> Any:
    """Gives each item of a collection its own details, so that they go along when it is appended or mapped over."""
    inner, labels = dict(found.get("parts", {})), parts.by_item(value)
    if inner and isinstance(plain, list | dict) and labels and len(labels) == len(plain):
        is_positional = isinstance(value, list | tuple | deque)
        for step, own in zip(list(plain) if isinstance(plain, dict) else range(len(plain)), labels, strict=True):
            if can_carry(plain[step]) and (taken := {label: inner.pop(label) for label in own if label in inner}):
                own_details = taken.pop(own[0], {})
                place = {} if is_positional else {"item": {"at": own[0], "beside": taken}}
                plain[step] = carrying(plain[step], own_details | place)
    rest = {name: one for name, one in {**found, "parts": inner}.items() if name != "parts" or one}
    return carrying(plain, rest) if rest and can_carry(plain) else plain


def gathered(plain: Any) -> Details:
    """The reverse of `attached`."""
    if type(plain) in _SIMPLE:
        return {}
    found = _carried_by(plain)
    items = plain.values() if isinstance(plain, dict) else plain if isinstance(plain, list) else ()
    if not any(issubclass(kind, Carrier) for kind in set(map(type, items))):
        return found
    inner = dict(found.get("parts", {}))
    for index, item in enumerate(items):
        if isinstance(item, Carrier):
            place = item.details.get("item", {})
            inner |= {place.get("at", str(index)): _carried_by(item), **place.get("beside", {})}
    return {**found, "parts": {label: one for label, one in inner.items() if one}}


def _carried_by(plain: Any) -> Details:
    return {name: one for name, one in plain.details.items() if name != "item"} if isinstance(plain, Carrier) else {}


def rows_in(found: Details) -> list[Any]:
    """Those that say which row a key means."""
    inner = [[label, rows] for label, one in found.get("parts", {}).items() if (rows := rows_in(one))]
    return [found["row"]] if "row" in found else sorted(inner, key=dumps)


def rows_elsewhere(value: Any) -> int:
    """How many of a value's rows are in another database than their usual one. They must not have been loaded."""
    if isinstance(value, Model):
        return int(bool(value._state.db))
    return sum(map(rows_elsewhere, (parts.of(value) or {}).values()))


def inherited(old: Any, found: Details, new: Any) -> Details:
    """The details of `old` that still hold for `new`, which came as JSON from someone who was shown `old`."""
    ours, theirs = parts.of(old), parts.of(new)
    if isinstance(old, Model):
        return found if isinstance(new, Model) and annotations.is_key_of(new, old) else {}
    if isinstance(old, datetime) and isinstance(new, datetime) and old.tzinfo and new.tzinfo:
        return found if old.timestamp() == new.timestamp() else {}
    if ours is None or theirs is None:
        return found if old == new else {}
    if type(old) is not type(new) and not parts.is_alike(old, new):
        return {}
    kept, inner = {name: one for name, one in found.items() if name not in ("parts", "json")}, found.get("parts", {})
    if "set" in kept:
        altered = (name for name in new.model_fields_set if parts.label(ours.get(name)) != parts.label(theirs[name]))
        kept["set"] = sorted(new.model_fields_set & {*kept["set"], *altered})
    kept["parts"] = {label: one for label, one in inner.items() if one.get("hidden")}
    for label, former in parts.paired(old, ours, theirs).items():
        if (one := inner.get(str(former))) and not one.get("hidden"):
            kept["parts"][str(label)] = inherited(ours[former], one, theirs[label])
    return kept
