from datetime import datetime

from agentflow.models import Run
from tests.bank.models import Ledger
from tests.support.waiting import wait_until


def test_each_tick_runs_once_under_two_clusters_a_kill_and_a_hung_router(qcluster):
    options = {"flows": ["tests.engine.worker.schedule_flows"], "agentflow": {"LEASE": 2}, "q_cluster": {"workers": 2}}
    first, second = qcluster(**options), qcluster(**options)
    before = Ledger.objects.count()
    wait_until(lambda: Ledger.objects.count() >= before + 5)
    first.kill()
    before = Ledger.objects.count()
    wait_until(lambda: Ledger.objects.count() >= before + 3)
    wait_until(lambda: Run.objects.filter(graph="hanging", status="failed", error__contains="Timeout").exists())
    second.kill()

    ticks = [datetime.fromisoformat(run.state["scheduled_at"]) for run in Run.objects.filter(graph="ticking")]
    assert len(set(ticks)) == len(ticks) >= 8
    assert {tick.microsecond for tick in ticks} <= {0, 500_000}
