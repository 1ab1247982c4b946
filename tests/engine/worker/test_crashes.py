"""One worker with a short lease, which these tests kill, freeze and cut off from its database."""

import os
import signal
import time

import pytest
from django.db import connection, transaction
from django.utils import timezone
from django_q.models import OrmQ

from agentflow import reviews, runs
from agentflow.models import Run
from tests.engine.worker import flows, stall_flows
from tests.engine.worker.probe import steps, written
from tests.support.databases import given_server_url
from tests.support.factories import AccountFactory
from tests.support.waiting import wait_for_status, wait_until

SETTINGS = {"flows": [stall_flows], "agentflow": {"LEASE": 1.5}}


@pytest.fixture(scope="module", autouse=True)
def cluster(start_cluster):
    return start_cluster(**SETTINGS)


def kill_worker(note):
    os.kill(note["pid"], signal.SIGKILL)


def test_a_cluster_killed_between_write_and_commit_writes_each_row_once(cluster, probe):
    run = runs.start(flows.paying, {"probe": probe})
    probe.wait("wrote")
    cluster.kill()
    assert written(run) == ["before"]

    probe.open("wrote")
    cluster.start()

    wait_for_status(run, "completed")
    assert written(run) == ["after", "before", "pay"]
    assert steps(run) == ["before", "pay", "after"]
    first, second = probe.notes("wrote")
    assert (first["attempt"], second["attempt"]) == (1, 2)
    assert first["key"] == second["key"]


def test_an_async_step_killed_between_write_and_commit_writes_each_row_once(probe):
    run = runs.start(flows.paying_async, {"probe": probe})
    kill_worker(probe.wait("wrote"))
    probe.wait("wrote", 2)
    probe.open("wrote")

    wait_for_status(run, "completed")
    assert written(run) == ["after", "before", "pay"]
    assert steps(run) == ["before", "pay", "after"]


def test_once_spend_and_events_outlive_a_killed_worker(probe):
    run = runs.start(flows.calling, {"probe": probe})
    kill_worker(probe.wait("wrote"))
    probe.wait("wrote", 2)
    probe.open("wrote")

    wait_for_status(run, "completed")
    assert len(probe.notes("call")) == 1
    assert written(run) == ["receipt 1"]
    assert run.spent == 8
    assert [event.attempt for event in runs.stream(run) if event.kind == "custom"] == [1, 2]


def test_one_email_is_sent_when_a_question_is_resumed_in_another_process(probe):
    run = runs.invoke(flows.emailing, {"probe": probe})
    reviews.answer(run.pending.get(), by=None)

    wait_for_status(run, "completed")
    assert len({note["pid"] for note in probe.notes("asking")}) == 2
    assert len(probe.notes("email")) == 1
    assert written(run) == ["email_then_ask"]


def test_a_step_that_kills_its_worker_fails_and_its_neighbours_finish(probe):
    neighbours = [runs.start(flows.neighbouring, {"probe": probe}) for _ in range(3)]
    poisoned = runs.start(flows.poisoned, {"probe": probe})
    probe.wait("neighbour", 3)
    probe.wait("poison")
    probe.open("poison")

    wait_for_status(poisoned, "failed")
    assert "MAX_CRASHES" in poisoned.error
    assert len(probe.notes("poison")) == 3
    probe.open()
    for run in neighbours:
        assert wait_for_status(run, "completed", "failed").status == "completed"
        assert written(run) == ["neighbour"]


@pytest.mark.postgres
@pytest.mark.skipif(given_server_url(), reason="The server that DATABASE_URL names is not ours to restart.")
def test_a_database_restart_during_recovery_recovers_each_run_once(postgres_server, probe):
    started = [runs.start(flows.paying, {"probe": probe}) for _ in range(4)]
    kill_worker(probe.wait("wrote", 4))
    probe.wait("wrote", 8)

    connection.close()
    postgres_server.stop("immediate")
    probe.open("wrote")
    postgres_server.start()

    for run in started:
        assert wait_for_status(run, "completed", "failed").status == "completed"
        assert written(run) == ["after", "before", "pay"]
        assert steps(run) == ["before", "pay", "after"]


def test_a_stopped_cluster_finishes_its_steps_and_strands_no_run(cluster, probe):
    endless = runs.start(flows.spinning, {"probe": probe})
    slow = runs.start(flows.thinking, {"probe": probe})
    probe.wait("spin")
    probe.wait("read")
    cluster.process.terminate()
    probe.open("read")
    try:
        assert cluster.process.wait(25) == 0
        assert "think" in written(slow)
        endless.refresh_from_db()
        assert endless.status == "queued"
    finally:
        probe.open()
        cluster.restart()

    wait_for_status(endless, "completed")
    wait_for_status(slow, "completed")
    assert written(slow) == ["after", "before", "think"]


def test_a_frozen_worker_cannot_commit_once_its_lease_was_taken(start_cluster, cluster, probe):
    run = runs.start(flows.signing, {"probe": probe})
    probe.wait("attempt 1")
    with transaction.atomic():  # takes SQLite's write lock, so that the cluster is not frozen while it holds that
        cluster.signal(signal.SIGSTOP)
    try:
        other = start_cluster(**SETTINGS)
        probe.wait("attempt 2")
    finally:
        cluster.signal(signal.SIGCONT)

    probe.open("attempt 1")
    probe.wait("woke")
    assert cluster.stop() == 0  # so the old owner has done all that it ever will
    assert written(run) == []
    probe.open()

    wait_for_status(run, "completed")
    assert written(run) == ["attempt 2"]
    assert steps(run) == ["sign"]
    other.kill()
    cluster.start()


def test_a_cluster_recovers_from_the_death_of_its_idle_worker(probe):
    probe.open()
    for count in (1, 2):
        wait_for_status(runs.start(flows.thinking, {"probe": probe}), "completed")
        wait_until(lambda: not OrmQ.objects.filter(lock__lte=timezone.now()).exists())
        time.sleep(0.5)  # longer than its shift lingers
        kill_worker(probe.wait("read", count))

    wait_for_status(runs.start(flows.quick), "completed")


def test_after_sigterm_no_step_starts(cluster, probe):
    started = [runs.start(stall_flows.twice, {"probe": probe}) for _ in range(10)]
    probe.wait("step", 8)
    seen = cluster.output().count("stopping cluster processes")
    cluster.process.terminate()
    try:
        wait_until(lambda: cluster.output().count("stopping cluster processes") > seen)
        probe.open("stop")
        assert cluster.process.wait(25) == 0
        assert len(probe.notes("step")) == sum(len(steps(Run.objects.get(pk=run.pk))) for run in started) == 8
    finally:
        cluster.restart()

    for run in started:
        wait_for_status(run, "completed")


@pytest.mark.postgres
@pytest.mark.parametrize("step", ["lock_then_wait", "lock_the_run_too"])
def test_a_takeover_ends_a_frozen_workers_session(start_cluster, cluster, probe, step):
    account = AccountFactory()
    run = runs.start(flows.locking[step], {"probe": probe, "account": account.pk})
    probe.wait("locked")
    cluster.signal(signal.SIGSTOP)
    try:
        probe.open()
        other = start_cluster(**SETTINGS)
        wait_for_status(run, "completed")
        other.kill()
    finally:
        cluster.signal(signal.SIGCONT)

    wait_for_status(runs.start(flows.quick), "completed")
    account.refresh_from_db()
    assert (account.balance, written(run)) == (1, [step])


@pytest.mark.parametrize("ending", ["returns", "dies"])
def test_an_undo_waits_for_the_call_in_flight_and_happens_once_whatever_dies(probe, ending):
    run = runs.start(flows.undoable, {"probe": probe})
    calling = probe.wait("calling")
    runs.cancel(run)
    time.sleep(2 * SETTINGS["agentflow"]["LEASE"])
    assert probe.notes("undoing call") == []

    probe.open("calling") if ending == "returns" else kill_worker(calling)
    probe.open("undoing call")
    kill_worker(probe.wait("undoing before"))
    probe.wait("undoing before", 2)
    probe.open()

    wait_for_status(run, "cancelled")
    assert written(run) == ["before", "undo before", "undo call in doubt"]
