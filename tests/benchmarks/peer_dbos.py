"""DBOS's side of each workload."""

import os
import signal
import time
from queue import SimpleQueue

from dbos import DBOS, DBOSClient, SQLAlchemyDatasource
from sqlalchemy import text

from tests.benchmarks import workloads
from tests.benchmarks.workloads import FORK, MESSAGES, RUN_STEPS, RUNS, WARM_RUNS, connect, expect, now, scalar, timed
from tests.support.waiting import wait_until

UNFINISHED = "SELECT EXISTS (SELECT FROM dbos.workflow_status WHERE status IN ('ENQUEUED', 'PENDING'))"


def _configure(url):
    """With no conductor key and no OTLP, it talks to its database alone."""
    DBOS(
        config={
            "name": "bench",
            "system_database_url": url,
            "enable_otlp": False,
            "log_level": "ERROR",
            "application_version": "1",
            "executor_id": str(os.getpid()),
        }
    )


def _counter(url, insert=False):
    _configure(url)
    if insert:
        source, statement = SQLAlchemyDatasource.create(url), text("INSERT INTO ledger (amount) VALUES (:n)")

        @source.transaction(isolation_level="READ COMMITTED")
        def count(state):
            source.sql_session().execute(statement, state)
            return {"n": state["n"] + 1}
    else:

        @DBOS.step()
        def count(state):
            return {"n": state["n"] + 1}

    @DBOS.workflow(name="loop")
    def run(n):
        state = {"n": 0}
        while state["n"] < n:
            state = count(state)
        return state["n"]

    DBOS.launch()
    return run


def steps(url, insert=False):
    db = connect(url)
    db.execute(workloads.LEDGER)
    inserted = (lambda: scalar(db, "SELECT count(*) FROM ledger")) if insert else None
    yield from workloads.step_trials(_counter(url, insert), inserted=inserted)


def queue(url, **options):
    def work(ready):
        _counter(url)(RUN_STEPS)
        DBOS.register_queue("runs", polling_interval_sec=0.01, **options)
        ready.set()
        signal.pause()

    def batch(count):
        handles = [client.enqueue({"queue_name": "runs", "workflow_name": "loop"}, RUN_STEPS) for _ in range(count)]
        wait_until(lambda: not scalar(db, UNFINISHED), what="DBOS's queue to empty")
        return handles

    for _ in range(2):
        ready = FORK.Event()
        FORK.Process(target=work, args=(ready,)).start()
        wait_until(ready.is_set, what="a DBOS worker to start")
    client, db = DBOSClient(system_database_url=url), connect(url)
    time.sleep(1.1)  # workers look for new queues once a second
    while True:
        batch(WARM_RUNS)
        wall, handles = timed(batch, RUNS)
        expect([handle.get_result() for handle in handles], [RUN_STEPS] * RUNS)
        yield {"rate": RUNS * 1000 / wall}


def growth(url):
    _configure(url)
    ticks = []

    @DBOS.step()
    def talk(history):
        ticks.append(now())
        return workloads.message(len(history))

    @DBOS.workflow()
    def chat(n):
        history = []
        for _ in range(n):
            history.append(talk(history))
        return DBOS.workflow_id

    def loader(pk, limit):
        return lambda: [step["output"] for step in DBOS.list_workflow_steps(pk, limit=limit)]

    DBOS.launch()
    yield from workloads.growth_trials(url, chat, lambda pk: (loader(pk, MESSAGES), loader(pk, MESSAGES // 2)), ticks)


def answer(url):
    _configure(url)
    started = SimpleQueue()

    @DBOS.step()
    def act():
        started.put(now())

    @DBOS.workflow()
    def review():
        decision = DBOS.recv("answer")
        act()
        return decision

    def once():
        handle = DBOS.start_workflow(review)
        workloads.let_workers_rest()
        start = now()
        client.send(handle.workflow_id, "approve", "answer")
        seconds = started.get(timeout=60) - start
        expect(handle.get_result(), "approve")
        return seconds

    DBOS.launch()
    client = DBOSClient(system_database_url=url)
    yield from workloads.answer_trials(once)
