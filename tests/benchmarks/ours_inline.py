"""agentflow's side of the workloads that run in the caller's process."""

from django.db import connection

from agentflow import runs
from agentflow.models import Checkpoint, Run
from tests.bank.models import Ledger
from tests.benchmarks import flows, workloads
from tests.benchmarks.workloads import MESSAGES, TOKENS, connect, expect, scalar, timed


def final_state(run):
    """As it is stored, of a run that must have completed."""
    run = Run.objects.get(pk=run.pk)
    expect((run.status, run.error), ("completed", ""))
    return run.state


def steps(url, insert=False):
    if connection.vendor == "sqlite":
        connection.cursor().execute("PRAGMA synchronous=FULL")
    graph = flows.inserter if insert else flows.counter
    yield from workloads.step_trials(
        lambda n: runs.invoke(graph, {"n": 0, "stop": n}),
        count=lambda run: final_state(run)["n"],
        inserted=Ledger.objects.count if insert else None,
    )


def growth(url):
    def loaders(run):
        middle = [one for one in run.history() if one.kind == "step"][MESSAGES // 2 - 1]
        return (
            lambda: Run.objects.get(pk=run.pk).state["messages"],
            lambda: Checkpoint.objects.get(pk=middle.pk).state["messages"],
        )

    yield from workloads.growth_trials(
        url, lambda n: runs.invoke(flows.chat, {"n": 0, "stop": n}), loaders, flows.ticks
    )


def mapped(url, items):
    numbers = list(range(items))
    runs.invoke(flows.mapper, {"numbers": numbers[:20]})
    while True:
        wall, run = timed(runs.invoke, flows.mapper, {"numbers": numbers})
        state = final_state(run)
        expect((state["parts"], state["total"]), (numbers, sum(numbers)))
        yield {"seconds": wall / 1000, "branch": wall / items}


def tokens(url):
    # A transaction is given an id when it first writes, and other contenders are frozen.
    db, next_id = connect(url), "SELECT pg_snapshot_xmax(pg_current_snapshot())::text::bigint"
    runs.invoke(flows.emitter, {"n": 100})
    while True:
        before = scalar(db, next_id)
        wall, run = timed(runs.invoke, flows.emitter, {"n": TOKENS})
        commits = scalar(db, next_id) - before
        final_state(run)
        emitted = [event.data for event in runs.stream(run, follow=False) if event.kind == "custom"]
        expect(emitted, [f"{number} " for number in range(TOKENS)])
        yield {"ms": wall, "commits": commits}
