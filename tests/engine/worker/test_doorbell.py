"""A cluster that polls its broker only once in ten minutes."""

import pytest
from django.db import connection

from agentflow import runs
from tests.engine.worker import flows
from tests.support.waiting import wait_for_status, wait_until

pytestmark = [pytest.mark.postgres, pytest.mark.direct]
LISTENERS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'agentflow listener'"


def ask(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall()


def test_an_idle_worker_needs_no_poll_and_listens_again_after_losing_its_connection(qcluster):
    cluster = qcluster(flows=[flows], q_cluster={"poll": 600})
    for _ in range(2):
        wait_until(lambda: ask(f"SELECT 1 {LISTENERS}"))
        wait_for_status(runs.start(flows.quick), "completed")
        ask(f"SELECT pg_terminate_backend(pid, 5000) {LISTENERS}")
    cluster.kill()
