import dataclasses
import enum
import math
import sys
import typing
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any, Literal, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict, Field, SecretStr

from agentflow import InvalidGraph, InvalidState, runs
from tests.support.kit import flow, node


class Colour(enum.Enum):
    RED = "red"


class Line(BaseModel):
    price: Decimal
    unit_name: str = Field("each", alias="unitName")


class Discounted(Line):
    percent: int = 5


class Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    count: int


class Reading(BaseModel):
    value: float


@dataclasses.dataclass
class Point:
    x: float
    on: date


def holding(annotation, *nodes):
    return flow(*nodes or [node("step", lambda: None)], state=TypedDict("One", {"value": annotation}, total=False))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, "a\x00b\r\n\ufeff\U0001f600"),
        (int, 10**60),
        (float, math.nan),
        (float, -math.inf),
        (float, -0.0),
        (Decimal, Decimal("1.10")),
        (Decimal, Decimal("12345678901234567890.123456789012345678901")),
        (bytes, b"\xff\x00"),
        (bool, False),
        (int | None, None),
        (int | str, "1"),
        (date, date(2024, 2, 29)),
        (time, time(1, 2, 3, 4)),
        (timedelta, timedelta(days=-1, microseconds=1)),
        (datetime, datetime(2024, 1, 1, 1, 2, 3, 4)),
        (UUID, UUID(int=5)),
        (Colour, Colour.RED),
        (Literal["a", 1], 1),
        (tuple[int, str], (1, "a")),
        (frozenset[int], frozenset({1})),
        (dict[int, Decimal], {2: Decimal(1), 1: Decimal(2)}),
        (dict[str, Any], {"z": 1, "a": [None, 1.0, {"\x00": math.inf}], "m": 10**30}),
        (list[Line], [Line(price=Decimal("0.10"), unitName="kg")]),
        (Strict, Strict(count=1)),
        (Reading, Reading(value=1.5)),
        (Point, Point(math.nan, date(2024, 1, 1))),
    ],
    ids=ascii,
)
def test_a_value_is_the_same_after_a_pause(db, annotation, value):
    seen = []
    graph = holding(annotation, node("write", lambda: {"value": value}), node("read", lambda value: seen.append(value)))
    runs.invoke(graph)
    run = runs.advance(runs.resume(runs.invoke(graph, pause_before=["read"])))
    assert [repr(one) for one in (*seen, run.state["value"])] == [repr(value)] * 3


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (int, "many"),
        (int, 1.5),
        (int, None),
        (str, 5),
        (str, "\ud800"),
        (dict[str, Any], {"price": Decimal(1)}),
        (dict[str, Any], {"pair": (1, 2)}),
        (dict[str, Any], {"\ud800": 1}),
        (Any, {1: "a"}),
        (Any, object()),
        (Any, datetime(2024, 1, 1, tzinfo=UTC)),
        (Line, Discounted(price=Decimal(1))),
        (Strict, {"count": "1"}),
        (Strict, {"count": 1, "more": 2}),
        (SecretStr | None, SecretStr("hunter2")),
        (Annotated[int, Field(gt=0)], 0),
    ],
    ids=lambda value: ascii(value)[:18],
)
def test_a_value_that_would_not_come_back_is_refused_by_its_key(db, annotation, value):
    with pytest.raises(InvalidState, match="'value'"):
        runs.start(holding(annotation), {"value": value})


def test_a_value_that_holds_itself_or_is_endlessly_deep_is_refused(db):
    loop, deep = [], []
    loop.append(loop)
    for _ in range(5000):
        deep = [deep]
    for value in (loop, deep):
        with pytest.raises(InvalidState, match="'value'"):
            runs.start(holding(Any), {"value": value})


def test_a_huge_integer_survives_or_is_refused_by_its_key(db):
    try:
        run = runs.invoke(holding(int), {"value": 10**5000})
    except InvalidState as error:
        assert "'value'" in str(error)
    else:
        assert run.state["value"] == 10**5000


@pytest.mark.parametrize("zone", [UTC, timezone(timedelta(hours=5, minutes=45)), ZoneInfo("Europe/Paris")])
def test_an_aware_datetime_keeps_its_moment_and_offset(db, zone):
    moment = datetime(2024, 7, 1, 12, tzinfo=zone)
    assert runs.invoke(holding(datetime), {"value": moment}).state["value"].isoformat() == moment.isoformat()


def test_a_datetime_in_the_repeated_hour_of_autumn_is_stored(db):
    moment = datetime(2024, 10, 27, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris"))
    assert runs.invoke(holding(datetime), {"value": moment}).state["value"].isoformat() == moment.isoformat()


def test_validation_is_lax(db):
    assert runs.invoke(holding(Decimal), {"value": "7.50"}).state == {"value": Decimal("7.50")}
    assert runs.invoke(holding(Line), {"value": {"price": 2}}).state == {"value": Line(price=Decimal(2))}


def test_an_error_does_not_repeat_the_value(db):
    with pytest.raises(InvalidState) as caught:
        runs.start(holding(int), {"value": "hunter2"})
    assert "hunter2" not in str(caught.value)


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="later versions accept it")
def test_a_nested_typeddict_from_typing_says_where_to_import_it():
    with pytest.raises(InvalidGraph, match="typing_extensions"):
        holding(typing.TypedDict("Inner", {"a": int}))
