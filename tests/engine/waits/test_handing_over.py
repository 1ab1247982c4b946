"""Delegation, reassignments that cross, and who has a question when it is asked again."""

from datetime import timedelta

import pytest

from agentflow import Conflict, Escalate, Guest, InvalidAnswer, InvalidGraph, NotAllowed, Review, access, reviews, runs
from agentflow.testing import drain
from tests.support.factories import UserFactory
from tests.support.kit import ask, decide, events, flow, fresh

pytestmark = pytest.mark.django_db
DAY = timedelta(days=1)
SUE = Guest("sue@supplier.example")


@pytest.fixture
def people():
    groups = {"ana": "team", "ben": "team", "cfo": "directors", "ceo": "board", "dan": "others"}
    return {name: UserFactory(username=name, groups=[group]) for name, group in groups.items()}


def asked(by=None, **options):
    review = ask(**{"assign": "team", "edit": ["amount"], "routes": {"revise": "draft"}, **options})
    return runs.invoke(flow("draft", review), {"amount": 1}, by=by)


def who_has_it(people):
    return [name for name, user in people.items() if reviews.waiting_for(user)]


@pytest.mark.parametrize(
    "options", [{"remind": DAY}, {"remind": [0]}, {"remind": ["1d"]}, {"remind": [1] * 101}, {"delegate": "no"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(InvalidGraph, match=next(iter(options))):
        Review("OK?", **options)


def test_an_assignee_delegates_and_the_event_names_everyone(people):
    run = asked(delegate=True)
    assert access.may_reassign(people["ana"], run.pending.get())
    access.reassign(people["ana"], run.pending.get(), [people["dan"], "board", SUE])
    assert who_has_it(people) == ["ceo", "dan"]
    data = events(run, "waiting")[-1].data
    to = {"users": [str(people["dan"].pk)], "names": ["dan"], "groups": ["board"], "guests": [SUE.email]}
    assert (data["by"], data["reassigned"]) == ("ana", to)


REASONS = {
    "it is not allowed": lambda pending, people: None,
    "it was taken from them": lambda pending, people: reviews.reassign(pending, "board", by=None),
    "they have approved": lambda pending, people: reviews.answer(pending, by=people["ana"]),
    "another has claimed it": lambda pending, people: reviews.claim(pending, by=people["ben"]),
}


@pytest.mark.parametrize("reason", REASONS)
def test_who_cannot_delegate(people, reason):
    run = asked(delegate=reason != "it is not allowed", quorum=2)
    REASONS[reason](stale := run.pending.get(), people)
    assert not access.may_reassign(people["ana"], run.pending.get())
    with pytest.raises((NotAllowed, Conflict)):
        access.reassign(people["ana"], stale, people["dan"])
    assert "dan" not in who_has_it(people)


APART = {
    "a quorum": {"quorum": 2},
    "a quorum that a change raises": {"quorum": lambda amount: 1 if amount < 100 else 2},
    "a barred starter": {"allow_starter": False},
}


@pytest.mark.parametrize("rule", APART)
@pytest.mark.parametrize("permissions", [[], ["change_pendingresponse"]], ids=["an assignee", "an operator"])
def test_nobody_passes_for_another_person_by_adding_a_guest(rule, permissions):
    user, alias = UserFactory(groups=["team"], permissions=permissions), Guest("me@home.example")
    pending = asked(assign=lambda: ["team", SUE], delegate=True, **APART[rule]).pending.get()
    with pytest.raises(NotAllowed, match=f"only the application can add the guest {alias}"):
        access.reassign(user, pending, [user, SUE, alias])
    assert not reviews.waiting_for(alias)

    reviews.reassign(pending, user, by=None)
    access.reassign(user, pending, [user, SUE])  # the review's own guest can be given it back
    reviews.reassign(pending, [user, alias], by=None)
    access.reassign(user, pending, alias)  # and one who has it can keep it
    assert reviews.waiting_for(alias)


@pytest.mark.parametrize("rule", [{"quorum": 2}, {"allow_starter": False}])
def test_guests_do_not_stay_with_a_question_that_comes_back_stricter(people, rule):
    def step(ctx, amount):
        ctx.ask("pay", Review("OK?", show=["amount"], assign="team", delegate=True, **(rule if amount > 100 else {})))

    run = runs.invoke(flow(step), {"amount": 1})
    access.reassign(people["ana"], run.pending.get(), [SUE, Guest("ana@home.example")])
    runs.advance(runs.edit(run, {"amount": 500}))
    assert who_has_it(people) == ["ana", "ben"] and not reviews.waiting_for(SUE)


def test_the_second_of_two_leads_is_told_of_the_first_and_a_repeat_does_nothing(people):
    run = asked()
    seen = run.pending.get()
    for _ in range(2):
        reviews.reassign(seen, "board", by=people["ana"], assignment=seen.assignment)
    for by, to in (("ben", "board"), ("ana", "directors")):
        with pytest.raises(Conflict, match="ana reassigned this"):
            reviews.reassign(seen, to, by=people[by], assignment=seen.assignment)
    assert who_has_it(people) == ["ceo"] and len(events(run, "waiting")) == 2
    reviews.reassign(seen, "directors", by=people["ben"], assignment=run.pending.get().assignment)
    assert who_has_it(people) == ["cfo"]


def hide_from_dan(user, found):
    return found.none() if user.username == "dan" else found


def test_a_reassignment_to_nobody_who_could_answer_changes_nothing(people, settings, mailoutbox):
    run = asked(by=people["cfo"], allow_starter=False, quorum=2)
    decide(run, by=people["ana"])
    settings.AGENTFLOW = {"VISIBLE_RUNS": f"{__name__}.hide_from_dan", "BASE_URL": "https://shop.example"}
    gone = UserFactory(is_active=False)
    for to in (people["ana"], Guest(people["ana"].email), people["cfo"], people["dan"], gone, "an empty group"):
        with pytest.raises(InvalidAnswer, match="Nobody whom you named"):
            reviews.reassign(run.pending.get(), to, by=people["ceo"])
    drain()
    assert who_has_it(people) == ["ben"] and len(events(run, "waiting")) == 1 and not mailoutbox


AGAIN = {
    "changes requested": lambda run, by: decide(run, "revise", by=by),
    "an edit": lambda run, by: runs.advance(runs.edit(run, {"amount": fresh(run).state["amount"] + 1})),
}


@pytest.mark.parametrize("again", AGAIN)
def test_a_reassigned_question_stays_with_its_people(people, again):
    run = asked()
    reviews.reassign(run.pending.get(), people["dan"], by=people["ana"])
    for _ in range(2):
        AGAIN[again](run, people["dan"])
        assert who_has_it(people) == ["dan"]
    assert run.responses.count() == 3


@pytest.mark.parametrize("again", AGAIN)
def test_someone_from_whom_it_was_taken_reads_no_later_version(people, again):
    run = asked()
    first = reviews.reassign(run.pending.get(), people["cfo"], by=None)
    reviews.reassign(first, people["dan"], by=None)
    AGAIN[again](run, people["dan"])
    assert list(access.own_responses(people["cfo"])) == [first]


@pytest.mark.parametrize("again", AGAIN)
def test_an_escalated_question_stays_and_goes_on_from_there(people, again):
    run = asked(deadline=DAY, on_deadline=Escalate("directors", 3 * DAY, Escalate("board")))
    drain(advance=DAY)
    AGAIN[again](run, people["cfo"])
    drain(advance=2 * DAY)
    assert who_has_it(people) == ["cfo"]
    drain(advance=DAY)
    assert who_has_it(people) == ["ceo"]


def test_values_for_which_the_review_names_others_go_to_those(people):
    run = asked(assign=lambda amount: "team" if amount < 100 else "board")
    reviews.reassign(run.pending.get(), people["dan"], by=None)
    runs.advance(runs.edit(run, {"amount": 500}))
    assert who_has_it(people) == ["ceo"]


def test_after_an_approval_a_loop_asks_the_reviews_own_people(people):
    def step(ctx):
        ctx.ask("first", Review("OK?", assign="team"))

    run = runs.invoke(flow(step, ask("first", assign="team")))
    reviews.reassign(run.pending.get(), people["dan"], by=None)
    decide(run, by=people["dan"])
    assert who_has_it(people) == ["ana", "ben"]


def test_a_change_that_leaves_too_few_is_put_to_the_reviews_own_people_too(people):
    run = asked(assign=lambda: ["team", SUE], quorum=2)
    decide(run, by=people["ana"])
    reviews.reassign(run.pending.get(), people["dan"], by=None)
    decide(run, by=people["dan"], changes={"amount": 2})
    assert who_has_it(people) == ["ana", "ben"] and not reviews.waiting_for(SUE)
    assert decide(run, by=people["ben"]).state["amount"] == 2


def test_an_edit_that_bars_its_only_assignee_is_put_to_the_reviews_own_people(people):
    run = asked(allow_starter=False)
    reviews.reassign(run.pending.get(), people["dan"], by=None)
    runs.advance(runs.edit(run, {"amount": 2}, by=people["dan"]))
    assert who_has_it(people) == ["ana", "ben"]
