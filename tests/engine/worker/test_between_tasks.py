from agentflow import runs
from tests.engine.worker import flows
from tests.support.waiting import wait_for_status, wait_until


def test_a_worker_that_is_killed_as_it_ends_a_task_is_replaced(qcluster, tmp_path):
    marker = tmp_path / "died"
    qcluster(flows=["tests.engine.worker.dying_flows"], env={"DIED": str(marker)})
    runs.start(flows.quick)
    wait_until(marker.exists)
    assert wait_for_status(runs.start(flows.quick), "completed", "failed").status == "completed"
