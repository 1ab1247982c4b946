"""One of those who share a queue says that they are on it."""

from datetime import timedelta

import pytest

from agentflow import AlreadyAnswered, Conflict, Escalate, Guest, NotAllowed, access, reviews, runs
from agentflow.testing import drain
from tests.support.factories import UserFactory
from tests.support.kit import ask, decide, flow

pytestmark = pytest.mark.django_db
HOUR = timedelta(hours=1)
SUE = Guest("sue@supplier.example")


@pytest.fixture
def team():
    return [UserFactory(username=name, groups=["team"]) for name in ("ana", "ben")]


def claimed(by, **options):
    run = runs.invoke(flow(ask(assign=lambda: ["team", SUE], **options)))
    return run, reviews.claim(run.pending.get(), by=by)


def test_a_claim_keeps_others_off_and_names_its_holder(team):
    ana, ben = team
    run, pending = claimed(ana)
    assert pending.claimed_by == ana and list(reviews.waiting_for(ana)) == list(access.taken(ben)) == [pending]
    assert not (reviews.waiting_for(ben) or reviews.waiting_for(SUE) or access.taken(ana))
    for verb, by in ((reviews.claim, ben), (reviews.unclaim, ben), (reviews.answer, ben), (reviews.answer, SUE)):
        with pytest.raises(Conflict, match="ana has claimed this"):
            verb(pending, by=by)
    assert decide(run, by=ana).status == "completed"
    with pytest.raises(AlreadyAnswered):
        reviews.claim(pending, by=ben)


ENDS = {
    "letting go": lambda pending, ana: reviews.unclaim(pending, by=ana),
    "the application": lambda pending, ana: reviews.unclaim(pending, by=None),
    "one approval of two": lambda pending, ana: reviews.answer(pending, by=ana),
    "a reassignment": lambda pending, ana: reviews.reassign(pending, "team", by=None),
    "four hours": lambda pending, ana: drain(advance=4 * HOUR),
    "the holder's deletion": lambda pending, ana: ana.delete(),
}


@pytest.mark.parametrize("end", ENDS)
def test_what_ends_a_claim(team, end):
    ana, ben = team
    run, pending = claimed(ana, quorum=2)
    ENDS[end](pending, ana)
    assert run.pending.get().claimed_by is None and list(reviews.waiting_for(ben)) == [pending]
    assert reviews.claim(pending, by=ben).claimed_by == ben


def test_claiming_again_renews_it(team):
    run, pending = claimed(team[0])
    drain(advance=3.9 * HOUR)
    assert run.pending.get().claimed_by == team[0]
    reviews.claim(pending, by=team[0])
    drain(advance=3.9 * HOUR)
    assert run.pending.get().claimed_by == team[0]


def test_a_claim_stops_neither_a_deadline_nor_the_application(team):
    run, pending = claimed(team[0], deadline=HOUR, on_deadline=Escalate("team"))
    drain(advance=HOUR)
    assert reviews.claim(pending, by=team[1]).claimed_by == team[1]
    assert decide(run).status == "completed"


def test_only_someone_who_may_answer_claims_or_learns_of_a_claim(team):
    run, pending = claimed(team[0], quorum=2)
    stranger = UserFactory()
    for verb, by in ((reviews.claim, stranger), (reviews.unclaim, stranger), (reviews.claim, None)):
        with pytest.raises(NotAllowed):
            verb(pending, by=by)
    decide(run, by=team[0])
    with pytest.raises(AlreadyAnswered):
        reviews.claim(pending, by=team[0])
