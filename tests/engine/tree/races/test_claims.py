"""One holder, and one reassignment, however many reach for a question at once."""

from functools import partial

from agentflow import AlreadyAnswered, Conflict, Guest, access, reviews, runs
from tests.engine.tree.races import flows
from tests.engine.tree.races.racing import ROUNDS, race, refusals, winners
from tests.support.factories import UserFactory


def test_of_two_claims_and_an_answer_one_wins():
    ann, bob, cat = UserFactory.create_batch(3, groups=["managers"])
    for _ in ROUNDS:
        pending = runs.invoke(flows.single, {"amount": 100}).pending.get()
        verbs = {ann: reviews.claim, bob: reviews.claim, cat: reviews.answer}

        outcomes = race(*(partial(verb, pending, by=by) for by, verb in verbs.items()))

        [won] = winners(outcomes)
        winner = won.claimed_by or cat
        assert all(isinstance(one, Conflict) and winner.username in str(one) for one in refusals(outcomes))


def test_of_two_reassignments_of_what_both_saw_one_wins():
    leads = UserFactory.create_batch(2)
    for _ in ROUNDS:
        pending = runs.invoke(flows.single, {"amount": 100}).pending.get()

        outcomes = race(*(partial(reviews.reassign, pending, by, by=by, assignment=pending.assignment) for by in leads))

        [refusal] = refusals(outcomes)
        assert pending.assignees.get(current=True).user.username in str(refusal)


def test_a_guest_and_their_own_account_approve_once_between_them():
    ann = UserFactory(groups=["managers"])
    for _ in ROUNDS:
        pending = runs.invoke(flows.double, {"amount": 100}).pending.get()
        reviews.reassign(pending, [ann, guest := Guest(ann.email)], by=None)

        outcomes = race(*(partial(reviews.answer, pending, by=by) for by in (ann, guest)))

        assert [type(one) for one in refusals(outcomes)] == [AlreadyAnswered]
        assert [one.status for one in winners(outcomes)] == ["open"] and pending.decisions.count() == 1


def test_no_claim_outlasts_the_reassignment_or_the_change_that_it_raced():
    ann, bob = UserFactory.create_batch(2, groups=["managers"])
    heir, operator = UserFactory(), UserFactory(permissions=["change_pendingresponse"])
    for _ in ROUNDS:
        run = runs.invoke(flows.double, {"amount": 100})
        pending = run.pending.get()

        race(
            partial(reviews.claim, pending, by=ann),
            partial(reviews.answer, pending, by=bob, changes={"amount": 90}),
            partial(access.reassign, operator, pending, heir),
        )

        now = run.pending.get()
        assert now.claimed_by is None
        assert reviews.waiting_for(heir if now == pending else ann).filter(pk=now.pk).exists()
