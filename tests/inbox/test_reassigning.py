"""Delegation, guests, and the operator's tab of every open review."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from agentflow import Guest, reviews, runs
from tests.inbox.flows import refunds
from tests.inbox.reading import Page, read, typed
from tests.inbox.test_review import question, url
from tests.support.factories import UserFactory

OPEN = "/agentflow/inbox/?tab=open"


@pytest.fixture
def operator(client, db):
    user = UserFactory(username="olga", permissions=["change_pendingresponse", "view_run"])
    client.force_login(user)
    return user


def hand(client, pending, page=None, **fields):
    address = f"{url(pending)}reassign/"
    return Page(client.post(address, typed(page or read(client, address), **fields), follow=True))


def test_an_assignee_delegates_once_and_is_shown_no_directory(client, colleague):
    pending, heir = question(delegate=True), UserFactory(username="hana")
    client.force_login(UserFactory(groups=["managers"]))
    assert f"{url(pending)}reassign/" in read(client, url(pending)).links()
    page = read(client, f"{url(pending)}reassign/")
    assert not page.all("option")
    assert "Groups" not in page.text()
    for _ in range(2):
        assert "Reassigned to hana: Refund $750?" in hand(client, pending, page, people="hana").text("main")
    assert "hana" not in hand(client, pending, page, people="carl").fields["people"]
    assert (list(reviews.waiting_for(heir)), list(reviews.waiting_for(colleague))) == ([pending], [])
    assert "You cannot hand this on now." in read(client, f"{url(pending)}reassign/").text()


def test_the_page_of_a_closed_review_says_who_decided_it_and_what(client, operator, colleague):
    pending = question()
    reviews.answer(pending, by=colleague, changes={"amount": 500})
    text = read(client, f"{url(pending)}reassign/").text()
    assert "Amount 500 (was 750), asked as “Refund $750?”" in text
    assert "You cannot hand this on now. carl chose “Approve” on" in text
    client.force_login(UserFactory(permissions=["change_pendingresponse"]))
    text = read(client, f"{url(pending)}reassign/").text()
    assert "It is closed" in text and "carl" not in text and "500" not in text.replace(pending.pk.hex[-8:], "")


def test_a_delegate_cannot_make_up_a_quorum_from_guests(client, manager):
    pending = question(delegate=True, quorum=2)
    assert "guests" not in read(client, f"{url(pending)}reassign/").fields
    assert hand(client, pending, guests="me@example.com, me2@example.com").fields["guests"]
    assert not reviews.waiting_for(Guest("me@example.com"))


def test_guests_are_read_as_people_type_them_and_a_wrong_address_is_named_and_kept(client, operator):
    pending = question()
    refused = hand(client, pending, guests="ann@example.com, bob at example")
    assert "'bob at example' is not an email address." in refused.text()
    assert "This site is not set up to mail them" in refused.text()
    assert refused.fields["guests"] == "ann@example.com, bob at example"
    assert not reviews.waiting_for(Guest("ann@example.com"))
    hand(client, pending, guests="\ufeff Ann@Example.com ; Bob <bob@example.com>,")
    assert "with the guest ann@example.com, the guest bob@example.com" in read(client, OPEN).text()


def test_a_late_form_names_who_was_first_and_can_then_be_sent_knowingly(client, operator, colleague):
    pending, heir = question(), UserFactory(username="hana")
    stale = read(client, f"{url(pending)}reassign/")
    reviews.reassign(pending, colleague, by=colleague)
    told = hand(client, pending, stale, people="hana")
    assert "Reassigned to carl." in told.text()
    assert not reviews.waiting_for(heir)
    hand(client, pending, told)
    assert list(reviews.waiting_for(heir)) == [pending]


def test_the_open_tab_lists_every_open_review_with_who_has_it(client, operator, colleague):
    graph = refunds()
    reviews.claim(runs.invoke(graph, {"amount": 1}).pending.get(), by=colleague)
    reviews.answer(runs.invoke(graph, {"amount": 2}).pending.get(), by=colleague)
    runs.invoke(graph, {"amount": 3}, pause_before=["draft"])
    question(4, name="webhook", assign=False)
    text = read(client, OPEN).text()
    assert "Waiting for me 0 Decided 0 All open 1" in text
    assert "Refund $1? Refund asked just now with the group “managers” Claimed by carl" in text


def test_the_open_tab_keeps_to_the_scope_and_hides_titles_from_who_may_not_read_them(client, colleague, settings):
    user = UserFactory(permissions=["change_pendingresponse"])
    client.force_login(user)
    graph = refunds()
    mine, _ = (runs.invoke(graph, {"amount": 750}, by=by).pending.get() for by in (user, colleague))
    settings.AGENTFLOW = {"VISIBLE_RUNS": "tests.inbox.flows.own_runs"}
    page = read(client, OPEN)
    assert "All open 1" in page.text()
    assert "Refund $" not in page.text()
    assert f"{url(mine)}reassign/" in page.links()
    assert "Nothing matches" in read(client, f"{OPEN}&q=750").text()


def test_a_full_open_tab_takes_no_more_queries_than_one_row(client, operator, colleague):
    crowd = [colleague, *UserFactory.create_batch(4)]
    graph, counts = refunds(assign=lambda: crowd), []
    for more in (1, 5):
        for _ in range(more):
            reviews.claim(runs.invoke(graph, {"amount": 1}).pending.get(), by=colleague)
        with CaptureQueriesContext(connection) as queries:
            assert " and others" in read(client, OPEN).text()
        counts.append(len(queries))
    assert counts[0] == counts[1]
