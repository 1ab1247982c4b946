"""What a state key's annotation can say beyond its type."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeAlias, TypeVar

from django.core.exceptions import ValidationError
from django.db.models import Model
from pydantic_core import core_schema

T = TypeVar("T")


def append(old: list[T], new: list[T]) -> list[T]:
    """The reducer for a list that grows: an update is a list of items to add."""
    return [*old, *new]


@dataclass
class Rows:
    """Validation context: notes the rows and files that a value refers to, then supplies the rows once loaded."""

    wanted: dict[type[Model], set[Any]] = field(default_factory=dict)
    found: Mapping[type[Model], Mapping[Any, Model]] | None = None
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
            rows = info.context
            if isinstance(rows, Rows):
                if rows.found is not None:
                    return rows.found[model][pk]
                rows.wanted.setdefault(model, set()).add(pk)
            return value if isinstance(value, model) else model(pk=pk)

        return core_schema.with_info_plain_validator_function(
            validate,
            serialization=core_schema.plain_serializer_function_ser_schema(lambda row: _primary_key(model, row)),
            metadata={"pydantic_js_functions": [lambda *_: _json_schema(model)]},
        )


def _primary_key(model: type[Model], value: Any) -> Any:
    name = model._meta.label
    if isinstance(value, model):
        if value.pk is None:
            raise ValueError(f"this {name} has no primary key: save it first")
        value = value.pk
    elif value is None or isinstance(value, Model | bool | float | list | dict) or "\x00" in str(value):
        raise ValueError(f"expected a {name} or its primary key, not {type(value).__name__}")
    try:
        pk = model._meta.pk.to_python(value)
    except ValidationError:
        raise ValueError(f"not a valid primary key of {name}") from None
    if isinstance(pk, int) and not -(2**63) <= pk < 2**63:
        raise ValueError(f"not a valid primary key of {name}")
    return pk


def _json_schema(model: type[Model]) -> dict[str, Any]:
    pk: Any = model._meta.pk
    while pk.is_relation:
        pk = pk.target_field
    is_number = pk.get_internal_type().endswith(("AutoField", "IntegerField"))
    return {"type": "integer" if is_number else "string", "x-model": model._meta.label}


class TransientMarker:
    """Marks a key that is never stored."""


Ref: TypeAlias = Annotated[T, RefMarker()]
"""`Ref[Order]` is stored as the primary key, and each step gets a freshly loaded instance."""

Transient: TypeAlias = Annotated[T, TransientMarker()]
"""`Transient[X]` is never stored, shown or copied, and lives only in the process that set it."""
