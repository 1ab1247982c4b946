"""Types whose values JSON does not describe in full, and a way to compare such values."""

import dataclasses
import enum
from collections import defaultdict, deque
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import AliasChoices, AliasPath, BaseModel, ConfigDict, Field, PrivateAttr
from typing_extensions import TypedDict

NEW_YORK = ZoneInfo("America/New_York")
EVE = datetime(2025, 3, 8, 9, tzinfo=NEW_YORK)  # the clocks go forward that night


class Status(enum.StrEnum):
    PAID = "paid"


class Level(enum.IntEnum):
    HIGH = 1


class Name(str):
    pass


class Patch(BaseModel):
    name: str | None = None
    email: str | None = None


class Aliased(BaseModel):
    out: int = Field(0, serialization_alias="Out")
    into: int = Field(0, validation_alias=AliasChoices("Into", AliasPath("nested", 0)))
    both: int = Field(0, alias="Both")


class Sample(BaseModel):
    reading: float = 0.0
    raw: bytes = b""
    taken: datetime | None = None


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")
    known: int = 0


class Frozen(BaseModel):
    model_config = ConfigDict(frozen=True)
    at: datetime
    note: str = ""


class Cached(BaseModel):
    _memo: Any = PrivateAttr(None)
    _unset: int


def cached(**private):
    made = Cached()
    for name, value in private.items():
        setattr(made, name, value)
    return made


@dataclasses.dataclass(frozen=True, slots=True)
class Visit:
    at: datetime
    status: Status | str
    tries: int = dataclasses.field(default=0, compare=False)


@dataclasses.dataclass
class Point:
    x: float
    on: date


class Slot(NamedTuple):
    at: datetime
    patch: Patch


class Booking(TypedDict):
    at: datetime
    amount: float | Decimal


def exactly(value):
    """Equal for two values only if no step could tell them apart, but by the class of a fixed offset."""
    kind = type(value)
    if isinstance(value, datetime | time):
        return kind, value.isoformat(), value.fold, getattr(value.tzinfo, "key", None)
    if isinstance(value, BaseModel):
        return kind, exactly(dict(value)), sorted(value.model_fields_set), exactly(value.__pydantic_private__)
    if dataclasses.is_dataclass(value):
        return kind, [exactly(getattr(value, field.name)) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        factory = value.default_factory if isinstance(value, defaultdict) else None
        return kind, factory, [(exactly(key), exactly(part)) for key, part in value.items()]
    if isinstance(value, set | frozenset):
        return kind, sorted(map(exactly, value), key=repr)
    if isinstance(value, list | tuple | deque):
        return kind, getattr(value, "maxlen", None), list(map(exactly, value))
    return kind, repr(value)
