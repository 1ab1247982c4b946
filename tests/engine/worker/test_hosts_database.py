"""Workers on a PostgreSQL that the host has made impatient, or put behind a small pool."""

import time

import pytest

from agentflow import runs
from tests.engine.worker import flows, stall_flows
from tests.engine.worker.probe import Probe, written
from tests.engine.worker.test_stalls import holding
from tests.support.cluster import Cluster
from tests.support.factories import AccountFactory
from tests.support.pgbouncer import PgBouncer
from tests.support.waiting import wait_for_status

pytestmark = [pytest.mark.postgres, pytest.mark.direct, pytest.mark.django_db(transaction=True)]


@pytest.mark.parametrize("setting", ["lock_timeout", "statement_timeout"])
def test_our_statements_outlast_the_hosts_timeouts_and_a_steps_own_do_not(qcluster, tmp_path, setting):
    qcluster(flows=[stall_flows], env={"PGOPTIONS": f"-c {setting}=300ms"})
    probe = Probe(str(tmp_path))
    wide = runs.start(stall_flows.passing, {"probe": probe, "items": list(range(6))})
    probe.wait("branch", 6)
    with holding(wide):
        probe.open("branch")
        time.sleep(1.5)  # several timeouts, and so more than MAX_CRASHES

    assert wait_for_status(wide, "completed", "failed").status == "completed"
    assert len(probe.notes("branch")) == 6

    given = {"probe": probe, "account": AccountFactory().pk}
    runs.start(flows.locking["lock_then_wait"], given)
    probe.wait("locked")
    assert "timeout" in wait_for_status(runs.start(flows.locking["lock_then_wait"], given), "failed").error


def test_runs_complete_behind_a_pool_that_their_steps_exhaust(pgbouncer, direct_database_url):
    with (
        PgBouncer(pgbouncer.server_url, pool_size=4) as pool,
        Cluster(pool.url_for(direct_database_url), flows=[stall_flows]),
    ):
        started = [runs.start(stall_flows.once_after_a_write) for _ in range(24)]
        for run in started:
            assert written(wait_for_status(run, "completed", "failed")) == ["after", "read_then_once"]
