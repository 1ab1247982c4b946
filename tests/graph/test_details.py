"""What JSON leaves out of a value is stored beside it, and shown to nobody."""

import math
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from django.utils.safestring import SafeString
from django.utils.translation import gettext_lazy, override
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, PrivateAttr, SecretStr, field_serializer
from pydantic_core import from_json

from agentflow import InvalidGraph, InvalidState
from agentflow.graph import details
from agentflow.graph.codec import Key
from agentflow.graph.plain import dumps, dumps_exact, has_details, loads
from tests.graph.test_codec import holding
from tests.graph.values import (
    EVE,
    NEW_YORK,
    Aliased,
    Booking,
    Cached,
    Frozen,
    Level,
    Name,
    Open,
    Patch,
    Point,
    Sample,
    Slot,
    Status,
    Visit,
    cached,
    exactly,
)
from tests.support.matrix import rounds

AUTUMN = datetime(2025, 11, 2, 1, 30, fold=1, tzinfo=NEW_YORK)


def through_storage(annotation, value):
    key = Key("value", annotation)
    text = dumps_exact({"value": key.encode(value, None)})
    assert "\x00" not in text
    assert dumps(from_json(text)) == dumps(loads(text))  # which is all that format 1 and a client see
    return key.decode(loads(text)["value"], None)


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (datetime, EVE),
        (datetime, AUTUMN),
        (datetime, datetime(2025, 1, 1, fold=1)),
        (datetime, datetime(1880, 1, 1, tzinfo=NEW_YORK)),
        (time, time(9, tzinfo=NEW_YORK)),
        (time, time(1, 30, fold=1)),
        (Patch, Patch(name="Ann")),
        (Patch, Patch(email=None)),
        (list[Patch | None], [Patch(), None, Patch(name="a", email="b")]),
        (Status | str, Status.PAID),
        (Status | str, "paid"),
        (str | Status, Status.PAID),
        (int | Level, Level.HIGH),
        (Level | int, 1),
        (list[int | float | bool], [1, 1.0, True]),
        (list[float | Decimal], [Decimal("1.50"), 1.5]),
        (list[int | Decimal], [Decimal("1"), 1]),
        (Decimal, Decimal("1E+2")),
        (set[int] | frozenset[int], frozenset({1})),
        (deque[int], deque([1, 2], maxlen=2)),
        (deque[datetime], deque([EVE], maxlen=5)),
        (set[datetime], {EVE, AUTUMN, datetime(2025, 1, 1, tzinfo=UTC)}),
        (frozenset[Frozen], frozenset({Frozen(at=EVE), Frozen(at=AUTUMN, note="")})),
        (dict[datetime, bool], {EVE: True}),
        (dict[datetime, Patch], {EVE: Patch(), AUTUMN: Patch(name="a")}),
        (dict[Status | str, int], {Status.PAID: 1, "other": 2}),
        (defaultdict[str, list[int]], defaultdict(list, a=[1])),
        (OrderedDict[str, datetime], OrderedDict(b=EVE, a=AUTUMN)),
        (Visit, Visit(EVE, Status.PAID, tries=3)),
        (Slot, Slot(EVE, Patch(name="a"))),
        (Booking, {"at": EVE, "amount": Decimal("2.50")}),
        (Open, Open(status=Status.PAID)),
        (Cached, cached(_memo={"at": EVE, "total": Decimal("1.0"), "pair": (1, 2)}, _unset=4)),
        (Cached, cached(_memo=Patch(name="a"))),
        (Aliased, Aliased(out=1, Into=2)),
        (Sample, Sample(reading=math.nan, raw=b"\xff\x00")),
        (Sample, Sample(reading=-math.inf, raw="é".encode())),
        (Any, SafeString("<b>")),
        (Any, Name("a")),
        (Any, {"a": [Status.PAID, Level.HIGH], Status.PAID: OrderedDict(z=1, a=2)}),
        (Any, [defaultdict(list, a=[1]), defaultdict(None), Counter("aab")]),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_value_comes_back_exactly(annotation, value):
    assert exactly(through_storage(annotation, value)) == exactly(value)


def test_a_day_is_added_on_the_clock_of_its_zone():
    assert (through_storage(datetime, EVE) + timedelta(days=1)).isoformat() == "2025-03-09T09:00:00-04:00"


def test_a_named_offset_keeps_its_name():
    moment = datetime(2025, 1, 1, tzinfo=timezone(timedelta(hours=-5), "EST"))
    assert through_storage(datetime, moment).tzname() == "EST"


@pytest.mark.parametrize(
    ("annotation", "value", "text"),
    [
        (datetime, EVE, '"2025-03-08T09:00:00-05:00"'),
        (Patch, Patch(name="a"), '{"name":"a","email":null}'),
        (Cached, cached(_memo="private"), "{}"),
        (Sample, Sample(raw=b"text"), '{"reading":0.0,"raw":"text","taken":null}'),
        (bytes, b"text", '"dGV4dA=="'),
    ],
)
def test_the_json_is_as_format_1_wrote_it(annotation, value, text):
    assert dumps(Key("value", annotation).encode(value, None)) == text


@pytest.mark.parametrize(
    ("annotation", "value"),
    [(datetime, datetime(2025, 1, 1, tzinfo=UTC)), (Patch, Patch(name="a", email="b")), (Any, {"a": [1.0]})],
)
def test_a_value_that_json_describes_has_no_details(annotation, value):
    assert not has_details(Key("value", annotation).encode(value, None))


def test_a_declared_type_that_validates_a_value_stands():
    assert exactly(through_storage(Point, Point(1, EVE.date())).x) == exactly(1.0)


def test_a_subclass_that_no_other_process_could_find_comes_back_as_its_base():
    class Local(dict):
        pass

    assert exactly(through_storage(Any, Local(a=Status.PAID))) == exactly({"a": Status.PAID})


def test_details_of_a_class_that_has_gone_are_passed_over():
    key = Key("value", Any)
    text = dumps_exact(key.encode(Name("a"), None))
    assert exactly(key.decode(loads(text.replace(":Name", ":Renamed")), None)) == exactly("a")


@pytest.mark.parametrize(
    "held", [threading.Lock(), {1: "private"}, SecretStr("private")], ids=["live", "cache", "masked"]
)
def test_a_private_attribute_that_cannot_be_stored_is_left_out_with_a_warning(held):
    key = Key("k", Cached)
    with pytest.warns(RuntimeWarning, match=r"Cached\._memo holds a \w+ that cannot be stored"):
        stored = dumps_exact(key.encode(cached(_memo=held), None))
    assert "private" not in stored
    assert key.decode(loads(stored), None) == Cached()


def test_a_private_attribute_that_the_class_makes_is_made_again():
    class Guarded(BaseModel):
        _lock: Any = PrivateAttr(default_factory=threading.Lock)

    assert through_storage(Guarded, Guarded())._lock.acquire()


@pytest.mark.parametrize(
    ("annotation", "make", "expected"),
    [
        (str, lambda text: text, "Ja"),
        (list[str] | str, lambda text: text, "Ja"),
        (dict[str, Any], lambda text: {text: [text]}, {"Ja": ["Ja"]}),
        (set[str], lambda text: {text}, {"Ja"}),
        (Visit, lambda text: Visit(EVE, text), Visit(EVE, "Ja")),
        (Patch, lambda text: Patch().model_copy(update={"name": text}), Patch(name="Ja")),
    ],
)
def test_lazy_text_is_stored_in_the_active_language(annotation, make, expected):
    with override("de"):
        back = through_storage(annotation, make(gettext_lazy("Yes")))
    assert exactly(back) == exactly(expected)


class Twin(BaseModel):
    name: str | None = None
    email: str | None = None


class Wider(Patch):
    pass


class Login(BaseModel):
    password: SecretStr


class Optional(BaseModel):
    password: SecretStr | None = None


class Revealed(Login):
    @field_serializer("password")
    def reveal(self, password):
        return password.get_secret_value()


@pytest.mark.parametrize(
    ("annotation", "value", "cause"),
    [
        (Patch | Twin, Twin(name="hunter2"), "a Twin would come back from storage as a Patch, which looks the same"),
        (list[Patch], [Wider(name="hunter2")], "a Wider would come back .* Declare the subclass"),
        (Optional, Optional(password="hunter2"), "password: a SecretStr is stored as stars"),
        (dict[str, Any], {"hunter2": Decimal(1)}, "a Decimal would come back from storage as a str. .* Any"),
        (Any, {1: "hunter2"}, "other keys"),
    ],
)
def test_a_refusal_names_its_cause_and_not_the_value(annotation, value, cause):
    with pytest.raises(InvalidState, match=cause) as caught:
        Key("value", annotation).encode(value, None)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("annotation", [SecretStr, Login])
def test_a_type_that_is_always_masked_is_refused_at_register(annotation):
    with pytest.raises(InvalidGraph, match="'value' holds a SecretStr"):
        holding(annotation)


def test_a_masked_type_that_its_model_reveals_is_stored():
    holding(Revealed)
    assert through_storage(Revealed, Revealed(password="a")).password.get_secret_value() == "a"


@pytest.mark.parametrize(
    ("annotation", "old", "edit", "new"),
    [
        (datetime, EVE, lambda plain: "2025-03-08T14:00:00Z", EVE),
        (datetime, EVE, lambda plain: "2025-03-08T15:00:00Z", datetime(2025, 3, 8, 15, tzinfo=UTC)),
        (Patch, Patch(), lambda plain: {**plain, "email": "b"}, Patch(email="b")),
        (Sample, Sample(taken=EVE), lambda plain: {**plain, "reading": 1}, Sample(reading=1, taken=EVE)),
        (list[Patch], [Patch(name="a"), Patch(email="b")], lambda plain: plain[1:], [Patch(email="b")]),
        (Cached, cached(_memo=5), lambda plain: plain, cached(_memo=5)),
        (Status | str, Status.PAID, lambda plain: "other", "other"),
    ],
)
def test_what_an_edit_as_json_leaves_alone_keeps_its_details(annotation, old, edit, new):
    key = Key("value", annotation)
    shown = key.encode(old, None)
    assert exactly(key.parse(edit(loads(dumps(shown))), shown=shown)) == exactly(new)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.sampled_from([*Status, *Level, Name("a")]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.text(), inner, max_size=3)
        | st.dictionaries(st.text(), inner, max_size=2, dict_class=OrderedDict)
    ),
    max_leaves=8,
)
ZONES = st.sampled_from([None, UTC, NEW_YORK, ZoneInfo("Australia/Lord_Howe"), timezone(timedelta(minutes=345))])
MOMENTS = st.datetimes(datetime(1850, 1, 1), datetime(2100, 1, 1), timezones=ZONES) | st.sampled_from([EVE, AUTUMN])
DECIMALS = st.decimals(-(10**9), 10**9, places=2)
WORDS = st.sampled_from([Status.PAID, "paid", "other"])


def some_of(model, **fields):
    return st.fixed_dictionaries({}, optional=fields).map(lambda given: model(**given))


PATCHES = some_of(Patch, name=st.none() | st.text(), email=st.none() | st.text())
LEAVES = st.sampled_from(
    [
        (Any, JSON),
        (str, st.text()),
        (bytes, st.binary()),
        (int, st.integers(-(10**40), 10**40)),
        (float, st.floats()),
        (Decimal, st.decimals(allow_nan=False, allow_infinity=False)),
        (datetime, MOMENTS),
        (timedelta, st.timedeltas(timedelta(days=-(10**6)), timedelta(days=10**6))),
        (UUID, st.uuids()),
        (Status | str, WORDS),
        (bool | int | float, st.booleans() | st.integers() | st.floats()),
        (Point, st.builds(Point, st.floats(), st.dates())),
        (Visit, st.builds(Visit, MOMENTS, WORDS, st.integers())),
        (Slot, st.builds(Slot, MOMENTS, PATCHES)),
        (Patch, PATCHES),
        (Aliased, some_of(Aliased, out=st.integers(), Into=st.integers(), Both=st.integers())),
        (Sample, some_of(Sample, reading=st.floats(), raw=st.binary(), taken=MOMENTS)),
        (Open, some_of(Open, known=st.integers(), more=JSON)),
        (Cached, st.builds(cached, _memo=JSON | MOMENTS | DECIMALS | PATCHES)),
        (frozenset[datetime], st.frozensets(MOMENTS, max_size=3)),
        (dict[datetime, Status | str], st.dictionaries(MOMENTS, WORDS, max_size=3)),
    ]
)
TYPES = st.recursive(
    LEAVES,
    lambda inner: (
        inner.map(lambda one: (list[one[0]], st.lists(one[1], max_size=3)))
        | inner.map(lambda one: (deque[one[0]], st.builds(deque, st.lists(one[1], max_size=2), st.integers(0, 3))))
        | inner.map(lambda one: (dict[str, one[0]], st.dictionaries(st.text(), one[1], max_size=3)))
        | inner.map(lambda one: (one[0] | None, st.none() | one[1]))
        | st.tuples(inner, inner).map(lambda two: (tuple[two[0][0], two[1][0]], st.tuples(two[0][1], two[1][1])))
    ),
    max_leaves=4,
)


@settings(max_examples=rounds(300), derandomize=True, database=None, deadline=None)
@given(TYPES, st.data())
def test_any_value_of_its_declared_type_comes_back_exactly(described, data):
    value = data.draw(described[1])
    assert exactly(through_storage(described[0], value)) == exactly(value)


@pytest.mark.parametrize("path", ["colorsys:rgb_to_hls", "os:getpid", "tempfile:TemporaryDirectory", "os:path.exists"])
def test_stored_text_imports_nothing_and_chooses_no_function(path, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    assert details.restored(defaultdict(list), {"factory": path}).default_factory is None
    assert details.restored("x", {"type": path, "json": '["y"]', "hidden": True}) == "x"
    assert "colorsys" not in sys.modules
