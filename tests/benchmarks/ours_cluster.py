"""agentflow's side of the workloads that run on a real cluster."""

import os
import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from agentflow import reviews, runs
from tests.benchmarks import flows, workloads
from tests.benchmarks.host import CLUSTER_NAME, with_cluster
from tests.benchmarks.ours_inline import final_state
from tests.benchmarks.workloads import (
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
# Polls are plain SQL, as the peers' are, so that watching takes little from the cores under test.
MOVING = "SELECT EXISTS (SELECT FROM agentflow_run WHERE status IN ('queued', 'running'))"
CONNECTIONS = f"""SELECT count(*) FROM pg_stat_activity
WHERE application_name = '{CLUSTER_NAME}' AND datname = current_database()"""
STATEMENTS = """SELECT sum(calls)::bigint, (sum(calls) FILTER (WHERE query ~ 'agentflow_'))::bigint
FROM pg_stat_statements WHERE dbid = (SELECT oid FROM pg_database WHERE datname = current_database())"""


def _batch(db, graph, given, count, *, poll=0.02):
    started = [runs.start(graph, given) for _ in range(count)]
    wait_until(lambda: not scalar(db, MOVING), interval=poll, what="the runs to finish")
    return started


def queue(url):
    db, given = connect(url), {"n": 0, "stop": RUN_STEPS}

    def trials(cluster):
        while True:
            _batch(db, flows.counter, given, WARM_RUNS)
            workloads.let_workers_rest()
            wall, started = timed(_batch, db, flows.counter, given, RUNS)
            expect([final_state(run)["n"] for run in started], [RUN_STEPS] * RUNS)
            yield {"rate": RUNS * 1000 / wall}

    return with_cluster(url, trials)


def fanout(url, atomic):
    db, graph = connect(url), flows.atomic_fan if atomic else flows.fan

    def run():
        return _batch(db, graph, {"numbers": list(range(BRANCHES))}, 1, poll=0.005)[0]

    trials = workloads.fanout_trials(run, total=lambda run: final_state(run)["total"])
    return with_cluster(url, lambda cluster: trials, CONCURRENCY=25)


def answer(url):
    def once():
        pending = wait_for_status(runs.start(flows.gated), "waiting").pending.get()
        workloads.let_workers_rest()
        start = now()
        reviews.answer(pending, by=None)
        time.sleep(0.05)  # the step reads the clock itself, and polling would only compete with it
        return final_state(wait_for_status(pending.run, "completed", "failed"))["at"] - start

    return with_cluster(url, lambda cluster: workloads.answer_trials(once))


def slow(url):
    db, watcher = connect(url), connect(url)

    def trials(cluster):
        while True:
            _batch(db, flows.sleeper, {"seconds": 0}, WARM_RUNS)
            workloads.let_workers_rest()
            with (
                _sampled(lambda: scalar(watcher, CONNECTIONS), 0.02) as connections,
                _sampled(lambda: _megabytes(cluster.pid), 0.5) as memory,
            ):
                start = now()
                wall, started = timed(_batch, db, flows.sleeper, {"seconds": SLOW_SECONDS}, SLOW_RUNS)
            expect(sum(final_state(run)["at"] >= start + SLOW_SECONDS for run in started), SLOW_RUNS)
            expect(min(connections) > 0 and min(memory) > 0, True)
            yield {"seconds": wall / 1000, "one_step": SLOW_SECONDS, "connections": max(connections), "mb": max(memory)}

    return with_cluster(url, trials, CONCURRENCY=100)


def idle(url):
    db = connect(url)  # opened before counting is turned on, so its own statements are left out
    db.execute("CREATE EXTENSION pg_stat_statements")
    db.execute(f"ALTER DATABASE {db.info.dbname} SET pg_stat_statements.track = 'top'")

    def trials(cluster):
        final_state(*_batch(db, flows.sleeper, {"seconds": 0}, 1))
        while True:
            time.sleep(1)
            start, before = now(), db.execute(STATEMENTS).fetchone()
            time.sleep(IDLE_SECONDS)
            seconds, after = now() - start, db.execute(STATEMENTS).fetchone()
            expect(bool(before[1]), True)  # the run above was counted
            yield {"all": (after[0] - before[0]) / seconds, "agentflow": (after[1] - before[1]) / seconds}

    return with_cluster(url, trials)


@contextmanager
def _sampled(read, interval):
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(interval):
            samples.append(read())

    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(sample)
        try:
            yield samples
        finally:
            done.set()
        sampling.result()


def _megabytes(group):
    """The proportional set size of a process group, which counts the pages that forks share once."""
    kibibytes = 0
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError, FileNotFoundError):
            if os.getpgid(int(folder.name)) == group:
                kibibytes += sum(map(int, re.findall(r"^Pss: +(\d+)", (folder / "smaps_rollup").read_text(), re.M)))
    return kibibytes * 1024 / 1e6
