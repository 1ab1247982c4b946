"""Branches that run at once share one budget. Each costs 3, and the limit is 10."""

from functools import partial

from agentflow import reviews, runs
from tests.engine.tree.races import flows
from tests.engine.tree.races.racing import ROUNDS, race
from tests.engine.worker.probe import written


def worked_on_four_threads(graph):
    run = runs.invoke(graph, {"items": list(range(6))}, pause_before=["buy"])
    runs.resume(run)
    race(*[partial(runs.advance, run)] * 4)
    run.refresh_from_db()
    return run


def test_parallel_branches_cannot_overspend_together():
    for _ in ROUNDS:
        run = worked_on_four_threads(flows.spending)

        assert (run.status, run.spent, written(run)) == ("failed", 9, ["buy"] * 3)
        assert run.error.startswith("BudgetExceeded")


def test_parallel_branches_ask_for_more_once():
    for _ in ROUNDS:
        run = worked_on_four_threads(flows.asking_to_spend)
        assert (run.status, run.spent, written(run)) == ("waiting", 9, ["buy"] * 3)

        reviews.answer(run.pending.get(), by=None)
        race(*[partial(runs.advance, run)] * 3)

        run.refresh_from_db()
        assert (run.status, run.spent, written(run)) == ("completed", 18, ["buy"] * 6)
