"""Two workers of three threads each, with a short lease, on a broker that repeats a message after a second."""

import time

import pytest

from agentflow import runs
from tests.engine.worker import flows
from tests.engine.worker.probe import steps, written
from tests.support.factories import AccountFactory
from tests.support.waiting import wait_for_status, wait_until

LEASE = 2


@pytest.fixture(scope="module", autouse=True)
def cluster(start_cluster):
    return start_cluster(
        flows=[flows],
        agentflow={"LEASE": LEASE, "CONCURRENCY": 3},
        q_cluster={"workers": 2, "timeout": 1, "retry": 1},
    )


def test_branches_run_at_once_across_workers_and_merge_in_list_order(probe):
    run = runs.start(flows.meeting, {"probe": probe, "items": list(range(6))})

    workers = {probe.wait(f"item {item}")["pid"] for item in range(6)}
    assert len(workers) == 2
    for item in reversed(range(6)):
        probe.open(f"item {item}")
        wait_until(lambda item=item: run.children.filter(status="completed").count() == 6 - item)

    wait_for_status(run, "completed")
    assert run.state["log"] == ["0", "1", "2", "3", "4", "5"]
    assert written(run) == ["after", "before"]


def test_a_map_keeps_exactly_its_limit_in_flight(probe):
    run = runs.start(flows.meeting_in_threes, {"probe": probe, "items": list(range(8))})

    for done in range(8):
        allowed = list(range(min(done + 3, 8)))
        for item in allowed:
            probe.wait(f"item {item}")
        wait_for_status(runs.start(flows.quick), "completed")  # the workers have room, and have looked for work
        assert [item for item in range(8) if probe.notes(f"item {item}")] == allowed
        probe.open(f"item {done}")

    assert wait_for_status(run, "completed").state["log"] == [str(item) for item in range(8)]


def test_select_for_update_loses_no_update(probe):
    account = AccountFactory()
    run = runs.start(flows.adding, {"account": account.pk, "items": list(range(40))})

    assert wait_for_status(run, "completed", "failed").status == "completed"
    account.refresh_from_db()
    assert account.balance == 40


def test_steps_that_outlast_the_lease_and_the_brokers_redelivery_run_once(probe):
    """On SQLite the payer holds the only write lock meanwhile, so nobody can renew a lease in the database."""
    neighbours = [runs.start(flows.thinking, {"probe": probe}) for _ in range(2)]
    probe.wait("read", 2)
    payer = runs.start(flows.paying, {"probe": probe})
    probe.wait("wrote")

    time.sleep(2 * LEASE)
    probe.open("wrote")
    wait_for_status(payer, "completed")
    wait_for_status(runs.start(flows.quick), "completed")
    probe.open("read")

    for run in neighbours:
        assert steps(wait_for_status(run, "completed")) == ["before", "think", "after"]
    assert [note["attempt"] for note in probe.notes("wrote") + probe.notes("read")] == [1, 1, 1]
    assert written(payer) == ["after", "before", "pay"]
