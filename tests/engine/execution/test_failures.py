"""Retries, on_error, once and idempotency keys."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from email.utils import format_datetime
from types import SimpleNamespace

import pytest

from agentflow import END, START, Interrupt, Recover, Retry, Review, Sleep, runs
from agentflow.testing import assert_path, drain
from tests.support.kit import (
    after,
    boom,
    build,
    chain,
    decide,
    deploy,
    each,
    events,
    flaky,
    flow,
    fresh,
    node,
    paid,
    pay,
)

pytestmark = pytest.mark.django_db


def http(status, **headers):
    error = RuntimeError(status)
    error.response = SimpleNamespace(status_code=status, headers=headers)
    return error


class Throttled(Exception):
    status_code = 429


class Fussy(Exception):
    def __init__(self, *, code):
        super().__init__(f"a\x00b \ud800 {code}")


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("error", [Fussy(code=1), Unprintable(), SystemExit(1), StopIteration(), KeyError("x" * 10**6)])
def test_any_exception_is_recorded_as_text(error):
    run = runs.invoke(flow(flaky(1, error)[0], release_on_error=True), thread="t")
    assert run.status == "failed" and run.error.startswith(type(error).__name__) and len(run.error) < 10_000
    assert (runs.tag("flow", "t").error, events(run)[-1].kind) == (run.error, "failed")


def test_retry_goes_on_from_the_failed_step():
    step, attempts = flaky(1)
    run = runs.invoke(flow("a", step, "b"))
    assert (run.status, attempts, list(runs.incomplete())) == ("failed", [1], [run]) and "flaky" in run.reason
    run = runs.advance(runs.retry(run))
    assert (run.state["log"], attempts, run.error) == (["a", "flaky", "b"], [1, 2], "")


def test_cancelling_a_failed_run_keeps_its_error_on_the_tag():
    runs.cancel(runs.invoke(flow(boom), thread="t"))
    assert runs.tag("flow", "t").error == "ValueError: boom"


def test_a_failure_keeps_state_out_of_the_log(caplog):
    runs.invoke(flow(node("step", lambda text: int(text))), {"text": "hunter2"})
    assert "ValueError" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize(
    ("error", "retried"),
    [
        *((error, True) for error in (TimeoutError(), ConnectionResetError(), Throttled())),
        *((http(status), True) for status in (408, 429, 500, 503)),
        *((http(status), False) for status in (400, 401, 404, 409)),
        *((error, False) for error in (ValueError(), PermissionError())),
    ],
    ids=repr,
)
def test_only_passing_faults_are_retried_by_default(error, retried):
    step, attempts = flaky(9, error)
    assert runs.invoke(flow(step, retry=Retry(3, 0))).status == "failed"
    assert attempts == ([1, 2, 3] if retried else [1])


@pytest.mark.parametrize(
    ("error", "verdict", "count"), [(ValueError, True, 2), (TimeoutError, False, 1), (TimeoutError, None, 2)]
)
def test_a_classifier_decides_and_a_nodes_policy_overrides_the_graphs(error, verdict, count):
    step, attempts = flaky(9, error, retry=Retry(2, 0, classify=lambda _: verdict))
    runs.invoke(flow(step, retry=Retry(5, 0)))
    assert len(attempts) == count


def test_backoff_grows_to_its_cap_while_the_run_is_queued():
    step, attempts = flaky(3, retry=Retry(4, 100, factor=10, max_delay=timedelta(seconds=5000)))
    run = runs.invoke(flow(step))
    for made, wait in enumerate([100, 1000, 5000], 1):
        drain(advance=wait * 0.4)
        assert (fresh(run).status, len(attempts)) == ("queued", made) and "flaky" in fresh(run).reason
        drain(advance=wait * 0.6)
    assert (fresh(run).status, fresh(run).error) == ("completed", "")
    assert [event.attempt for event in events(run, "retry")] == [1, 2, 3]


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(as_date):
    asked = format_datetime(datetime.now(UTC) + timedelta(seconds=600), usegmt=True) if as_date else "600"
    step, attempts = flaky(1, http(429, **{"Retry-After": asked}), retry=Retry())
    runs.invoke(flow(step))
    drain(advance=550)
    assert attempts == [1]
    drain(advance=50)
    assert attempts == [1, 2]


@pytest.mark.parametrize("asked", ["soon", "-5", "nan", "", "Mon, 99 Jan 99999 00:00:00 GMT"])
def test_a_nonsensical_retry_after_is_ignored(asked):
    assert runs.invoke(flow(flaky(1, http(503, **{"Retry-After": asked}))[0], retry=Retry(2, 0))).status == "completed"


def test_each_visit_and_each_manual_retry_gets_all_its_attempts():
    (one, first), (two, second) = flaky(1, name="one"), flaky(3, name="two")
    run = runs.advance(runs.retry(runs.invoke(flow(one, two, retry=Retry(2, 0)))))
    assert (run.status, first, second) == ("completed", [1, 2], [1, 2, 3, 4])


def test_on_error_runs_when_retries_are_spent_and_may_supply_the_result():
    seen = []

    def fallback(failure):
        seen.append((type(failure.error), failure.node, failure.attempt, dict(failure.state)))
        return Recover.result({"log": ["fallback"]})

    step = node("call", lambda: pay(1) or boom(), retry=Retry(2, 0, classify=lambda _: True), on_error=fallback)
    run = runs.invoke(flow(step, "next", on_error=lambda _: None), {"n": 1})
    assert (run.state["log"], paid(), seen) == (
        ["fallback", "next"],
        [],
        [(ValueError, "call", 2, {"n": 1, "log": []})],
    )


def test_recover_retry_applies_its_update():
    graph = flow(node("divide", lambda n: {"total": 6 // n}), on_error=lambda _: Recover.retry({"n": 2}))
    assert runs.invoke(graph, {"n": 0}).state["total"] == 3


def test_recover_retry_is_bounded():
    step, attempts = flaky(99)
    assert (runs.invoke(flow(step, on_error=lambda _: Recover.retry())).status, len(attempts)) == ("failed", 11)


def test_recover_retry_cannot_change_an_approved_amount_unasked():
    step = node("pay", lambda amount: boom() if amount == 900 else pay(amount), approval=Review("Pay?"))
    decide(runs.invoke(flow(step, on_error=lambda _: Recover.retry({"amount": 4900})), {"amount": 900}))
    assert paid() == []


@pytest.mark.parametrize(
    ("handler", "error"),
    [
        (lambda _: None, "boom"),
        (lambda _: 1 / 0, "ZeroDivisionError"),
        (lambda _: {"n": 1}, "Recover"),
        (lambda _: Recover.result({"n": "x"}), "'n'"),
        (lambda _: Recover.retry({"nope": 1}), "'nope'"),
    ],
)
def test_a_handler_that_does_not_recover_fails_the_run(handler, error):
    run = runs.invoke(flow(boom, on_error=handler))
    assert run.status == "failed" and error in run.error
    assert_path(run, [])


def test_once_outlives_a_rollback_but_not_its_visit():
    calls = []

    def step(ctx):
        pay(1)
        charge = ctx.once("charge", lambda: calls.append(1) or {"id": len(calls)})
        ctx.once("nothing", lambda: calls.append(2))
        return boom() if ctx.attempt == 1 else {"log": [str(charge["id"])]}

    run = runs.advance(runs.retry(runs.invoke(flow(step, node("again", step)))))
    assert (runs.advance(runs.retry(run)).state["log"], calls, paid()) == (["1", "3"], [1, 2, 1, 2], [1, 1])


def test_once_stores_nothing_when_its_function_raises():
    def step(ctx):
        with suppress(ValueError):
            ctx.once("call", boom)
        return {"n": ctx.once("call", lambda: 2)}

    assert runs.invoke(flow(step)).state["n"] == 2


def test_once_refuses_a_result_that_is_not_json():
    assert "'call'" in runs.invoke(flow(node("step", lambda ctx: ctx.once("call", Decimal)))).error


def test_once_awaits_an_async_function():
    calls = []

    async def call():
        calls.append(1)
        return 7

    async def step(ctx):
        value = await ctx.once("call", call)
        return boom() if ctx.attempt == 1 else {"n": value}

    assert (runs.advance(runs.retry(runs.invoke(flow(step)))).state["n"], calls) == (7, [1])


def test_the_idempotency_key_is_the_same_for_every_attempt_of_a_visit():
    keys = []

    def step(ctx):
        keys.append(ctx.idempotency_key)
        ctx.ask("sure", Review("?"))
        raise TimeoutError

    graph = flow(step, retry=Retry(2, 0), on_error=lambda failure: Recover.retry({"n": 1}) if len(keys) < 4 else None)
    run = runs.resume(runs.pause(runs.retry(decide(runs.invoke(graph)))))
    assert runs.advance(run).status == "failed"
    assert len(keys) >= 6 and len(set(keys)) == 1


def test_the_idempotency_key_differs_for_each_visit_branch_and_fork():
    keys = []
    loop = build(node("step", lambda ctx: keys.append(ctx.idempotency_key) or {"total": 1}))
    loop.edge(START, "step")
    loop.route("step", lambda total: END if total == 2 else "step", ["step", END])
    run = runs.invoke(each(node("sub", chain(node("loop", loop)))), {"items": [1, 1]})
    runs.advance(runs.fork(after(run, "split")))
    runs.invoke(deploy(loop))
    assert len(keys) == len(set(keys)) == 10


def test_a_timeout_is_retried():
    async def slow_once(ctx):
        await asyncio.sleep(60 if ctx.attempt == 1 else 0)

    run = runs.invoke(flow(slow_once, timeout=0.3, retry=Retry(9, 0)))
    assert run.status == "completed" and "StepTimeout" in events(run, "retry")[0].data["error"]


@pytest.mark.parametrize("error", [Interrupt, SystemExit])
@pytest.mark.parametrize("where", ["when", "cost", "on_error", "classify", "sleep", "takes"])
def test_nothing_that_a_graphs_functions_raise_escapes_or_strands_the_run(where, error):
    def raises(*_):
        raise error("Stop")

    one = {
        "when": node("a", Review("?", when=raises)),
        "cost": node("a", cost=raises),
        "on_error": node("a", boom, on_error=raises),
        "classify": node("a", boom, retry=Retry(classify=raises)),
        "sleep": node("a", Sleep(raises)),
        "takes": node("a", chain("x"), takes={"n": raises}),
    }[where]
    try:
        run = runs.invoke(flow(one))
    except error:
        pytest.fail("It escaped from invoke.")
    assert run.status in ("failed", "waiting") and run.reason
