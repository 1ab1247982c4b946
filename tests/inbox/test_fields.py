"""The generated fields, through the review page."""

from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal, TypedDict
from uuid import UUID

import pytest
from django.contrib.auth.models import Group
from pydantic import BaseModel, Field

from agentflow import File, Ref
from tests.inbox.flows import ask
from tests.inbox.reading import Page, read, typed
from tests.support.factories import StaffFactory


class Speed(Enum):
    SLOW = 1
    FAST = 2


class Line(BaseModel):
    sku: str
    price: Decimal


def question(annotation, *value):
    pending = ask(TypedDict("State", {"it": annotation}, total=False), {"it": value[0]} if value else {}, edit=["it"])
    return pending, f"/agentflow/inbox/{pending.pk}/"


def approve(client, url, *text):
    return client.post(url, typed(read(client, url), {"it": text[0]} if text else {}, decision="approve"))


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (str, "\n two\r\nlines\r and a NUL \x00 \n"),
        (str, "  padded "),
        (str, ""),
        (str | None, None),
        (str | None, ""),
        (Decimal, Decimal("1E+3")),
        (float, float("nan")),
        (int, 10**30),
        (bool, False),
        (Speed, Speed.FAST),
        (datetime, datetime(2030, 10, 27, 0, 30, 1, 999, UTC)),
        (datetime, datetime.max.replace(tzinfo=UTC)),
        (time, time(9, 30, 0, 5)),
        (timedelta, timedelta(days=-1, microseconds=1)),
        (list[str], ["two\nlines", "", " padded"]),
        (list[Line], [Line(sku="é", price="1.10")]),
        (dict[str, Any], {"z": float("inf"), "a": None}),
        (bytes, b"\xff\x00"),
    ],
)
def test_an_untouched_field_is_not_a_change(client, manager, settings, annotation, value):
    settings.TIME_ZONE = "Europe/Berlin"
    pending, url = question(annotation, value)
    assert approve(client, url).status_code == 302
    assert pending.decisions.get().changes == {}


@pytest.mark.parametrize(
    ("annotation", "value", "text", "expected"),
    [
        (str, "a", "\ufeff Dear Ann,\r\nSorry. ", "Dear Ann,\nSorry."),
        (str, "a", "", ""),
        (Decimal, 1, "0.10", Decimal("0.10")),
        (Decimal | None, 1, " ", None),
        (int, 1, str(10**30), 10**30),
        (float, 1, "2.5", 2.5),
        (bool, True, "false", False),
        (Literal["low", "high"], "low", "high", "high"),
        (Speed, Speed.SLOW, "2", Speed.FAST),
        (date, date(2030, 1, 1), "2030-02-03", date(2030, 2, 3)),
        (datetime, datetime(2030, 1, 1, tzinfo=UTC), "2030-07-01T12:00", datetime(2030, 7, 1, 10, tzinfo=UTC)),
        (datetime, datetime(2030, 1, 1), "2030-07-01T12:00", datetime(2030, 7, 1, 12)),
        (timedelta, timedelta(0), "2 01:00:00", timedelta(days=2, hours=1)),
        (UUID, UUID(int=1), f" {UUID(int=2)} ", UUID(int=2)),
        (list[str], ["a"], "a\r\n\r\n b \r\n", ["a", "b"]),
        (list[Line], [], '[{"sku": "x", "price": "2.50"}]', [Line(sku="x", price="2.50")]),
    ],
)
def test_a_typed_value_keeps_its_type(client, manager, settings, annotation, value, text, expected):
    settings.TIME_ZONE = "Europe/Berlin"
    pending, url = question(annotation, value)
    approve(client, url, text)
    changed = pending.decisions.get().changes["it"]
    assert (type(changed), changed) == (type(expected), expected)


@pytest.mark.parametrize(
    ("annotation", "value", "text", "message"),
    [
        (Decimal, 1, "1,20", "Enter a number such as 1,250.50"),
        (date, date(2030, 1, 1), "02/03/2030", "either way round"),
        (timedelta, timedelta(0), "1:30", "hours, minutes and seconds"),
        (Decimal, 1, "NaN", "Enter a number"),
        (Decimal, 1, "", "cannot be left empty"),
        (Annotated[Decimal, Field(gt=0)], 1, "-5", "greater than 0"),
        (int, 1, "1.5", "whole number"),
        (datetime, datetime(2030, 1, 1, tzinfo=UTC), "2030-10-27T02:30", "ambiguous"),
        (list[Line], [], "[{", "not valid JSON"),
        (list[Line], [], '[{"sku": "x"}]', "0.price: Field required"),
    ],
)
def test_a_wrong_value_is_explained_and_kept(client, manager, settings, annotation, value, text, message):
    settings.TIME_ZONE = "Europe/Berlin"
    pending, url = question(annotation, value)
    page = Page(approve(client, url, text))
    assert message in page.text()
    assert page.fields["value-it"] == text
    assert not pending.decisions.exists()


def test_a_key_with_no_value_must_be_filled_in(client, manager):
    pending, url = question(bool)
    assert "must be filled in" in Page(approve(client, url)).text()
    approve(client, url, "false")
    assert pending.decisions.get().changes == {"it": False}


def test_an_optional_key_with_no_value_may_stay_blank(client, manager):
    pending, url = question(str | None)
    approve(client, url)
    assert pending.decisions.get().changes == {"it": None}


@pytest.mark.parametrize("may_list", [True, False])
def test_a_ref_field_names_other_rows_only_to_those_who_may_list_them(client, db, may_list):
    client.force_login(StaffFactory(groups=["managers"], permissions=["auth.view_group"] * may_list))
    first, other = Group.objects.create(name="First"), Group.objects.create(name="Secret society")
    pending, url = question(Ref[Group], first)
    assert ("Secret society" in read(client, url).text()) == may_list
    assert "First" in read(client, url).text()
    assert "does not exist" in Page(approve(client, url, "999999")).text()
    approve(client, url, str(other.pk))
    assert pending.decisions.get().changes == {"it": other}


@pytest.mark.parametrize(
    ("annotation", "value", "is_required"),
    [(str, (), True), (list[File], (), True), (list[File], ([],), False), (list[File] | None, (), False)],
)
def test_a_field_says_beforehand_whether_approving_needs_it(client, manager, annotation, value, is_required):
    pending, url = question(annotation, *value)
    assert ("Required to approve." in read(client, url).text()) == is_required
    approve(client, url)
    assert pending.decisions.exists() != is_required


@pytest.mark.parametrize(
    ("annotation", "said", "changes"),
    [(File | None, "1 of 1", [{"signed_copy": None}]), (File, "Signed copy: This must be filled in", [])],
)
def test_a_blank_field_counts_the_same_when_deciding_together(client, manager, annotation, said, changes):
    pending = ask(TypedDict("State", {"signed_copy": annotation}, total=False), {}, edit=["signed_copy"], bulk=True)
    assert said in Page(client.post("/agentflow/inbox/together/", {"id": pending.pk, "decision": "approve"})).text()
    assert [made.changes for made in pending.decisions.all()] == changes
