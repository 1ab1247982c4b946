"""What the review page says when a question has moved on, repeats another, or cannot be approved."""

from datetime import timedelta

import pytest

from agentflow import Escalate, Review, reviews, runs, testing
from tests.inbox.flows import refunds
from tests.inbox.reading import Page, read
from tests.inbox.test_review import question, url
from tests.support.factories import StaffFactory
from tests.support.kit import ask, each, fan, node


def late_answer(client, pending):
    response = client.post(url(pending), {"decision": "approve", "comment": "Looks right"})
    assert response.status_code == 409
    assert "Looks right" in Page(response).text()
    assert not pending.decisions.exists()
    return Page(response).text()


@pytest.mark.parametrize(
    ("act", "sentence"),
    [
        (lambda pending, by: runs.cancel(pending.run, by=by), "carl stopped the run on "),
        (lambda pending, by: runs.cancel(pending.run), "The application stopped the run on "),
        (lambda pending, by: runs.edit(pending.run, {"amount": 1}, by=by), "carl edited the run on "),
        (lambda pending, by: reviews.reassign(pending, by, by=by), ", carl handed this to someone else."),
        (lambda pending, by: testing.drain(advance=timedelta(days=2)), "Nobody decided in time, so on "),
    ],
)
def test_a_stale_page_says_who_did_what(client, manager, colleague, act, sentence):
    pending = question(deadline=timedelta(days=1), on_deadline=Escalate("directors"))
    act(pending, colleague)
    assert sentence in late_answer(client, pending)


def test_whoever_edits_keeps_the_question_that_was_put_to_them_but_is_not_shown_the_next(client, manager):
    pending = question(allow_starter=False)
    run = runs.advance(runs.edit(pending.run, {"amount": 1}, by=manager))
    assert "maria edited the run on " in late_answer(client, pending)
    assert client.get(url(run.pending.get())).status_code == 404


def test_an_edit_in_one_branch_bars_the_editor_from_the_question_of_another(client, manager):
    asking = [[ask(name, assign="managers", allow_starter=False)] for name in ("left", "right")]
    first, second = runs.invoke(fan(*asking)).pending
    runs.edit(first.run, {"amount": 1}, by=manager)
    assert "You have edited this run, so someone else must decide." in late_answer(client, second)


def test_a_forks_review_says_that_it_is_a_copy_and_links_to_an_approval_that_i_may_read(client, manager, colleague):
    pending = question()
    assert "a copy" not in read(client, url(pending)).text()
    before_the_gate = pending.run.head
    reviews.answer(pending, by=colleague)
    testing.drain()
    again = runs.advance(runs.fork(before_the_gate)).pending.get()
    assert "(fork b)" in read(client, url(again)).text("af-repeat")
    assert "“Refund $750?” was approved on " in read(client, url(again)).text("af-repeat")
    assert "fork b" in read(client, "/agentflow/inbox/").text()
    outsider = StaffFactory()
    reviews.reassign(again, outsider, by=None)
    client.force_login(outsider)
    assert "was approved" not in read(client, url(again)).text("af-repeat")


def test_the_original_is_told_what_its_forks_have_had_approved_and_nothing_else(client, manager):
    graph = refunds()
    reviews.answer(runs.invoke(graph, {"amount": 5}, thread="t").pending.get(), by=manager)
    testing.drain()
    original = runs.invoke(graph, {"amount": 750}, thread="t")
    rejected = runs.advance(runs.fork(original.head, {"amount": 6}))
    approved = runs.advance(runs.fork(rejected.head, {"amount": 7}))
    reviews.answer(rejected.pending.get(), "reject", by=manager)
    reviews.answer(approved.pending.get(), by=manager)
    note = read(client, url(original.pending.get())).text("af-repeat")
    assert note.startswith("This work has been copied")
    assert [f"${amount}?" in note for amount in (5, 6, 7)] == [False, False, True]


def test_of_a_maps_approvals_only_that_of_the_same_item_is_named(client, manager):
    run = runs.invoke(each(node("pay", Review("Pay {item}?", assign="managers"))), {"items": [1, 2, 3, 4, 5]})
    for pending in run.pending.order_by("title"):
        reviews.answer(pending, by=manager)
    again = runs.advance(runs.fork(run.history()[0])).pending.get(title="Pay 1?")
    note = read(client, url(again)).text("af-repeat")
    assert "“Pay 1?” was approved" in note
    assert note.count("approved") == 1


def test_a_forks_pause_carries_no_warning_about_approving(db, client):
    run = runs.invoke(refunds(), {"amount": 1}, pause_before=["draft"])
    client.force_login(StaffFactory(permissions=["view_run"]))
    paused = runs.advance(runs.fork(run.head)).pending.get(kind="interrupt")
    assert "a copy" not in read(client, f"/admin/agentflow/pendingresponse/{paused.pk}/change/").text()


def test_a_rejection_in_another_branch_names_nobody(client, manager, colleague):
    run = runs.invoke(fan([ask("left", assign="managers")], [ask("right", assign=lambda: colleague)]))
    mine = run.pending.get(key="left")
    reviews.answer(run.pending.get(key="right"), "reject", by=colleague)
    text = late_answer(client, mine)
    assert "Another part of this work was rejected on " in text
    assert "carl" not in text


def test_a_change_that_moves_an_escalated_question_names_the_changer_and_is_no_escalation(client, manager, colleague):
    pending = question(
        assign=lambda amount: "cfo" if amount > 1000 else "clerks", deadline=60, on_deadline=Escalate("managers")
    )
    testing.drain(advance=timedelta(minutes=2))
    moved = reviews.answer(pending, by=colleague, changes={"amount": 5000})
    boss = StaffFactory(groups=["cfo", "managers"])
    client.force_login(boss)
    assert "Assigned to the group “cfo”." in read(client, url(moved)).text()
    reviews.answer(moved, by=boss)
    assert "carl changed the values on " in read(client, url(pending)).text()


@pytest.mark.parametrize(
    ("people", "warning"),
    [("maria, carl", "needs more approvals than"), ("carl, hana", None)],
)
def test_reassigning_warns_when_too_few_can_approve(client, manager, colleague, people, warning):
    pending = runs.invoke(refunds(quorum=2, allow_starter=False), {"amount": 1}, by=manager).pending.get()
    client.force_login(StaffFactory(username="hana", permissions=["change_pendingresponse", "view_run"]))
    after_reassigning = Page(client.post(f"{url(pending)}reassign/", {"people": people}, follow=True)).text("main")
    in_the_admin = read(client, f"/admin/agentflow/pendingresponse/{pending.pk}/change/").text()
    for text in (after_reassigning, in_the_admin):
        assert warning in text if warning else "Nobody can" not in text and "more approvals" not in text


@pytest.mark.parametrize(("seconds", "badge"), [(30, "Due now"), (150, "Due in 2")])
def test_a_deadline_within_a_minute_is_due_now(client, manager, seconds, badge):
    question(deadline=seconds)
    assert badge in read(client, "/agentflow/inbox/").text()
