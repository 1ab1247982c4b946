"""How real clusters share their capacity: fair turns, and a rate."""

import random
import time
from bisect import bisect_left
from statistics import median

from agentflow import reviews, runs
from agentflow.models import Run
from tests.benchmarks import copies, flows
from tests.benchmarks.host import with_clusters
from tests.benchmarks.ours_cluster import start_together, wait_for_all
from tests.benchmarks.ours_inline import final_state
from tests.benchmarks.workloads import RATE, RUN_STEPS, connect, expect, now
from tests.support.waiting import wait_until

MAP, BACKLOG, TENANT_RUNS, ROUNDS = 2000, 5000, 10, 5
SPARE = 2000
"""More backlog, for the clusters to use up while they start and the map splits."""
RATED_RUNS = 15 * RATE
UNFINISHED = "SELECT id FROM agentflow_run WHERE id = ANY(%s) AND status IN ('queued', 'running', 'waiting')"
LOAD = """SELECT count(*) FILTER (WHERE graph = 'wide' AND depth = 1), count(*) FILTER (WHERE graph = 'order')
FROM agentflow_run WHERE status IN ('queued', 'running')"""


def fairness(url):
    """It has one trial, which leaves the map and the backlog unfinished."""
    db = connect(url)
    questions = [runs.invoke(flows.order, {"n": 1}).pending.get() for _ in range(ROUNDS)]
    copies.fill(url, {runs.start(flows.order, {"n": 0}): BACKLOG + SPARE - 2})
    copies.expect_alike(Run.objects.earliest("pk"), runs.start(flows.order, {"n": 0}))

    def trials(clusters):
        wide = runs.start(flows.wide, {"numbers": list(range(MAP))})
        wait_until(lambda: db.execute(LOAD).fetchone()[0], interval=0.1, what="the map to split")
        expect(wide.children.count(), MAP)
        rounds = []
        for question in questions:
            time.sleep(random.uniform(0, 0.2))
            branches, backlog = db.execute(LOAD).fetchone()
            if branches < MAP / 2 or backlog < BACKLOG:
                break
            rounds.append(_round(db, question))
        if not rounds:
            raise AssertionError(f"Only {branches} branches and {backlog} runs were left to be timed beside.")
        # The others must have been served too, and rightly.
        expect(final_state(Run.objects.filter(graph="order", status="completed").earliest("pk"))["n"], 1)
        expect(wide.children.filter(status="completed").exists(), True)
        expect(Run.objects.filter(status__in=("failed", "blocked")).count(), 0)
        times = {name: [one[name] for one in rounds] for name in rounds[0]}
        yield {
            "rounds": len(rounds),
            **{name: max(values) for name, values in times.items()},
            **{f"median_{name}": median(values) for name, values in times.items()},
        }

    return with_clusters(url, trials, count=2)


def _round(db, question):
    """Milliseconds for each. They go together, so that a slow one cannot use up the load before the next begins."""

    def approve():
        reviews.answer(question, "approve", by=None)
        return [question.run]

    calls = {
        "tenant": lambda: [runs.start(flows.order, {"n": 0}, lane="small") for _ in range(TENANT_RUNS)],
        "approved": approve,
        "short": lambda: [runs.start(flows.counter, {"n": 0, "stop": RUN_STEPS})],
    }
    began, started, times = {}, {}, {}
    for name, call in calls.items():
        began[name] = now()
        started[name] = call()

    def have_finished():
        left = {pk for (pk,) in db.execute(UNFINISHED, [[run.pk for some in started.values() for run in some]])}
        for name, some in started.items():
            if left.isdisjoint(run.pk for run in some):
                times.setdefault(name, (now() - began[name]) * 1000)
        return not left

    wait_until(have_finished, interval=0.01, timeout=300, what="the timed runs to finish")
    results = {name: [final_state(run)["n"] for run in some] for name, some in started.items()}
    expect(results, {"tenant": [1] * TENANT_RUNS, "approved": [2], "short": [RUN_STEPS]})
    return times


def rate(url):
    db = connect(url)

    def trials(clusters):
        while True:
            started = start_together(flows.rated, {}, RATED_RUNS)
            wait_for_all(db, poll=0.1)
            starts = sorted(final_state(run)["at"] for run in started)
            expect(Run.objects.exclude(head__attempt=1).count(), 0)  # an attempt that was repeated would go uncounted
            yield {
                "most": max(bisect_left(starts, start + 1) - index for index, start in enumerate(starts)),
                # The first second's starts need not wait, and would flatter the mean.
                "mean": (len(starts) - RATE) / (starts[-1] - starts[RATE - 1]),
            }

    return with_clusters(url, trials, count=2)
