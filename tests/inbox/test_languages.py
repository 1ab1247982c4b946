"""Numbers, dates and choices are read as they are shown, in the reader's language."""

import random
import sys
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from types import ModuleType
from typing import Literal, TypedDict

import pytest
from django import forms
from django.core.exceptions import ValidationError
from django.utils import formats, timezone, translation
from django.utils.translation import gettext_lazy
from pydantic import BaseModel

from agentflow import END, START, Graph, Guest, Review, Wait, register, reviews, runs
from agentflow.display import numerals, words
from agentflow.models import Run
from tests.inbox.flows import Refund, ask, asking
from tests.inbox.reading import Page, read, typed
from tests.inbox.test_fields import Line, approve, question
from tests.support.factories import SuperuserFactory


@pytest.fixture(params=[False, True], ids=["plain", "USE_THOUSAND_SEPARATOR"])
def either_setting(request, settings):
    settings.USE_THOUSAND_SEPARATOR = request.param


@pytest.fixture
def german(client, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.middleware.locale.LocaleMiddleware"]
    client.defaults["HTTP_ACCEPT_LANGUAGE"] = "de"
    yield
    translation.deactivate()


@pytest.fixture
def swiss_money(settings, monkeypatch):
    """1'250.50, which a host sets up itself. It stands under it-ch, beside Django's own formats for de-ch."""
    module = ModuleType("formats")
    vars(module).update(DECIMAL_SEPARATOR=".", THOUSAND_SEPARATOR="'", NUMBER_GROUPING=3)
    monkeypatch.setitem(sys.modules, "swiss.it_CH.formats", module)
    settings.FORMAT_MODULE_PATH = "swiss"
    formats.reset_format_cache()
    with translation.override("it-ch"):
        assert words.number(Decimal("1250.50")) == "1'250.50"
    yield
    formats.reset_format_cache()


@pytest.mark.parametrize("language", ["en", "de", "fr", "de-ch", "fr-ch", "it-ch", "es"])
def test_what_is_shown_reads_back_as_the_same_value(either_setting, swiss_money, language):
    dice, refused = random.Random(language), []
    with translation.override(language):
        for _ in range(400):
            exact = Decimal(dice.randint(-(size := 10 ** dice.randint(1, 12)), size)).scaleb(-dice.randint(0, 4))
            value = dice.choice([exact, exact, int(exact), float(exact), float(exact) * 1e-60])
            for shown in (words.number(value), numerals.editable(value)):
                assert type(value)(numerals.read(shown, value)) == value, shown
                try:  # in the field of some other value, it is the same or refused
                    assert type(value)(numerals.read(shown, dice.choice([None, 1, Decimal("1.125")]))) == value, shown
                except ValidationError as error:
                    refused += error.messages
    assert len(refused) < 80


@pytest.mark.parametrize(
    ("language", "text", "expected"),
    [
        ("en", "2,500", "2500"),
        ("en", "2.500", "2.5"),
        ("en", "2,50", None),
        ("en", "1 000,500", None),
        ("de", "1 000.500", "1000.5"),
        ("de", "1'250.500", "1250.5"),
        ("en", "0,500", None),
        ("en", "2.500,00", None),
        ("en", "$5", None),
        ("en", "1_000", None),
        ("de", "2.500", "2500"),
        ("de", "2.500,75", "2500.75"),
        ("de", "2,5", "2.5"),
        ("de", "500.00", "500"),
        ("de", "0.500", "0.5"),
        ("de", "2,500", None),  # as a title of the form "{amount:,}" has it
        ("de", "2,500.00", None),
        ("de", "25.00.0", None),
        ("fr", "2 500,75", "2500.75"),
        ("fr", "\u22122\u202f500", "-2500"),
        ("fr", "25 00", None),
        ("fr", "2.500", None),
        ("de-ch", "2\u2019500.75", "2500.75"),
        ("de-ch", "2'500,75", "2500.75"),
        ("de-ch", "2.500", None),
    ],
)
def test_a_number_is_read_one_way_or_refused(either_setting, language, text, expected):
    with translation.override(language):
        if expected:
            assert numerals.read(text, Decimal("840.00")) == Decimal(expected)
        else:
            with pytest.raises(ValidationError):
                numerals.read(text, Decimal("840.00"))


@pytest.mark.parametrize("kind", [Decimal, int, float])
def test_a_german_reviewer_who_types_2_500_approves_2500(client, manager, german, either_setting, kind):
    pending, url = question(kind, kind(3000))
    assert "2500" in Page(approve(client, url, "2,500")).text()
    approve(client, url, "2.500")
    assert pending.decisions.get().changes == {"it": 2500}


@pytest.mark.parametrize("localize", [False, True])
def test_a_reviews_own_form_reads_the_same_way(client, manager, german, either_setting, localize):
    class Form(forms.Form):
        amount = forms.DecimalField(max_value=5000, localize=localize)

    pending = ask(Refund, {"amount": Decimal("3000.50")}, edit=["amount"], form=Form)
    page = read(client, url := f"/agentflow/inbox/{pending.pk}/")
    assert page.fields["value-amount"] == "3000,50"
    for refused in ("6.000", "2,500", ""):
        assert client.post(url, typed(page, {"amount": refused}, decision="approve")).status_code == 200
    client.post(url, typed(page, {"amount": "2.500"}, decision="approve"))
    assert pending.decisions.get().changes == {"amount": 2500}


def test_so_does_a_guests_page(client, db, german):
    pending = ask(Refund, {"amount": 1}, edit=["amount"], assign=(guest := Guest("ann@example.com")))
    link = reviews.link(pending, guest)
    client.post(link, typed(Page(client.get(link)), {"amount": "2.500"}, decision="approve"))
    assert pending.decisions.get().changes == {"amount": 2500}


def test_so_do_the_forms_that_start_edit_send_and_fork(client, db, german):
    graph = Graph("listening", Refund, inputs=["amount"])
    graph.add("quoted", Wait(into="amount"))
    graph.edge(START, "quoted", END)
    register(graph)
    client.force_login(SuperuserFactory())

    def send(url, amount):
        page = Page(client.get(url))
        if (response := client.post(url, typed(page, {"amount": amount}))).status_code == 200:  # a preview
            buttons = [one for one in Page(response).all("button") if one.get("name") == "confirm"]
            response = client.post(url, Page(response).fields | {one["name"]: one["value"] for one in buttons})
        assert response.status_code == 302

    send("/admin/agentflow/run/add/?graph=listening", "1.500")
    run = runs.advance(Run.objects.get())
    assert run.state["amount"] == 1500
    send(f"/admin/agentflow/run/{run.pk}/edit/", "2.500")
    assert runs.advance(run).state["amount"] == 2500
    send(f"/admin/agentflow/run/{run.pk}/send/?name=quoted", "3.500")
    assert runs.advance(run).state["amount"] == 3500
    send(f"/admin/agentflow/run/{run.pk}/fork/{run.checkpoints.order_by('pk').first().pk}/", "4.500")
    assert Run.objects.exclude(pk=run.pk).get().state["amount"] == 4500


def test_json_does_not_take_a_german_2_500_for_a_fraction(client, manager, german):
    pending, url = question(list[Line], [Line(sku="a", price="3000")])
    assert "2500" in Page(approve(client, url, '[{"sku": "a", "price": "2.500"}]')).text()
    assert not pending.decisions.exists()


class When(TypedDict):
    day: date
    moment: datetime


@pytest.mark.parametrize("language", ["en", "de", "fr", "de-ch"])
def test_dates_and_times_read_back_in_the_readers_zone(client, manager, german, language):
    class Form(forms.Form):
        day, moment = forms.DateField(), forms.DateTimeField()

    client.defaults["HTTP_ACCEPT_LANGUAGE"] = language
    wanted = {"day": date(2030, 2, 3), "moment": datetime(2030, 7, 1, 23, 30, tzinfo=UTC)}
    for name, options in (("generated", {}), ("own", {"form": Form})):
        other = {"day": date.min, "moment": datetime(2020, 1, 1, tzinfo=UTC)}
        graph = asking(Review("When?", assign="managers", edit=list(wanted), **options), name, When)
        source, target = (runs.invoke(graph, values).pending.get() for values in (wanted, other))
        with timezone.override("Europe/Zurich"):
            page = read(client, f"/agentflow/inbox/{source.pk}/")
            assert "01:30" in page.fields["value-moment"] and "Europe/Zurich" in page.text()
            shown = {key: page.fields[f"value-{key}"] for key in wanted}
            url = f"/agentflow/inbox/{target.pk}/"
            client.post(url, typed(read(client, url), shown, decision="approve"))
        assert target.decisions.get().changes == wanted


def test_a_lazy_label_follows_the_reader(client, manager, german):
    pending = ask(Refund, {"amount": 1}, labels={"approve": gettext_lazy("Yes"), "reject": "No"})
    assert read(client, f"/agentflow/inbox/{pending.pk}/").text("af-answer").endswith("Ja No")


class Speed(Enum):
    NEXT_DAY = 1


class Parcel(BaseModel):
    way: Literal["by_air"]
    price: Decimal


class Shipment(TypedDict):
    way: Literal["by_sea"] | None
    speed: Speed
    code: str
    parcels: list[Parcel]


def test_choices_are_shown_in_words_and_amounts_evenly(client, manager):
    parcels = [Parcel(way="by_air", price=price) for price in ("1200", "3.50")]
    values = {"way": "by_sea", "speed": Speed.NEXT_DAY, "code": "by_sea", "parcels": parcels}
    pending = ask(Shipment, values, show=list(values))
    assert read(client, f"/agentflow/inbox/{pending.pk}/").text("af-details") == (
        "Details Way By sea Speed Next day Code by_sea Parcels Way Price By air 1,200.00 By air 3.50"
    )


@pytest.mark.parametrize("text", ["10²", "500¹", "①②"])
def test_a_power_or_a_footnote_mark_is_no_digit(text):
    with pytest.raises(ValidationError, match="Enter a number"):
        numerals.read(text)


@pytest.mark.parametrize("zone", ["Asia/Tokyo", timezone.get_fixed_timezone(540)], ids=["named", "offset"])
@pytest.mark.parametrize(("text", "changes"), [("2030-01-01T19:00", {}), ("2030-01-01T20:00", {"it": 11})])
def test_a_time_is_read_in_the_zone_that_it_was_shown_in(client, manager, zone, text, changes):
    pending, url = question(datetime, datetime(2030, 1, 1, 10, tzinfo=UTC))
    with timezone.override(zone):
        page = read(client, url)
    assert page.fields["value-it"] == "2030-01-01T19:00:00"
    assert client.post(url, typed(page, {"it": text}, decision="approve") | {"zone": "Nowhere"}).status_code == 400
    client.post(url, typed(page, {"it": text}, decision="approve"))
    assert {key: value.astimezone(UTC).hour for key, value in pending.decisions.get().changes.items()} == changes


def test_an_untouched_time_in_the_hour_that_comes_twice_can_be_approved(client, manager, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    pending, url = question(datetime, datetime(2030, 10, 27, 0, 30, tzinfo=UTC))
    approve(client, url, "2030-10-27T02:30")
    assert pending.decisions.get().changes == {}


@pytest.mark.parametrize(("text", "hours"), [("1 day, 2:30", []), ("1 day, 3:00:00", [27]), ("2 days", [48])])
def test_a_duration_with_days_needs_its_seconds_too(client, manager, text, hours):
    pending, url = question(timedelta, timedelta(days=1, hours=2))
    approve(client, url, text)
    assert [one.changes["it"] / timedelta(hours=1) for one in pending.decisions.all()] == hours


class DayFirst(forms.Form):
    it = forms.DateField(widget=forms.DateInput(format="%d/%m/%Y"))


@pytest.mark.parametrize(("text", "changes"), [("03/04/2030", {}), ("05/04/2030", {"it": date(2030, 4, 5)})])
def test_a_date_is_read_in_its_widgets_own_format(client, manager, text, changes):
    pending = ask(TypedDict("State", {"it": date}), {"it": date(2030, 4, 3)}, edit=["it"], form=DayFirst)
    approve(client, f"/agentflow/inbox/{pending.pk}/", text)
    assert pending.decisions.get().changes == changes
