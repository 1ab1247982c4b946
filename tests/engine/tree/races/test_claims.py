"""One holder, and one reassignment, however many reach for a question at once."""

from functools import partial

from agentflow import Conflict, reviews, runs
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
