"""What a step, a claim and a sweep cost beside many other runs."""

from functools import partial
from statistics import median

from agentflow import runs, upkeep
from agentflow.engine.commands import reconcile
from agentflow.engine.db import prepared
from agentflow.engine.queue import claims
from agentflow.models import Run
from tests.benchmarks import copies, flows, ours_inline
from tests.benchmarks.ours_cluster import start_together
from tests.benchmarks.workloads import expect, median_ms, timed

CLAIMS, LANES = 50, 10_000
ONE_STEP = {"n": 0, "stop": 1}


def costs(url, finished=0, waiting=0):
    if finished or waiting:
        _fill(url, finished, waiting)
    for step in ours_inline.steps(url):
        expect(upkeep.sweep(), 0)
        yield {
            "step": step["ms"],
            "claim": _claim_ms(),
            "sweep": median_ms(lambda: (claims.next_due(""), reconcile.unblock()), 100),
            "full_sweep": median_ms(upkeep.sweep, 5),
        }


def crowded_claims(url, in_line=0, in_lanes=0):
    if in_line:
        _fill_line(url, in_line)
    if in_lanes:
        _fill_lanes(url, in_lanes)
    claim_ms = partial(_claim_ms, among_lanes=bool(in_lanes))
    claim_ms(repeat=10)
    while True:
        numbers = {"one": claim_ms(), "eight": claim_ms(at_once=8, repeat=15)}
        expect(Run.objects.filter(status="queued").count(), in_line + in_lanes)
        yield numbers


def _claim_ms(at_once=1, repeat=CLAIMS, among_lanes=False):
    """It starts as many runs as it claims, so every trial finds as many due."""
    started = start_together(flows.counter, ONE_STEP, at_once * repeat)
    with prepared.wanted():  # as in a worker
        walls, batches = zip(*(timed(claims.claim, at_once, queue="") for _ in range(repeat)), strict=True)
    claimed = [run for batch in batches for run in batch]
    expect([run.status for run in claimed], ["running"] * len(started))
    if among_lanes:
        expect(len({run.lane for run in claimed}), len(started))
    else:
        expect([{run.pk for run in batch} for batch in batches], _in_batches(started, at_once))
    for run in claimed:
        runs.cancel(run)
    return median(walls)


def _in_batches(started, size):
    return [{run.pk for run in started[first : first + size]} for first in range(0, len(started), size)]


def _fill(url, finished, waiting):
    copies.fill(url, {runs.invoke(flows.counter, ONE_STEP): finished - 1, runs.invoke(flows.gated): waiting - 1})
    expect([Run.objects.filter(status=status).count() for status in ("completed", "waiting")], [finished, waiting])
    expect(ours_inline.final_state(Run.objects.filter(status="completed").earliest("pk"))["n"], 1)
    expect(Run.objects.filter(status="waiting").earliest("pk").pending.count(), 1)


def _fill_line(url, count):
    ours_inline.final_state(runs.invoke(flows.daily, {"n": 0}))  # which takes the day's one place
    copies.fill(url, {runs.invoke(flows.daily, {"n": 0}): count - 2})
    copies.expect_alike(Run.objects.earliest("pk"), runs.invoke(flows.daily, {"n": 0}))
    expect(Run.objects.filter(reason__startswith="Waiting for the limit daily").count(), count)


def _fill_lanes(url, count):
    lanes = [f"tenant {number}" for number in range(LANES)]
    copies.fill(url, {runs.start(flows.counter, ONE_STEP, lane=lanes[0]): count - 1}, lanes=lanes)
    copy = Run.objects.filter(lane=lanes[-1]).earliest("pk")
    copies.expect_alike(copy, runs.start(flows.counter, ONE_STEP, lane=copy.lane))
    expect(ours_inline.final_state(runs.advance(copy))["n"], 1)
    expect(Run.objects.values("lane").distinct().count(), LANES)
