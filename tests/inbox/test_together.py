"""Deciding several reviews at once."""

import re
from uuid import uuid4

import pytest
from django.core.exceptions import ValidationError
from django.db import connection
from django.test.utils import CaptureQueriesContext

from agentflow import Review, reviews, runs
from agentflow.inbox import together
from agentflow.models.decision import Decision
from tests.inbox.flows import refunds
from tests.inbox.reading import Page, read
from tests.support import kit
from tests.support.factories import AccountFactory

INBOX = "/agentflow/inbox/"


def questions(*amounts, name="refund", **options):
    graph = refunds(name, **{"bulk": True, **options})
    return [runs.invoke(graph, {"amount": amount}).pending.get() for amount in amounts]


def url(listed):
    return f"{INBOX}together/?" + "&".join(f"id={pending.pk}" for pending in listed)


def send(client, listed, decision="approve", ticked=None, **others):
    ids = [pending.pk for pending in (listed if ticked is None else ticked)]
    return Page(client.post(url(listed), {"id": ids, "decision": decision, **others}))


def boxes(page):
    return {box["value"]: "checked" in box for box in page.all("input") if box.get("name") == "id"}


def test_only_bulk_reviews_are_offered_and_reading_them_decides_nothing(client, manager):
    listed = questions(1, 2)
    questions(3, name="alone", bulk=False)
    inbox = read(client, INBOX)
    assert list(boxes(inbox)) == [str(pending.pk) for pending in listed]
    assert url(listed) in inbox.links()
    text = read(client, url(listed)).text()
    assert "Amount 1 Reply We are refunding 1 to you." in text
    assert "Amount 2" in text
    assert not Decision.objects.exists()


def test_each_is_answered_alone_and_the_result_names_each_refusal(client, manager, colleague):
    def within_limit(amount):
        if amount > 100:
            raise ValidationError("The limit is $100.")

    listed = good, _large, decided, claimed, _unticked = questions(1, 200, 3, 4, 5, check=within_limit)
    others = [*questions(6, name="alone", bulk=False), *questions(7, name="theirs", assign="directors")]
    [seconded] = questions(8, name="seconded", quorum=2)
    reviews.answer(decided, "reject", by=colleague)
    reviews.claim(claimed, by=colleague)

    page = send(client, listed, ticked=[*listed[:4], *others, seconded], comment="Checked")

    assert "2 of 7 answers are recorded" in page.text()
    assert "Refund $1? Approved Refund $8? Approved This still needs another person." in page.text("af-recorded")
    for refusal in (
        "Refund $200? The limit is $100.",
        "Refund $3? carl chose “Reject”",
        "Refund $4? carl has claimed this.",
        "Refund $6? This must be decided on its own page.",
        "A review that you cannot open",
    ):
        assert refusal in page.text("af-refused")
    assert "$7" not in page.text()
    assert "What you typed Comment Checked" in page.text()
    made = Decision.objects.filter(by=manager).values_list("pending", "comment")
    assert list(made) == [(good.pk, "Checked"), (seconded.pk, "Checked")]


def test_a_form_sent_again_acts_once_and_says_what_stands(client, manager):
    listed = questions(1, 2)
    for _ in range(2):
        assert "2 of 2 answers are recorded" in send(client, listed).text()
    contrary = send(client, listed, "reject", comment="No")
    assert "0 of 2" in contrary.text()
    assert "You chose “Approve”" in contrary.text("af-refused")
    assert [made.decision for made in Decision.objects.all()] == ["approve", "approve"]


def test_rejecting_needs_a_comment_and_the_ticks_are_kept(client, manager):
    listed = first, second = questions(1, 2)
    page = send(client, listed, "reject", ticked=[second])
    assert "Say why you are rejecting this." in page.text()
    assert boxes(page) == {str(first.pk): False, str(second.pk): True}
    assert send(client, listed, ticked=[], comment="Kept").fields["comment"] == "Kept"
    assert "Refund $2? Rejected" in send(client, listed, "reject", ticked=[second], comment="No").text()
    assert Decision.objects.get().pending == second


def test_too_many_are_refused_whole_and_broken_ids_are_passed_over(client, manager):
    [pending] = questions(1)
    ids = [pending.pk, *(uuid4() for _ in range(together.MOST))]
    assert "at most 25" in Page(client.post(url([]), {"id": ids, "decision": "approve"})).text()
    assert not Decision.objects.exists()
    assert "Nothing is ticked." in read(client, url([]), id="\x00junk").text()


def test_a_crash_in_one_answer_loses_no_other_even_under_atomic_requests(client, manager, monkeypatch):
    listed, answer, depths = questions(1, 2, 3), reviews.answer, []

    def crashing(pending, *arguments, **options):
        depths.append(len(connection.atomic_blocks))
        return 1 / 0 if pending == listed[1] else answer(pending, *arguments, **options)

    monkeypatch.setattr(reviews, "answer", crashing)
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    assert "Refund $2? Something went wrong." in send(client, listed).text("af-refused")
    assert (Decision.objects.count(), set(depths)) == (2, {len(connection.atomic_blocks)})


def test_a_fork_is_warned_of_here_too(client, manager):
    [original] = questions(1)
    head = runs.cancel(original.run).head
    assert "approving this may do it again" in read(client, url([runs.advance(runs.fork(head)).pending.get()])).text()


@pytest.mark.parametrize("quorum", [1, 2])
def test_reading_many_takes_no_more_queries_than_reading_one(client, manager, quorum):
    listed, counts = questions(1, 2, 3, 4, quorum=quorum), []
    for some in (listed[:1], listed):
        with CaptureQueriesContext(connection) as queries:
            read(client, url(some))
        counts.append(len(queries))
    assert counts[0] == counts[1]


def test_nor_do_rows_forks_steps_to_undo_or_reviews_that_are_left_out(client, manager, colleague):
    reserve = kit.node("reserve", undo=lambda: None)
    graph = kit.flow(reserve, kit.node("ask", Review("Pay {n}?", show=["account"], assign="managers", bulk=True)))
    listed = []
    for n in range(3):
        forked, undoable, claimed, decided = (
            runs.invoke(graph, {"n": 10 * n + kind, "account": AccountFactory(name=f"Account {n}{kind}")})
            for kind in range(4)
        )
        asked_at = forked.head
        kit.decide(forked, by=colleague)
        fork = runs.advance(runs.fork(asked_at))
        taken = reviews.claim(claimed.pending.get(), by=colleague)
        listed += [fork.pending.get(), undoable.pending.get(), taken, decided.pending.get()]
        kit.decide(decided, by=colleague)

    counts = []
    for some in (listed[:4], listed):
        with CaptureQueriesContext(connection) as queries:
            text = read(client, url(some)).text()
        counts.append(len(queries))

    assert counts[0] == counts[1]
    for n in range(3):
        fork, undoable = (
            text.rpartition(f"Open it : Pay {10 * n + kind}?")[2].partition("Open it")[0] for kind in (0, 1)
        )
        assert re.findall(r"“Pay (\d+)\?” was approved", fork) == [str(10 * n)]
        assert f"Account {n}0" in fork and "will then be undone" not in fork
        assert f"Account {n}1" in undoable and "latest first: Reserve" in undoable and "forked" not in undoable
    assert text.count("carl has claimed this") == text.count("carl chose “Approve”") == 3


def test_a_reviews_own_words_for_its_decisions_are_shown(client, manager):
    [usual], [worded] = questions(1), questions(2, name="spam", labels={"approve": "Ban them", "reject": "Keep it"})
    assert "means" not in read(client, url([usual])).text()
    assert "Approving means “Ban them”. Rejecting means “Keep it”." in read(client, url([worded])).text()
