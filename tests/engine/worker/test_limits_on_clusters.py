"""Two clusters with a short lease. Whoever holds a place is on one, and whoever wants it is on the other."""

import os
import signal
import time

import pytest

from agentflow import runs
from agentflow.health import health
from tests.engine.worker import limit_flows as flows
from tests.support.waiting import wait_for_status, wait_until

LEASE = 1.5


@pytest.fixture(scope="module", autouse=True)
def clusters(start_cluster):
    settings = {"flows": [flows], "agentflow": {"LEASE": LEASE}, "q_cluster": {"ALT_CLUSTERS": {"other": {}}}}
    start_cluster(**settings)
    start_cluster(**settings, env={"Q_CLUSTER_NAME": "other"})


def in_line(probe):
    run = runs.start(flows.following, {"probe": probe})
    wait_until(lambda: run.refresh_from_db() or run.reason or probe.notes("followed"))
    assert run.reason == "Waiting for the limit workers_one (1 at once for each key)"
    return run


def test_a_rate_holds_across_two_clusters(probe):
    began = time.time()
    started = [runs.start(graph, {"probe": probe}) for graph in [flows.calling, flows.calling_elsewhere] * 8]

    for run in started:
        wait_for_status(run, "completed")

    calls = probe.notes("called")
    assert (len(calls), len({call["pid"] for call in calls})) == (16, 2)
    # From the first start and not from each call, since a busy machine can note one late, but never early.
    for number, at in enumerate(sorted(call["at"] for call in calls)):
        assert at >= began + number // flows.RATE * flows.PER


def test_a_place_outlasts_the_lease_while_its_attempt_goes_on_and_is_freed_when_its_worker_dies(probe):
    holder = runs.start(flows.holding, {"probe": probe})
    worker = probe.wait("hold 1")["pid"]
    follower = in_line(probe)
    time.sleep(2 * LEASE)
    assert (probe.notes("followed"), probe.notes("hold 2"), health().ok) == ([], [], True)

    probe.open("hold 2")
    os.kill(worker, signal.SIGKILL)

    wait_for_status(follower, "completed")
    wait_for_status(holder, "completed")


def test_a_timeout_frees_its_place_though_its_thread_goes_on(probe):
    holder = runs.start(flows.holding_briefly, {"probe": probe})
    probe.wait("hold 1")
    runs.start(flows.following, {"probe": probe})

    followed = probe.wait("followed")

    assert not followed["was_let_go"]
    assert "StepTimeout" in wait_for_status(holder, "failed").error
    assert followed["at"] >= holder.created_at.timestamp() + flows.TIMEOUT


def test_a_cancelled_attempt_keeps_its_place_until_it_ends(probe):
    holder = runs.start(flows.holding, {"probe": probe})
    probe.wait("hold 1")
    in_line(probe)

    assert runs.cancel(holder).status == "cancelled"
    time.sleep(2 * LEASE)
    probe.open("hold 1")

    assert probe.wait("followed")["was_let_go"]
