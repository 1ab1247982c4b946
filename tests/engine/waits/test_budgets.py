from decimal import Decimal

import pytest

from agentflow import Budget, Recover, Retry, Review, runs
from agentflow.testing import drain
from tests.support.factories import UserFactory
from tests.support.kit import after, ask, boom, chain, decide, each, flaky, flow, fresh, node

pytestmark = pytest.mark.django_db
MORE = Review("More for {text}?", assign="finance")


def costing(*costs):
    return [node(f"s{number}", cost=cost) for number, cost in enumerate(costs)]


def is_over(run):
    return run.status == "failed" and run.error.startswith("BudgetExceeded")


def test_a_budget_can_be_spent_exactly():
    run = runs.invoke(flow(*costing(0.1, lambda amount: amount, 0), budget=Budget(0.3)), {"amount": "0.2"})
    assert (run.status, run.spent) == ("completed", Decimal("0.3"))


def test_failed_attempts_count_and_going_over_is_not_retried():
    step, attempts = flaky(9, cost=4, retry=Retry(9, 0, classify=lambda _: True))
    run = runs.invoke(flow(step, budget=Budget(10), on_error=lambda _: Recover.retry()))
    assert is_over(run) and (attempts, run.spent) == ([1, 2], 8)


def test_real_spend_replaces_the_estimate_and_survives_a_rollback():
    def step(ctx):
        ctx.spend("0.25")
        ctx.spend(1)
        boom()

    run = runs.invoke(flow(node("step", step, cost=5)))
    assert run.spent == Decimal("1.25")
    assert runs.advance(runs.retry(run)).spent == Decimal("2.5")


def test_spending_with_no_estimate_stops_the_next_attempt():
    run = runs.invoke(flow(node("a", lambda ctx: ctx.spend(11)), "b", budget=Budget(10)))
    assert is_over(run) and (run.spent, run.next) == (11, ["b"])


@pytest.mark.parametrize("amount", [-1, float("nan"), None, "much"])
def test_an_unknown_or_negative_cost_is_not_zero(amount):
    for step in (node("a", cost=lambda: amount), node("a", lambda ctx: ctx.spend(amount))):
        assert runs.invoke(flow(step, budget=Budget(10))).status == "failed"


def test_retry_with_a_larger_budget_goes_on():
    run = runs.invoke(flow(*costing(4, 4, 4), budget=Budget(100)), budget=5)
    assert is_over(runs.advance(runs.retry(run)))
    run = runs.advance(runs.retry(run, budget=Budget(12)))
    assert (run.status, run.spent) == ("completed", 12)


def test_the_whole_tree_shares_one_budget():
    run = runs.invoke(each(node("sub", chain(*costing(4))), budget=Budget(10)), {"items": [1, 2, 3, 4]})
    assert is_over(run) and run.spent == 8
    assert sorted(child.spent for child in run.children.all()) == [0, 0, 4, 4]
    assert runs.advance(runs.retry(run, budget=16)).status == "completed"


def test_a_subgraphs_budget_binds_within_its_parents():
    run = runs.invoke(flow(node("sub", chain(*costing(4, 4), budget=Budget(5))), budget=Budget(100)))
    assert is_over(run) and run.spent == 4


def test_the_advice_to_retry_with_a_larger_budget_holds_for_a_subgraphs_budget():
    run = runs.invoke(flow(node("sub", chain(*costing(4, 4), budget=Budget(5)))))
    assert runs.advance(runs.retry(run, budget=100)).status == "completed"


@pytest.mark.parametrize("at_start", [False, True])
def test_each_approval_grants_the_limit_once_more(at_start):
    budget, clerk = Budget(5, ask=MORE), UserFactory(groups=["finance"])
    graph = flow(*costing(4, 4, 4), budget=None if at_start else budget)
    run = runs.invoke(graph, {"text": "ads"}, budget=budget if at_start else None)
    assert (run.pending.get().kind, run.pending.get().title, run.spent) == ("budget", "More for ads?", 4)
    assert (decide(run, by=clerk).status, fresh(run).spent) == ("waiting", 8)
    assert (decide(run, "reject", by=clerk).status, fresh(run).spent) == ("rejected", 8)


def test_branches_share_one_question_and_one_grant():
    run = runs.invoke(each(*costing(4), budget=Budget(10, ask=MORE)), {"items": [1, 2, 3, 4, 5, 6], "text": "x"})
    assert (run.pending.count(), run.spent) == (1, 8)
    assert (decide(run).status, fresh(run).spent) == ("waiting", 20)
    assert (decide(run).status, fresh(run).spent) == ("completed", 24)


def test_a_budget_question_does_not_stand_in_for_a_gate_nor_repeat_it():
    run = runs.invoke(flow(node("a", cost=8, approval=Review("Go?")), budget=Budget(5, ask=MORE)))
    kinds = []
    while run.status == "waiting":
        kinds.append(run.pending.get().kind)
        run = decide(run)
    assert (kinds, run.spent) == (["review", "budget"], 8)


def test_a_budget_question_can_expire():
    run = runs.invoke(flow(*costing(8), budget=Budget(5, ask=Review("More?", deadline=60))))
    drain(advance=60)
    assert (fresh(run).status, fresh(run).spent) == ("rejected", 0)


def test_an_edit_does_not_reset_what_was_spent():
    run = runs.invoke(flow(*costing(4, 4), budget=Budget(5)))
    assert is_over(runs.advance(runs.retry(runs.edit(run, {"n": 1}))))


def test_a_fork_has_the_limit_and_nothing_spent():
    run = runs.invoke(flow(*costing(4, 4, 4), ask()), budget=5)
    fork = runs.advance(runs.fork(after(run, "s0")))
    assert is_over(fork) and (fork.spent, fork.next, fresh(run).spent) == (4, ["s2"], 4)


def test_retry_takes_the_question_of_the_budget_that_it_is_given():
    run = runs.invoke(flow(*costing(4, 4, 4)), {"text": "x"}, budget=5)
    assert runs.advance(runs.retry(run, budget=Budget(8, ask=MORE))).status == "waiting"
