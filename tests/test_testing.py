"""agentflow.testing, as a host uses it."""

from datetime import timedelta

import pytest
from django.test import TestCase, override_settings
from django.utils import timezone

from agentflow import Retry, Review, Sleep, reviews, runs, upkeep
from agentflow.testing import assert_path, drain
from tests.support.factories import UserFactory
from tests.support.kit import ask, boom, each, events, flow, fresh, node, paid, pay


def journey():
    """A run that uses everything that a worker would do on another connection, or later."""

    def call(ctx, item):
        pay(item)
        ctx.emit("calling", wait=True)
        ctx.spend(1)
        first = ctx.once("first", lambda: ctx.attempt)
        if ctx.attempt == 1:
            raise TimeoutError
        return {"total": first}

    async def greet(ctx):
        return {"log": [ctx.user.username]}

    gated = node("call", call, approval=Review("?", assign="managers", deadline=3600), retry=Retry(2, 60))
    user = UserFactory(username="alice", groups=["managers"])
    run = runs.start(each(gated, node("nap", Sleep(60)), greet), {"items": [5]}, by=user)
    drain()
    reviews.answer(reviews.waiting_for(user).get(), by=user)
    drain()
    for _ in range(2):
        assert fresh(run).status != "completed"
        drain(advance=timedelta(minutes=1))
    run = fresh(run)
    assert run.state == {"items": [5], "total": 1, "log": ["split", "alice", "join"]}
    assert (paid(), run.spent, len(events(run, "custom"))) == ([5], 2, 2)
    assert_path(run, ["split", "call", "nap", greet, "join"])
    return run


class UnderDjangosTestCase(TestCase):
    def test_drain_runs_the_real_engine(self):
        journey()

    def test_a_failed_step_leaves_the_tests_transaction_usable(self):
        run = runs.invoke(flow(node("step", lambda: pay(1) or pay(None))))
        assert (run.error.partition(":")[0], paid()) == ("IntegrityError", [])

    @override_settings(TIME_ZONE="America/Los_Angeles", USE_TZ=False)
    def test_a_host_without_time_zones_gets_local_naive_times(self):
        before, run = timezone.now(), journey()
        moments = [one.created_at for one in (*run.history(), *events(run), runs.tag("flow", run.thread))]
        assert all(before <= moment <= timezone.now() for moment in moments)
        assert [sum(upkeep.prune(timedelta(hours=hours))) for hours in (1, 0)] == [0, 1]


def test_drain_under_the_db_fixture(db):
    journey()


def test_drain_with_real_commits(transactional_db):
    journey()


def test_invoke_moves_only_its_own_run_and_drain_moves_all(db):
    others = [runs.start(flow("a", name=name)) for name in "xy"]
    runs.invoke("x")
    assert [fresh(run).status for run in others] == ["queued"] * 2
    drain()
    assert [fresh(run).status for run in others] == ["completed"] * 2


def test_assert_path_prints_both_lists(db):
    run = runs.invoke(flow("a", ask(when=lambda: False), "b", boom))
    assert_path(run, ["a", "b"])
    with pytest.raises(AssertionError, match=r"(?s)\['b', 'a'\].*\['a', 'b'\].*boom"):
        assert_path(run, ["b", "a"])
