"""One decision, however many people and timers reach for a question at once."""

from functools import partial

import pytest

from agentflow import AlreadyAnswered, Conflict, reviews, runs
from agentflow.models import Run, Tag
from agentflow.testing import drain
from tests.bank.models import Ledger
from tests.engine.tree.races import flows
from tests.engine.tree.races.racing import ROUNDS, race, refusals, winners
from tests.engine.worker.probe import written
from tests.support.factories import UserFactory


@pytest.fixture
def managers():
    return UserFactory.create_batch(3, groups=["managers"])


def asked(graph):
    run = runs.invoke(graph, {"amount": 100})
    return run, run.pending.get()


def paid(run):
    return [row.amount for row in Ledger.objects.filter(key=run.thread)]


def test_of_two_approvals_one_wins_and_its_amount_is_paid_once(managers):
    ann, bob, _ = managers
    for _ in ROUNDS:
        run, pending = asked(flows.single)

        outcomes = race(
            partial(reviews.answer, pending, by=ann, changes={"amount": 1}),
            partial(reviews.answer, pending, by=bob, changes={"amount": 2}),
        )

        [refusal] = refusals(outcomes)
        winner, amount = (bob, 2) if outcomes[0] is refusal else (ann, 1)
        assert isinstance(refusal, AlreadyAnswered)
        assert winner.username in str(refusal)
        assert pending.decisions.get().by == winner
        assert runs.advance(run).status == "completed"
        assert paid(run) == [amount]


def test_approve_against_reject_pays_or_declines_and_never_both(managers):
    ann, bob, _ = managers
    for _ in ROUNDS:
        run, pending = asked(flows.single)

        outcomes = race(partial(reviews.answer, pending, by=ann), partial(reviews.answer, pending, "reject", by=bob))

        [refusal] = refusals(outcomes)
        assert isinstance(refusal, AlreadyAnswered)
        expected = ("reject", "rejected", []) if outcomes[0] is refusal else ("approve", "completed", [100])
        assert (pending.decisions.get().decision, runs.advance(run).status, paid(run)) == expected


def test_three_approvals_at_once_fill_a_quorum_of_two_exactly(managers):
    for _ in ROUNDS:
        run, pending = asked(flows.double)

        outcomes = race(*(partial(reviews.answer, pending, by=manager) for manager in managers))

        assert [type(refusal) for refusal in refusals(outcomes)] == [AlreadyAnswered]
        assert pending.decisions.count() == 2
        assert runs.advance(run).status == "completed"
        assert paid(run) == [100]


def test_a_double_click_is_one_vote_of_a_quorum(managers):
    for _ in ROUNDS:
        run, pending = asked(flows.double)

        outcomes = race(*[partial(reviews.answer, pending, by=managers[0])] * 2)

        assert len(winners(outcomes)) == pending.decisions.count() == 1
        assert runs.advance(run).status == "waiting"


def test_an_approval_never_pays_an_amount_edited_at_the_same_moment(managers):
    for _ in ROUNDS:
        run, pending = asked(flows.single)

        approval, edit = race(
            partial(reviews.answer, pending, by=managers[0]), partial(runs.edit, run, {"amount": 9000})
        )

        run = runs.advance(run)
        if isinstance(edit, Conflict):
            assert (run.status, paid(run)) == ("completed", [100])
        else:
            assert (run.status, paid(run)) == ("waiting", [])
            assert run.pending.get().values == {"amount": 9000}
        assert len(refusals([approval, edit])) <= 1


def test_two_branches_answered_at_once_join_once():
    def answer_and_work(pending):
        reviews.answer(pending, by=None)
        runs.advance(pending.run.parent)

    for _ in ROUNDS:
        run = runs.invoke(flows.branching)

        assert race(*(partial(answer_and_work, pending) for pending in run.pending)) == [None, None]

        run.refresh_from_db()
        assert run.status == "completed"
        assert run.state["log"] == ["split", "left", "right", "join"]
        assert written(run) == ["join", "left", "right", "split"]


def test_one_branch_rejected_as_the_other_is_approved_rejects_the_run():
    for _ in ROUNDS:
        run = runs.invoke(flows.branching)
        left, right = run.pending

        race(
            lambda left=left, run=run: (reviews.answer(left, by=None), runs.advance(run)),
            partial(reviews.answer, right, "reject", by=None),
        )

        run = runs.advance(run)
        assert (run.status, list(run.pending)) == ("rejected", [])
        assert "join" not in written(run)
        assert Tag.objects.get(thread=run.thread).outcome == "rejected"


def test_answer_expiry_and_cancel_give_one_outcome(managers):
    for _ in ROUNDS:
        run, pending = asked(flows.expiring)
        Run.objects.filter(pk=run.pk).update(due=1)  # the deadline has passed, and no worker has noticed yet

        answer, _, cancel = race(
            partial(reviews.answer, pending, by=managers[0]), drain, partial(runs.cancel, run), jitter=0.02
        )

        run = runs.advance(run)
        pending.refresh_from_db()
        decisions = [decision.decision for decision in pending.decisions.all()]
        assert (pending.status, decisions, run.status, paid(run)) in [
            ("answered", ["approve"], "completed", [100]),
            ("answered", ["approve"], "cancelled", []),
            ("expired", ["reject"], "rejected", []),
            ("withdrawn", [], "cancelled", []),
        ]
        assert isinstance(answer, AlreadyAnswered) == (pending.status != "answered")
        assert isinstance(cancel, Conflict) == (run.status != "cancelled")
        assert Tag.objects.get(thread=run.thread).outcome == run.status
        kinds = [event.kind for event in runs.stream(run)]
        assert [kind for kind in kinds if kind in ("completed", "cancelled", "rejected")] == [run.status] == kinds[-1:]
