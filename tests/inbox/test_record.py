"""What the inbox says of a decision is what was recorded."""

import time
from decimal import Decimal
from typing import TypedDict

import pytest
from django.contrib.auth.models import Group

from agentflow import END, START, Graph, Guest, Ref, Review, Secret, register, reviews, runs
from agentflow.errors import InvalidAnswer
from agentflow.models import Run
from tests.inbox.flows import Refund, ask, asking, refunds
from tests.inbox.reading import Page, read, typed
from tests.support.factories import StaffFactory

INBOX = "/agentflow/inbox/"
LOWERED = "Amount 500.00 (was 840.00), asked as “Refund $840.00?”"


def refund(**options):
    pending = runs.invoke(refunds(**options), {"amount": Decimal("840.00")}).pending.get()
    return pending, f"{INBOX}{pending.pk}/"


def answer(client, url, values=None, decision="approve", **others):
    return Page(client.post(url, typed(Page(client.get(url)), values, decision=decision, **others), follow=True))


def test_a_lowered_payment_is_told_with_what_was_approved_first(client, manager):
    _, url = refund()
    assert f"Approved: {LOWERED}" in answer(client, url, {"amount": "500"}).text("main")
    assert LOWERED in read(client, INBOX, tab="decided").text()
    page = read(client, url)
    assert f"{LOWERED} Approved" in page.text()
    assert page.text("af-details").startswith("Details Amount 500.00 Before: 840.00")
    assert f"{INBOX}?tab=decided" in page.links()


def test_a_forks_reviewer_is_told_what_was_approved_before(client, manager):
    pending, url = refund()
    answer(client, url, {"amount": "500"})
    fork = runs.advance(runs.fork(pending.run.checkpoints.order_by("pk").first()))
    assert LOWERED in read(client, f"{INBOX}{fork.pending.get().pk}/").text("af-repeat")


def test_a_second_approver_is_told_what_the_first_one_changed(client, manager, colleague):
    graph = Graph("paying", Refund)
    graph.add("pay", lambda ctx: ctx.ask("ok", Review("Refund $840.00?", **options)) and None)
    graph.edge(START, "pay", END)
    options = {"edit": ["amount"], "assign": "managers", "quorum": 2, "bulk": True}
    pending = runs.invoke(register(graph), {"amount": Decimal("840.00")}).pending.get()
    again = reviews.answer(pending, by=colleague, changes={"amount": 500})
    assert LOWERED in read(client, INBOX).text()
    assert LOWERED in read(client, f"{INBOX}together/", id=again.pk).text()
    result = Page(client.post(f"{INBOX}together/", {"id": again.pk, "decision": "approve"}))
    assert result.text("af-recorded") == f"Recorded {LOWERED} Approved"


def test_a_changed_secret_is_only_named(client, manager):
    pending = ask(TypedDict("State", {"iban": Secret[str]}), {"iban": "DE01"}, edit=["iban"])
    said = answer(client, f"{INBOX}{pending.pk}/", {"iban": "DE02"}).text("main")
    assert "Approved: Iban changed, asked as “Check this”" in said and "DE0" not in said


def test_what_has_been_deleted_cannot_be_approved(client, manager):
    payee = Group.objects.create(name="Payee")
    pending = ask(TypedDict("State", {"payee": Ref[Group]}), {"payee": payee}, show=["payee"])
    payee.delete()
    url = f"{INBOX}{pending.pk}/"
    assert "not recorded. “Payee” refers to something that has been deleted" in answer(client, url).text()
    with pytest.raises(InvalidAnswer):
        reviews.answer(pending, by=None)
    answer(client, url, decision="reject", comment="Gone")
    assert pending.decisions.get().decision == "reject"


@pytest.mark.parametrize(("amount", "said"), [(1, "The work has finished."), (0, "The work failed after this")])
def test_a_decided_review_says_how_its_run_went(client, manager, amount, said):
    graph = Graph("dividing", Refund)
    graph.add("pay", lambda amount: {"amount": 1 / amount}, approval=Review("Pay?", assign="managers"))
    graph.edge(START, "pay", END)
    run = runs.invoke(register(graph), {"amount": amount})
    url = f"{INBOX}{reviews.answer(run.pending.get(), by=manager).pk}/"
    assert "The work is going on." in read(client, url).text()
    runs.advance(run)
    assert said in (text := read(client, url).text()) and "Division" not in text
    assert ("Work failed" in read(client, INBOX, tab="decided").text()) == (not amount)


@pytest.mark.parametrize("word", ["DUPLICATE", "carl", "3,720.00", "approved"])
def test_what_decided_shows_can_be_found(client, manager, colleague, word):
    graph = refunds()
    found, other = (runs.invoke(graph, {"amount": amount}).pending.get() for amount in (Decimal("4000.00"), 2))
    reviews.answer(found, by=colleague, changes={"amount": 3720}, comment="Less the duplicate")
    reviews.answer(other, "reject", by=manager, comment="No")
    page = read(client, INBOX, tab="decided", q=word)
    assert word.lower() in page.text().lower() and "Refund $2?" not in page.text()
    found.refresh_from_db()
    assert [one["datetime"] for one in page.all("time")] == [found.closed_at.isoformat()]


def test_an_open_review_can_be_found_by_who_has_it(client, colleague):
    client.force_login(StaffFactory(permissions=["change_pendingresponse", "view_run"]))
    graph = refunds()
    claimed, handed, _ = (runs.invoke(graph, {"amount": amount}).pending.get() for amount in (1, 2, 3))
    reviews.claim(claimed, by=colleague)
    reviews.reassign(handed, colleague, by=None)
    text = read(client, INBOX, tab="open", q="carl").text()
    assert [f"Refund ${amount}?" in text for amount in (1, 2, 3)] == [True, True, False]


def test_a_page_left_open_during_a_request_for_changes_leads_to_the_new_version(client, manager, colleague):
    graph = asking(Review("Fine?", assign="managers", routes={"revise": "ask_someone"}))
    run = runs.invoke(graph, {})
    first = reviews.answer(run.pending.get(), "revise", by=colleague)
    second = runs.advance(run).pending.get()
    assert f"{INBOX}{second.pk}/" in Page(client.post(f"{INBOX}{first.pk}/", {"decision": "approve"})).links()
    assert "Open the new version" in read(client, f"{INBOX}{first.pk}/").text()


def test_a_claim_is_offered_only_if_someone_else_could_answer(client, manager):
    _, url = refund()
    assert "Claim" not in read(client, url).text()
    StaffFactory(groups=["managers"])
    assert "Claim" in read(client, url).text()


def test_nobody_delegates_to_themselves(client, manager):
    pending, url = refund(delegate=True)
    assert "already with you" in Page(client.post(f"{url}reassign/", {"people": "maria"})).text()
    assert [one.group for one in pending.assignees.filter(current=True)] == ["managers"]


def test_a_guests_name_may_hold_a_comma(client, manager):
    pending, url = refund(delegate=True)
    guests = 'a@example.com, Doe, Jo <jo@example.com>, "Roe, Al" <al@example.com>; b@example.com'
    client.post(f"{url}reassign/", {"guests": guests})
    found = pending.assignees.filter(current=True).order_by("pk")
    assert [one.guest.partition("@")[0] for one in found] == ["a", "jo", "al", "b"]


def test_the_inbox_says_when_no_worker_would_carry_out_a_decision(client, manager):
    runs.start(refunds(), {"amount": 1})
    assert "Work is not being taken" not in read(client, INBOX).text()
    Run.objects.update(due=time.time() - 3600)
    assert "Work is not being taken" in read(client, INBOX).text()


def test_a_guest_is_told_what_they_approved(client, db):
    pending, _ = refund(assign=(guest := Guest("ann@example.com")))
    page = answer(client, reviews.link(pending, guest), {"amount": "500"})
    assert "Your answer is recorded Amount 500. You chose “Approve”" in page.text() and "840" not in page.text()


def test_a_changed_amount_is_named_however_much_else_has_changed(client, manager):
    values = {"bank": "a", "city": "b", "memo": "c", "total": Decimal(840)}
    pending = ask(TypedDict("State", {name: type(one) for name, one in values.items()}), values, edit=list(values))
    said = answer(client, f"{INBOX}{pending.pk}/", {"bank": "x", "city": "y", "memo": "z", "total": "500"}).text("main")
    assert "Approved: Total 500 (was 840); Bank “x” (was “a”); City “y” (was “b”); …" in said


def test_an_approval_by_two_names_both_and_what_the_first_one_changed(client, manager, colleague):
    pending, _url = refund(quorum=2)
    url = f"{INBOX}{reviews.answer(pending, by=colleague, changes={'amount': Decimal('500.00')}).pk}/"
    assert "Amount 500.00 (was 840.00), asked again as “Refund $500.00?”" in answer(client, url).text("main")
    both, page = f"{colleague.username} and {manager.username}", read(client, url)
    assert f"decided by {both}" in read(client, INBOX, tab="decided").text()
    assert f"{both} chose “Approve”, the last on" in page.text()
    first, _name, second = page.text("af-decisions").partition(manager.username)
    assert "840.00" in first and "840.00" not in second


def test_a_decision_of_the_reviews_own_is_confirmed_as_a_choice(client, manager):
    _pending, url = refund(routes={"request_changes": "draft"})
    assert "You chose “Request changes”: Refund $840.00?" in answer(client, url, decision="request_changes").text(
        "main"
    )


def test_those_added_to_make_up_numbers_are_not_said_to_have_been_handed_it(client, manager, colleague):
    pending, _url = refund(quorum=2)
    reviews.answer(pending, by=colleague)
    deputy = StaffFactory()
    again = reviews.answer(reviews.reassign(pending, [deputy], by=None), by=deputy, changes={"amount": 500})
    told = f"Handed on earlier, and now put to {deputy.username}, the group “managers”."
    assert told in read(client, f"{INBOX}{again.pk}/").text()
