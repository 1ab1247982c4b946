import re
from datetime import date, timedelta
from io import StringIO

import pytest
from django.core.management import call_command

from agentflow import runs, testing
from agentflow.management.text import event_line
from agentflow.models.message import Message
from tests.admin.flows import RUNS, page_of
from tests.admin.orders import Shop
from tests.inbox.reading import Page, read, typed
from tests.support.factories import StaffFactory

MONDAY = date(2027, 1, 4)


@pytest.fixture
def sender(db, client):
    client.force_login(user := StaffFactory(username="outsider", permissions=["view_run", "add_message"]))
    return user


def form_of(run):
    return f"{RUNS}{run.pk}/send/?name=shipped"


def parcel_run(**options):
    return runs.invoke(Shop(match=lambda parcel: parcel).graph, {"parcel": "P1"}, **options)


def test_a_message_is_sent_by_hand_once_and_shows_as_received(client, sender):
    run = parcel_run()
    page = read(client, page_of(run))
    assert form_of(run) in [link.get("href") for link in page.all("a")]
    assert "deadline in" in page.text("af-status") and "Waiting for a message until" in page.text("af-events")
    form = read(client, form_of(run))
    assert "(P1)" in form.text("af-awaited")
    for _ in range(2):
        assert client.post(form_of(run), typed(form, {"arrives": "2027-01-04"}, match="P1")).url == page_of(run)
        testing.drain()
    run.refresh_from_db()
    assert (run.status, run.state["arrives"], Message.objects.count()) == ("completed", MONDAY, 1)
    page = read(client, page_of(run))
    assert "shipped message received sent by outsider arrives" in page.text("af-timeline")
    assert "shipped Message received" in page.text("af-events")
    assert page.text("af-messages") == ""
    assert any(
        line.endswith('received   shipped  {"arrives":"2027-01-04"}') for line in map(event_line, runs.stream(run))
    )


@pytest.mark.parametrize(
    ("day", "match", "why"), [("", "P1", "left empty"), ("soon", "P1", "valid date"), ("2027-01-04", "", "required")]
)
def test_a_bad_message_is_refused_beside_its_field(client, sender, day, match, why):
    url = form_of(parcel_run())
    assert why in Page(client.post(url, typed(read(client, url), {"arrives": day}, match=match))).text()
    assert not Message.objects.exists()


def test_a_stale_form_sends_nothing_to_the_threads_next_run(client, sender):
    run = parcel_run(thread="one")
    form = typed(read(client, form_of(run)), {"arrives": "2027-01-04"}, match="P1")
    runs.cancel(run, undo=False)
    assert "has ended" in Page(client.post(form_of(run), form)).text()
    runs.start("shop", thread="one")
    assert "Another run holds" in Page(client.post(form_of(run), form)).text()
    assert not Message.objects.exists()


def test_sending_needs_the_permission_the_run_in_scope_and_a_known_wait(client, sender, settings):
    run = parcel_run()
    assert client.get(form_of(run) + "x").status_code == 404
    settings.AGENTFLOW = {"VISIBLE_RUNS": "tests.api.helpers.hide_by_thread"}
    assert client.post(form_of(run)).status_code == 404
    client.force_login(StaffFactory(permissions=["view_run", "change_run", "fork_run"]))
    assert client.post(form_of(run)).status_code == 403
    assert read(client, page_of(run)).text("af-messages") == ""


def test_unread_messages_are_listed_and_outlast_the_run(client, sender):
    run = parcel_run()
    pulse = next(one["data-pulse"] for one in read(client, page_of(run)).all("div") if "data-pulse" in one)
    for number in range(12):
        runs.send("shop", run.thread, "shipped", MONDAY, match=f"<b>{number}", by=sender)
    assert client.get(page_of(run), headers={"X-Agentflow-Pulse": pulse}).status_code == 200
    runs.cancel(run, undo=False)
    text = read(client, page_of(run)).text("af-messages")
    assert text.startswith("Unread messages 12 The run stopped without taking these. Shipped for <b>0 sent by outsider")
    assert text.endswith("Jan. 4, 2027 and 2 later messages")
    call_command("agentflow", "show", str(run.pk), stdout=(output := StringIO()))
    assert re.search(r'\(12 of 12\)\n.*shipped +match <b>0 +by outsider +"2027-01-04"', output.getvalue())


def test_a_missed_deadline_is_said_plainly(client, sender):
    page = read(client, page_of(runs.invoke(Shop(deadline=lambda: timedelta(0)).graph)))
    assert "shipped no message in time" in page.text("af-timeline")
    assert "shipped No message came before the deadline" in page.text("af-events")
    assert "deadline" in page.text("af-drawing")
