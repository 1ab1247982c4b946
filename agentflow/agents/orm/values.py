"""The kinds of value that fields hold, and how a model's JSON becomes one."""

from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias
from uuid import UUID

import pydantic
from django.conf import settings
from django.db import models
from django.utils import timezone

from agentflow.agents.orm.query import InvalidQuery

if TYPE_CHECKING:
    Field: TypeAlias = models.Field[Any, Any]
else:
    Field = models.Field

# In order: a DateTimeField is also a DateField.
_KINDS: list[tuple[Any, str, Any]] = [
    (models.BooleanField, "boolean", bool),
    (models.IntegerField, "integer", Annotated[int, pydantic.Field(ge=-(2**63), lt=2**63)]),
    (models.DecimalField, "decimal", Annotated[Decimal, pydantic.Field(max_digits=100)]),
    (models.FloatField, "float", pydantic.FiniteFloat),
    (models.DateTimeField, "datetime", datetime),
    (models.DateField, "date", date),
    (models.TimeField, "time", time),
    (models.DurationField, "duration", timedelta),
    (models.UUIDField, "uuid", UUID),
    (models.CharField | models.TextField, "text", Annotated[str, pydantic.Field(pattern=r"^[^\x00]*$")]),
]
_READERS = {kind: pydantic.TypeAdapter(annotation) for _, kind, annotation in _KINDS}

NUMBERS = frozenset({"integer", "decimal", "float"})
DATES = frozenset({"date", "datetime"})
ORDERED = NUMBERS | DATES | {"time", "duration", "text"}
COMPARABLE = frozenset(_READERS)


def kind_of(field: Field) -> str:
    return next((kind for field_class, kind, _ in _KINDS if isinstance(field, field_class)), "other")


def choices_of(field: Field) -> list[Any]:
    return [value for value, _ in field.flatchoices]


def is_day(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        date.fromisoformat(value)
        return True
    return False


def read_value(name: str, field: Field, value: Any) -> Any:
    """The typed value to compare `field` with. Nothing is rounded or guessed."""
    kind = kind_of(field)
    refusal = InvalidQuery(f"{value!r} is not a valid {kind} for `{name}`.")
    # Pydantic would read true as 1, and the year 2024 as a number of seconds after 1970.
    if isinstance(value, bool) and kind != "boolean":
        raise refusal
    if kind in DATES and "-" not in str(value)[1:]:
        raise refusal
    try:
        typed = _READERS[kind].validate_python(str(value) if kind == "text" else value)
    except pydantic.ValidationError:
        raise refusal from None
    if isinstance(typed, datetime) and timezone.is_aware(typed) != settings.USE_TZ:
        return timezone.make_aware(typed) if settings.USE_TZ else timezone.make_naive(typed)
    return typed
