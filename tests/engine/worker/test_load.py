"""One worker with four threads: what it costs, and how it shares them out."""

import json
import time

import pytest
from django.db import connection, transaction
from django_q.models import OrmQ
from django_q.tasks import async_task

from agentflow import runs
from tests.engine.worker import flows
from tests.support.waiting import wait_for_status, wait_until

CONCURRENCY = 4


@pytest.fixture(scope="module")
def query_log(tmp_path_factory):
    return tmp_path_factory.mktemp("queries") / "log"


@pytest.fixture(scope="module", autouse=True)
def cluster(start_cluster, query_log):
    return start_cluster(
        flows=[flows, "tests.engine.worker.query_log"],
        agentflow={"CONCURRENCY": CONCURRENCY},
        env={"QUERY_LOG": str(query_log)},
    )


def sessions():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'"
        )
        return {pid for (pid,) in cursor.fetchall()}


def scans_a_table(sql, params):
    with transaction.atomic(), connection.cursor() as cursor:
        if connection.vendor == "sqlite":
            cursor.execute(f"EXPLAIN QUERY PLAN {sql}", params)
            scans = [row[-1] for row in cursor.fetchall() if row[-1].startswith("SCAN")]
            return any("INDEX" not in scan or "WHERE" in sql or "LIMIT" not in sql for scan in scans)
        cursor.execute("SET LOCAL enable_seqscan = off")  # the tables here are too small to deserve an index
        cursor.execute(f"EXPLAIN {sql}", params)
        return any("Seq Scan" in row[0] for row in cursor.fetchall())


def test_an_idle_cluster_sends_a_few_indexed_queries_a_second(probe, query_log):
    for _ in range(5):
        wait_for_status(runs.start(flows.emailing, {"probe": probe}), "waiting")
    wait_until(lambda: not OrmQ.objects.exists())

    def ours():
        lines = query_log.read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines if "agentflow_" in line]

    query_log.touch()
    began = time.monotonic()
    wait_until(lambda: len(ours()) >= 6)
    queries, seconds = ours(), time.monotonic() - began
    query_log.unlink()

    assert len(queries) <= 3 + 5 * seconds  # the window may open on a whole round of them
    assert [sql for sql, params in queries if not sql.startswith("SELECT") or scans_a_table(sql, params)] == []


@pytest.mark.postgres
@pytest.mark.direct
def test_connections_stay_flat_over_many_fan_outs(probe):
    seen = set()
    for _ in range(40):
        run = runs.start(flows.counting, {"items": list(range(CONCURRENCY))})
        wait_for_status(run, "completed")
        seen |= sessions()

    # Beside the steps': the shift's, the keeper's, the sweeper's, django-q2's three, and this test's.
    assert len(seen) <= CONCURRENCY + 7


def test_endless_runs_starve_neither_other_runs_nor_the_hosts_tasks(probe):
    endless = [runs.start(flows.spinning, {"probe": probe}) for _ in range(CONCURRENCY + 2)]
    wait_until(lambda: all(run.checkpoints.count() > 3 for run in endless))

    wait_for_status(runs.start(flows.quick), "completed", timeout=20)
    async_task("tests.engine.worker.flows.host_task", probe.folder, save=False)
    wait_until(lambda: probe.notes("host task"), timeout=20)

    done = {run: run.checkpoints.count() for run in endless}
    wait_until(lambda: all(run.checkpoints.count() > done[run] for run in endless))
    probe.open("spin")
    for run in endless:
        wait_for_status(run, "completed")


def test_runs_go_on_beside_a_slow_step_while_the_hosts_task_waits_for_the_worker(probe):
    slow = runs.start(flows.thinking, {"probe": probe})
    probe.wait("read")
    async_task("tests.engine.worker.flows.host_task", probe.folder, save=False)

    for _ in range(2):  # together longer than the shift takes to notice the host's task
        wait_for_status(runs.start(flows.timed), "completed")

    probe.open("read")
    probe.wait("host task")
    wait_for_status(slow, "completed")
