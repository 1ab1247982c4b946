"""agentflow's side of the workloads that run on a real cluster."""

import random
import time
from statistics import median

from django.db import transaction

from agentflow import reviews, runs
from tests.bank.models import Ledger
from tests.benchmarks import flows, meters, workloads
from tests.benchmarks.host import CLUSTER_NAME, with_clusters
from tests.benchmarks.ours_inline import final_state
from tests.benchmarks.workloads import (
    ANSWERS,
    BRANCHES,
    RUN_STEPS,
    RUNS,
    SLOW_RUNS,
    SLOW_SECONDS,
    WARM_RUNS,
    connect,
    expect,
    now,
    scalar,
    timed,
)
from tests.support.waiting import wait_for_status, wait_until

IDLE_SECONDS = 5
WAITING_RUNS, WAITING_SECONDS = 256, 0.5
# Polls are plain SQL, as the peers' are, so that watching takes little from the cores under test.
MOVING = "SELECT EXISTS (SELECT FROM agentflow_run WHERE status IN ('queued', 'running'))"
CONNECTIONS = f"""SELECT count(*) FROM pg_stat_activity
WHERE application_name = '{CLUSTER_NAME}' AND datname = current_database()"""
STATEMENTS = """SELECT sum(calls)::bigint, (sum(calls) FILTER (WHERE query ~ 'agentflow_'))::bigint
FROM pg_stat_statements WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())"""


def _batch(db, graph, given, count, *, poll=0.02):
    started = [runs.start(graph, given) for _ in range(count)]
    wait_for_all(db, poll)
    return started


def start_together(graph, given, count):
    """In one transaction, so that workers find a backlog and do not keep pace with the starts."""
    with transaction.atomic():
        return [runs.start(graph, given) for _ in range(count)]


def wait_for_all(db, poll=0.02):
    wait_until(lambda: not scalar(db, MOVING), interval=poll, timeout=300, what="the runs to finish")


def queue(url):
    db, given = connect(url), {"n": 0, "stop": RUN_STEPS}

    def trials(clusters):
        while True:
            _batch(db, flows.counter, given, WARM_RUNS)
            workloads.let_workers_rest()
            wall, started = timed(_batch, db, flows.counter, given, RUNS)
            expect([final_state(run)["n"] for run in started], [RUN_STEPS] * RUNS)
            yield {"rate": RUNS * 1000 / wall}

    return with_clusters(url, trials)


def fanout(url, graph):
    db, graph, numbers = connect(url), getattr(flows, graph), list(range(BRANCHES))
    started = []

    def run():
        started.extend(_batch(db, graph, {"numbers": numbers}, 1, poll=0.005))
        return started[-1]

    def total(run):
        inserted = numbers * len(started) if graph is flows.inserting_fan else []
        expect(sorted(Ledger.objects.values_list("amount", flat=True)), sorted(inserted))
        return final_state(run)["total"]

    return with_clusters(url, lambda clusters: workloads.fanout_trials(run, total=total), CONCURRENCY=25)


def mapped(url, items):
    db, numbers = connect(url), list(range(items))

    def trials(clusters):
        _batch(db, flows.mapper, {"numbers": numbers[:100]}, 1)
        while True:
            wall, [run] = timed(_batch, db, flows.mapper, {"numbers": numbers}, 1, poll=0.1)
            expect(final_state(run)["parts"], numbers)
            yield {"branch": wall / items}

    return with_clusters(url, trials)


def _seconds_to_next_step(rest):
    pending = wait_for_status(runs.start(flows.gated), "waiting").pending.get()
    rest()
    start = now()
    reviews.answer(pending, by=None)
    time.sleep(0.05)  # the step reads the clock itself, and polling would only compete with it
    seconds = final_state(wait_for_status(pending.run, "completed", "failed"))["at"] - start
    expect(seconds > 0, True)
    return seconds


def answer(url):
    trials = workloads.answer_trials(lambda: _seconds_to_next_step(workloads.let_workers_rest))
    return with_clusters(url, lambda clusters: trials)


def untuned_answer(url):
    def rest():
        time.sleep(random.uniform(0.4, 1.4))  # spans whole periods of both the broker's polling and the sweeper's

    def trials(clusters):
        _seconds_to_next_step(rest)
        while True:
            times = [_seconds_to_next_step(rest) * 1000 for _ in range(2 * ANSWERS)]
            yield {"ms": median(times), "slowest": max(times)}

    return with_clusters(url, trials, q_cluster={})


def slow(url):
    db, watcher = connect(url), connect(url)

    def trials(clusters):
        while True:
            _batch(db, flows.sleeper, {"seconds": 0}, WARM_RUNS)
            workloads.let_workers_rest()
            with (
                meters.sampled(lambda: scalar(watcher, CONNECTIONS), 0.02) as connections,
                meters.sampled(lambda: meters.megabytes(clusters), 0.5) as memory,
            ):
                start = now()
                wall, started = timed(_batch, db, flows.sleeper, {"seconds": SLOW_SECONDS}, SLOW_RUNS)
            expect(sum(final_state(run)["at"] >= start + SLOW_SECONDS for run in started), SLOW_RUNS)
            expect(min(connections) > 0 and min(memory) > 0, True)
            yield {"seconds": wall / 1000, "one_step": SLOW_SECONDS, "connections": max(connections), "mb": max(memory)}

    return with_clusters(url, trials, CONCURRENCY=500)


def mostly_waiting(url, count):
    db = connect(url)

    def trials(clusters):
        _batch(db, flows.sleeper, {"seconds": 0.1}, WARM_RUNS * count)
        while True:
            workloads.let_workers_rest()
            with transaction.atomic():  # the clock starts before any worker can
                started = start_together(flows.sleeper, {"seconds": WAITING_SECONDS}, WAITING_RUNS * count)
                own, busy, start = meters.cpu_seconds(clusters), meters.busy_seconds(), now()
            wait_for_all(db)
            seconds, own, busy = now() - start, meters.cpu_seconds(clusters) - own, meters.busy_seconds() - busy
            expect(sum(final_state(run)["at"] > start for run in started), len(started))
            yield {"rate": len(started) / seconds, "cores": own / seconds, "busy": 100 * busy / seconds}

    return with_clusters(url, trials, count=count)


def idle(url):
    db = connect(url)  # opened before counting is turned on, so its own statements are left out
    db.execute("CREATE EXTENSION pg_stat_statements")
    db.execute(f"ALTER DATABASE {db.info.dbname} SET pg_stat_statements.track = 'top'")

    def trials(clusters):
        final_state(*_batch(db, flows.sleeper, {"seconds": 0}, 1))
        while True:
            time.sleep(1)
            start, before = now(), db.execute(STATEMENTS).fetchone()
            time.sleep(IDLE_SECONDS)
            seconds, after = now() - start, db.execute(STATEMENTS).fetchone()
            expect(bool(before[1]), True)  # the run above was counted
            yield {"all": (after[0] - before[0]) / seconds, "agentflow": (after[1] - before[1]) / seconds}

    return with_clusters(url, trials)
