"""Limits in one process, with the clock moved by `drain`."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection

from agentflow import Budget, InvalidGraph, Limit, Retry, Review, reviews, runs
from agentflow.engine.execution.driver import drive
from agentflow.engine.execution.lease import Lease
from agentflow.engine.queue import claims, lines, places
from agentflow.engine.waits import budgets
from agentflow.health import health
from agentflow.models import Run
from agentflow.models.limits import Line, Place
from agentflow.testing import drain
from tests.bank.models import Account
from tests.support.kit import boom, chain, each, flaky, flow, fresh, node
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db
HOURLY = Limit("gateway", rate=1, per=timedelta(hours=1))
ONE = Limit("one", concurrency=1)
PAYEE = Limit("payee", concurrency=1, key=lambda text: text)


def limited(*limits, name="flow", **options):
    """A graph of one step, and the `n` of each of its attempts."""
    seen = []
    return flow(node("call", lambda n=0: seen.append(n), limits=limits, **options), name=name), seen


def occupy(*limits, **state):
    """The places of an attempt that goes on elsewhere."""
    run = runs.start(flow("a", name="elsewhere"), at=10**6)
    held, _ = places.admit(run, lines.needed(limits, state))
    held.start()
    return held


def test_a_rate_holds_across_graphs_and_an_outage_earns_no_burst():
    limit = Limit("gateway", rate=3, per=60)
    (first, one), (second, other) = limited(limit), limited(limit, name="other")
    for graph in [first, second] * 5:
        runs.start(graph)
    counts = []
    for seconds in (0, 50, 10, 86400, 60):
        drain(advance=seconds)
        counts.append(len(one + other))
    assert counts == [3, 3, 6, 9, 10]


def test_a_waiter_is_queued_says_why_and_uses_nothing(settings):
    graph = flow(node("call", limits=[HOURLY], cost=1), budget=Budget(5))
    runs.invoke(graph)
    run = runs.invoke(graph)
    assert (run.status, run.reason) == ("queued", "Waiting for the limit gateway (1 in 3600 s)")
    assert (run.spent, run.attempt, run.next) == (0, 0, ["call"])
    settings.AGENTFLOW = {"LEASE": 1e-9}
    assert health().ok
    assert claims.claim(1) == []
    settings.AGENTFLOW = {}
    drain(advance=3600)
    run = fresh(run)
    assert (run.status, run.reason, run.spent, run.head.attempt) == ("completed", "", 1, 1)


def test_each_attempt_counts_against_a_rate():
    step, attempts = flaky(1, limits=[HOURLY], retry=Retry(delay=0))
    run = runs.invoke(flow(step))
    assert (attempts, run.status) == ([1], "queued")
    drain(advance=3600)
    assert (attempts, fresh(run).status) == ([1, 2], "completed")


def test_a_line_follows_priority_then_lanes_then_arrival():
    graph, seen = limited(ONE)
    held = occupy(ONE)
    for n, options in enumerate([*[{"lane": "big"}] * 4, {"lane": "small"}, {"priority": 1}, {"priority": -1}]):
        runs.invoke(graph, {"n": n}, **options)
    held.leave()
    drain()
    assert (seen[0], sorted(seen[1:3]), seen[3:]) == (5, [0, 4], [1, 2, 3, 6])


@pytest.mark.postgres
def test_nobody_joins_a_line_that_was_emptied_after_they_had_looked(transactional_db):
    graph, _ = limited(ONE)
    held = occupy(ONE)
    runs.invoke(graph)
    runs.start(graph)
    [late], gate = claims.claim(1), connection.copy()

    def hold_back(execute, sql, params, many, context):
        """The statement takes its snapshot, and then waits."""
        sql = sql.replace("AND is_wanted FOR", "AND is_wanted AND pg_advisory_xact_lock(7) IS NOT NULL FOR")
        return execute(sql, params, many, context)

    def join():
        with connection.execute_wrapper(hold_back):
            places.admit(late, lines.needed([ONE], {}))
        connection.close()

    def is_held_back():
        with gate.cursor() as cursor:
            cursor.execute("SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND objid = 7 AND NOT granted")
            return cursor.fetchone()

    gate.cursor().execute("SELECT pg_advisory_lock(7)")
    with ThreadPoolExecutor(1) as thread:
        joining = thread.submit(join)
        try:
            wait_until(is_held_back)
            Run.objects.filter(wait="limit").update(status="cancelled")
            Line.objects.update(size=2)
            lines.serve_one(Line.objects.get().pk)
            assert not Line.objects.get().is_wanted
        finally:
            gate.close()
    joining.result()
    held.leave()
    assert fresh(late).due is not None


def test_a_newcomer_does_not_pass_the_line():
    graph, seen = limited(ONE)
    held = occupy(ONE)
    runs.invoke(graph, {"n": 1})
    held.leave()
    assert runs.invoke(graph, {"n": 2}).status == "queued"
    drain()
    assert seen == [1, 2]


def test_one_full_key_holds_up_no_other_and_uses_none_of_a_wider_limit():
    graph, seen = limited(Limit("gateway", rate=2, per=60), PAYEE)
    held = occupy(PAYEE, text="ann")
    waiting = [runs.invoke(graph, {"n": 1, "text": " ann"}) for _ in range(3)]
    assert {run.reason for run in waiting} == {"Waiting for the limit payee (1 at once for each key)"}
    assert runs.invoke(graph, {"n": 2, "text": "bob"}).status == "completed"
    held.leave()
    drain()
    assert seen == [2, 1]
    drain(advance=60)
    assert seen == [2, 1, 1, 1]


def test_a_run_that_needs_two_busy_limits_is_not_passed_between_them_for_ever():
    a, b = Limit("a", rate=1, per=10), Limit("b", rate=1, per=10)
    both, seen = limited(a, b)
    only_a, only_b = limited(a, name="only_a")[0], limited(b, name="only_b")[0]
    for graph in (only_a, only_b):
        for _ in range(30):
            runs.start(graph)
        drain(advance=5)
    runs.start(both)
    for _ in range(40):
        drain(advance=5)
    assert seen == [0]
    assert runs.incomplete(only_a).exists()


def test_a_key_may_be_a_row():
    limit = Limit("account", rate=1, per=60, key=lambda account: (account, "out"))
    graph, _ = limited(limit)
    ann, bob = Account.objects.create(name="same"), Account.objects.create(name="same")
    assert [runs.invoke(graph, {"account": one}).status for one in (ann, bob, ann)] == [*["completed"] * 2, "queued"]


@pytest.mark.parametrize(
    ("key", "error"),
    [(lambda n: 1 // n, "ZeroDivision"), (lambda n: n or object(), "'keyed'"), (lambda n: n or Account(), "'keyed'")],
)
def test_a_bad_key_fails_its_own_run_alone(key, error):
    graph, seen = limited(Limit("keyed", concurrency=1, key=key))
    bad, good = runs.start(graph, {"n": 0}), runs.start(graph, {"n": 1})
    drain()
    assert (fresh(bad).status, fresh(good).status, seen) == ("failed", "completed", [1])
    assert error in fresh(bad).error


@pytest.mark.parametrize("action", [boom, lambda ctx: ctx.ask("ok", Review("OK?")), lambda: None])
def test_a_place_is_given_back_however_the_attempt_ends(action):
    runs.invoke(flow(node("call", action, limits=[ONE])))
    assert (Line.objects.count(), Place.objects.count()) == (0, 0)


def test_an_attempt_that_never_starts_uses_none_of_a_rate():
    graph = flow(node("call", limits=[HOURLY], cost=2))
    assert "BudgetExceeded" in runs.invoke(graph, budget=1).error
    assert runs.invoke(graph).status == "completed"


def test_a_crash_frees_its_place_with_its_lease():
    graph, seen = limited(ONE)
    occupy(ONE)
    runs.start(graph)
    drain(advance=29)
    assert seen == []
    drain(advance=1)
    assert seen == [0]


def test_a_waiter_can_be_paused_cancelled_and_edited():
    graph, seen = limited(PAYEE)
    held = occupy(PAYEE, text="ann")
    paused, cancelled, edited, last = (runs.invoke(graph, {"n": n, "text": "ann"}) for n in range(4))
    assert runs.pause(paused).status == "waiting"
    assert runs.cancel(cancelled).status == "cancelled"
    assert runs.advance(runs.edit(edited, {"text": "bob"})).status == "completed"
    held.leave()
    assert runs.advance(last).status == "completed"
    assert runs.advance(runs.resume(paused)).status == "completed"
    assert seen == [2, 3, 0]


def test_a_pause_between_the_claim_and_the_line_is_not_put_off():
    graph, _ = limited(ONE)
    occupy(ONE)
    run = runs.start(graph)
    [claimed] = claims.claim(1)
    runs.pause(run)
    drive(Lease(claimed, shared=False))
    assert fresh(run).reason == "Paused before call"


def test_a_call_that_is_not_used_passes_to_the_next():
    seen = []
    graph = each(node("call", lambda item: seen.append(item), limits=[ONE]))
    held = occupy(ONE)
    first, second, third = (runs.invoke(graph, {"items": [item]}) for item in (1, 2, 3))
    runs.pause(first)  # its branch pauses when it is called
    held.leave()
    drain()
    assert (fresh(first).status, seen) == ("waiting", [2, 3])

    held = occupy(ONE)
    second, third = (runs.invoke(graph, {"items": [item]}) for item in (4, 5))
    held.leave()
    runs.cancel(second)  # called, and never claimed
    drain(advance=5)
    assert fresh(third).status == "completed"


def test_an_undo_waits_for_its_steps_limits():
    undone = []
    run = runs.invoke(flow(node("pay", limits=[HOURLY], undo=lambda: undone.append(1)), boom))
    run = runs.advance(runs.cancel(run))
    assert (run.status, run.reason) == ("queued", "Undoing pay. Waiting for the limit gateway (1 in 3600 s)")
    drain(advance=3600)
    assert (fresh(run).status, undone) == ("cancelled", [1])


@pytest.mark.parametrize(
    "now",
    [None, {"rate": 9, "per": 3600}, {"concurrency": 1}, {"rate": 1, "per": 1e-9}, {"rate": 1, "key": lambda n: n}],
)
def test_a_deploy_that_eases_a_limit_lets_its_waiters_go_in_order(now):
    graph, _ = limited(HOURLY)
    for n in range(4):
        runs.invoke(graph, {"n": n})
    _, seen = limited(*[Limit("gateway", **now)] if now else [])
    drain()
    assert seen == [1, 2, 3]


def test_a_deploy_reaches_the_waiters_of_one_step_and_a_longer_period_counts_earlier_starts():
    kept, freed = limited(HOURLY, name="kept")[0], limited(HOURLY, name="freed")[0]
    _, waiter, other = runs.invoke(kept), runs.invoke(kept), runs.invoke(freed)
    limited(name="freed")
    drain()
    assert (fresh(waiter).status, fresh(other).status) == ("queued", "completed")
    limited(Limit("gateway", rate=1, per=7200), name="kept")
    drain()
    drain(advance=3601)
    assert fresh(waiter).reason == "Waiting for the limit gateway (1 in 7200 s)"


def test_a_run_that_was_just_approved_goes_to_the_front_of_a_line():
    graph, seen = limited(ONE, approval=Review("OK?", when=lambda n: n == 9))
    held = occupy(ONE)
    gated, *_ = [runs.invoke(graph, {"n": n}) for n in (9, 1, 2)]
    reviews.answer(gated.pending.get(), "approve", by=None)
    drive(Lease(claims.claim(1)[0], shared=False))
    held.leave()
    drain()
    assert seen == [9, 1, 2]


def test_those_that_a_limit_has_called_take_turns_with_other_runs():
    graph, _ = limited(Limit("gateway", rate=5, per=60))
    for _ in range(10):
        runs.invoke(graph)
    lines.move_clocks(60)
    lines.serve_due()
    short = runs.start(flow("a", name="short"))
    assert short in claims.claim(2)


def test_a_run_holds_no_room_in_its_worker_while_it_asks_for_a_place_or_a_budget(monkeypatch):
    runs.start(flow(node("call", limits=[ONE], cost=1), budget=Budget(5)))
    lease, room, seen = Lease(claims.claim(1)[0], shared=False), [], []
    lease.begin_step, lease.end_step = lambda: not room.append(1), room.clear
    for module, name in ((places, "admit"), (budgets, "reserve")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, real=real: seen.append(len(room)) or real(*given))
    drive(lease)
    assert seen == [0, 0]


def test_nothing_is_left_once_a_rate_has_passed():
    graph, _ = limited(Limit("keyed", rate=1, key=lambda n: n))
    for n in (1, 2, 2):
        runs.invoke(graph, {"n": n})
    drain(advance=1)
    drain(advance=31)
    assert not runs.incomplete().exists()
    assert (Line.objects.count(), Place.objects.count()) == (0, 0)


def test_a_worker_of_format_1_does_not_take_a_limited_run_for_its_own():
    assert runs.start(limited(ONE)[0]).version > 1000
    assert runs.start(flow("a")).version == 1


def test_a_run_with_no_limit_never_reads_their_tables(django_assert_max_num_queries):
    limited(ONE, name="other")
    with django_assert_max_num_queries(100) as seen:
        assert runs.advance(runs.start(flow("a", "b"))).status == "completed"
    assert not [one for one in seen.captured_queries if "agentflow_line" in one["sql"] or "_place" in one["sql"]]
    assert Run.objects.count() == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "has no bound"),
        ({"rate": -1}, "1 or more"),
        ({"concurrency": 0}, "1 or more"),
        ({"concurrency": 10**10}, "at most"),
        ({"rate": 0.5}, "rate=1, per=2"),
        ({"rate": "5"}, "whole number"),
        ({"rate": 1, "per": 0}, "more than 0"),
        ({"rate": 1, "per": -1}, "not negative"),
        ({"rate": 1, "per": float("nan")}, "seconds or a timedelta"),
        ({"concurrency": 1, "per": 60}, "only to a rate"),
        ({"rate": 1, "key": "payee"}, "function of state"),
    ],
)
def test_a_bad_limit_is_refused_by_name(options, message):
    with pytest.raises(InvalidGraph, match=f"'gateway'.*{message}"):
        Limit("gateway", **options)


def test_two_definitions_of_one_name_are_refused():
    def made(scale):
        return Limit("gateway", rate=1, per=timedelta(hours=1), key=lambda n: n * scale)

    limited(made(1))
    limited(made(1), name="same")
    for rival in (made(2), HOURLY):
        with pytest.raises(InvalidGraph, match="'gateway' has two different definitions"):
            flow(node("sub", chain(node("a", limits=[rival]), name="sub")), name="rival")
    with pytest.raises(InvalidGraph, match="'one' has two different definitions"):
        limited(ONE, Limit("one", concurrency=2), name="rival")


@pytest.mark.parametrize(
    ("one", "message"),
    [
        (node("a", limits=["gateway"]), "list of Limit"),
        (node("a", limits="gateway"), "not 'gateway'"),
        (node("a", limits=[Limit("k", rate=1, key=lambda txt: txt)]), "key of the limit 'k' takes 'txt'"),
        (node("a", Review("OK?"), limits=[ONE]), "limits applies only to a function"),
    ],
)
def test_limits_are_checked_with_the_graph(one, message):
    with pytest.raises(InvalidGraph, match=message):
        flow(one)
