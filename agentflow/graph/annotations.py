"""What a state key's annotation can say beyond its type."""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias, TypeVar

from django.apps import apps
from django.core.exceptions import ValidationError
from django.db import router
from django.db.models import CompositePrimaryKey, Model
from pydantic import ConfigDict
from pydantic_core import core_schema, to_jsonable_python

T = TypeVar("T")

CONFIG = ConfigDict(ser_json_inf_nan="constants", ser_json_bytes="base64", val_json_bytes="base64")
_STANDS_FOR = "_agentflow_child"


def append(old: list[T], new: list[T]) -> list[T]:
    """The reducer for a list that grows: an update is a list of items to add."""
    return [*old, *new]


Table = tuple[type[Model], str | None]
"""A model, and a database if it is not the one that the model is written to."""


@dataclass
class Rows:
    """Validation context: notes the rows and files that a value refers to, then supplies the rows once loaded."""

    wanted: list[Model] = field(default_factory=list)
    """An instance that holds only its key, for each time that a `Ref` was met."""
    found: Mapping[tuple[type[Model], Any], list[Model]] | None = None
    """By the declared model and key: the row for each of those times, last first."""
    files: dict[str, Any] = field(default_factory=dict)
    offered: Mapping[str, Mapping[str, Any]] | None = None
    """For JSON from outside: the only files that it may name, under "id" or "upload"."""


class RefMarker:
    """Teaches pydantic to store a model instance as its primary key."""

    def __get_pydantic_core_schema__(self, model: Any, handler: Any) -> core_schema.CoreSchema:
        if not (isinstance(model, type) and issubclass(model, Model)):
            raise TypeError(f"Ref[...] takes a Django model class, not {model!r}")

        def validate(value: Any, info: core_schema.ValidationInfo) -> Model:
            pk = _primary_key(model, value)
            rows = info.context if isinstance(info.context, Rows) else None
            if rows and rows.found is not None:
                left = rows.found[model, pk]
                return left.pop() if len(left) > 1 else left[0]
            row = value if isinstance(value, model) else model(pk=pk)
            if rows:
                rows.wanted.append(row)
            return row

        return core_schema.with_info_plain_validator_function(
            validate,
            serialization=core_schema.plain_serializer_function_ser_schema(lambda row: _primary_key(model, row)),
            metadata={"pydantic_js_functions": [lambda *_: _json_schema(model)]},
        )


def place_of(row: Model, declared: type[Model]) -> dict[str, Any]:
    """What it takes to find this very row again, besides the declared model and its key."""
    place: dict[str, Any] = {}
    if type(row) is not declared:
        place |= {"model": row._meta.label, "pk": to_jsonable_python(row.pk)}
    if (database := row._state.db) and not _is_usual(row, database):
        place["db"] = database
    return place


def _is_usual(row: Model, database: str) -> bool:
    """A replica's row stands for the primary's. It is one if the routers write it there, and take the two as one."""
    model = type(row)
    if database == (usual := router.db_for_write(model)):
        return True
    if router.db_for_write(model, instance=row) != usual:
        return False
    twin = copy(row)
    twin._state.db = usual
    return database == router.db_for_read(model) or bool(router.allow_relation(row, twin))


def placed(row: Model, place: Mapping[str, Any]) -> Model:
    """Tells an instance that holds only its key where its row is. A loaded one is already the right one."""
    if not row._state.adding:
        return row
    row._state.db = place.get("db")
    try:
        model = apps.get_model(place["model"]) if "model" in place else type(row)
    except LookupError:
        return row
    if model is type(row) or not issubclass(model, type(row)):
        return row
    child = model(pk=_primary_key(model, place["pk"]))
    for one in row._meta.pk_fields:
        setattr(child, one.attname, getattr(row, one.attname))
    child._state.db = row._state.db
    vars(row)[_STANDS_FOR] = child
    return child


def meant(wanted: Model) -> tuple[Table, Any]:
    """Where to look for one of `Rows.wanted`, and for which key."""
    row = vars(wanted).get(_STANDS_FOR, wanted)
    return (type(row), row._state.db), row.pk


def is_key_of(key: Model, row: Model) -> bool:
    return isinstance(row, type(key)) and _key_in(type(key), row) == key.pk


def _key_in(model: type[Model], row: Model) -> Any:
    """A child in another table may have a primary key of its own."""
    return getattr(row, model._meta.pk.attname)


def _primary_key(model: type[Model], value: Any) -> Any:
    if isinstance(value, model):
        if any(getattr(value, column.attname) is None for column in model._meta.pk_fields):
            raise ValueError(f"this {model._meta.label} has no primary key: save it first")
        value = _key_in(model, value)
    elif not isinstance(model._meta.pk, CompositePrimaryKey):
        _check_scalar(model, value)
    if not isinstance(model._meta.pk, CompositePrimaryKey):
        return _key_part(model, model._meta.pk, value)
    fields = model._meta.pk_fields
    if not isinstance(value, list | tuple) or len(value) != len(fields):
        raise ValueError(f"expected a {model._meta.label} or the {len(fields)} parts of its primary key")
    for part in value:
        _check_scalar(model, part)
    return tuple(_key_part(model, one, part) for one, part in zip(fields, value, strict=True))


def _check_scalar(model: type[Model], value: Any) -> None:
    if value is None or isinstance(value, Model | bool | float | list | dict) or "\x00" in str(value):
        raise ValueError(f"expected a {model._meta.label} or its primary key, not {type(value).__name__}")


def _key_part(model: type[Model], column: Any, value: Any) -> Any:
    try:
        pk = column.to_python(value)
    except ValidationError:
        raise ValueError(f"not a valid primary key of {model._meta.label}") from None
    if isinstance(pk, int) and not -(2**63) <= pk < 2**63:
        raise ValueError(f"not a valid primary key of {model._meta.label}")
    return pk


def _json_schema(model: type[Model]) -> dict[str, Any]:
    types = [{"type": _json_type(column)} for column in model._meta.pk_fields]
    if isinstance(model._meta.pk, CompositePrimaryKey):
        size = {"minItems": len(types), "maxItems": len(types)}
        return {"type": "array", "prefixItems": types, **size, "x-model-key": model._meta.label}
    return {**types[0], "x-model": model._meta.label}


def _json_type(column: Any) -> str:
    while column.is_relation:
        column = column.target_field
    return "integer" if column.get_internal_type().endswith(("AutoField", "IntegerField")) else "string"


class TransientMarker:
    """Marks a key that is never stored."""


Ref: TypeAlias = Annotated[T, RefMarker()]
"""`Ref[Order]` is stored as the primary key, and each step gets a freshly loaded instance."""

Transient: TypeAlias = Annotated[T, TransientMarker()]
"""`Transient[X]` is never stored, shown or copied, and lives only in the process that set it."""
