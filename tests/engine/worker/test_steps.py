"""One healthy worker: timeouts, locks, events, cancelling, timers and messages."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction
from django.db.models import F

from agentflow import AlreadyAnswered, reviews, runs
from agentflow.engine.queue.broker import _ConsiderateOrm
from agentflow.models import Run
from tests.bank.models import Account
from tests.engine.worker import flows
from tests.engine.worker.probe import steps, written
from tests.support.factories import AccountFactory
from tests.support.waiting import wait_for_status, wait_until


@pytest.fixture(scope="module", autouse=True)
def cluster(start_cluster):
    return start_cluster(flows=[flows], agentflow={"CONCURRENCY": 40})


def finished(run):
    wait_for_status(run, "completed", "failed")
    assert run.status == "completed", run.error
    return run


def emitted(run):
    return [event.data for event in runs.stream(run, follow=False) if event.kind == "custom"]


def test_a_slow_step_that_has_not_written_blocks_nobody(probe):
    slow = runs.start(flows.thinking, {"probe": probe})
    probe.wait("read")

    AccountFactory()
    finished(runs.start(flows.quick))

    probe.open("read")
    assert written(finished(slow)) == ["after", "before", "think"]
    assert len(probe.notes("read")) == 1


def test_a_write_under_a_half_read_iterator_commits_once(probe):
    AccountFactory.create_batch(5)
    run = runs.start(flows.iterating, {"probe": probe})
    probe.wait("iterating")
    AccountFactory()
    probe.open("iterating")

    assert written(finished(run)) == ["write_while_iterating"]


@pytest.mark.parametrize("kind", flows.hanging)
def test_a_timed_out_step_fails_and_loses_its_locks_and_writes(probe, kind):
    account = AccountFactory()
    run = runs.start(flows.hanging[kind], {"probe": probe, "account": account.pk})

    wait_for_status(run, "failed")
    assert run.error.startswith("StepTimeout")
    with transaction.atomic():
        Account.objects.select_for_update(nowait=connection.vendor == "postgresql").get(pk=account.pk)
        Account.objects.filter(pk=account.pk).update(balance=F("balance") + 100)

    probe.open("locked")
    if probe.notes("locked"):  # on a very slow machine, its time is up before it gets there
        probe.wait("woke")
    finished(runs.start(flows.quick))
    account.refresh_from_db()
    assert (account.balance, written(run), steps(run)) == (100, [], [])


def test_a_timed_out_call_is_retried_and_its_late_result_is_dropped(probe):
    run = finished(runs.start(flows.hanging_once, {"probe": probe}))
    probe.open("hung")
    probe.wait("woke")
    finished(runs.start(flows.quick))

    run.refresh_from_db()
    assert run.state["log"] == ["attempt 2"]
    assert steps(run) == ["hang_once", "after"]


@pytest.mark.postgres
def test_steps_that_deadlock_both_finish_without_a_retry_policy(probe):
    one, two = (account.pk for account in AccountFactory.create_batch(2))
    started = [runs.start(flows.deadlocking, {"probe": probe, "items": order}) for order in ([one, two], [two, one])]
    probe.wait("first lock", 2)
    probe.open("first lock")

    for run in started:
        finished(run)
    assert [account.balance for account in Account.objects.filter(pk__in=[one, two])] == [2, 2]


def sessions():
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()")
        return cursor.fetchone()[0]


@pytest.mark.postgres
def test_steps_outside_a_transaction_hold_no_connection_while_they_wait(probe):
    before = sessions()
    run = runs.start(flows.meeting_outside, {"probe": probe, "items": list(range(40))})
    for item in range(40):
        probe.wait(f"item {item}")

    assert sessions() - before <= 10
    probe.open()
    assert len(finished(run).state["log"]) == 40


def test_events_are_visible_while_the_steps_transaction_is_open(probe):
    run = runs.start(flows.reporting, {"probe": probe})
    wait_until(lambda: emitted(run) == ["before the write"])

    probe.open("emitted")
    probe.wait("wrote")
    if connection.vendor == "postgresql":  # on SQLite the step now holds the only write lock
        wait_until(lambda: emitted(run) == ["before the write", "after the write"])
    assert written(run) == []

    probe.open("wrote")
    events = list(runs.stream(run))
    assert [event.kind for event in events] == ["started", "custom", "custom", "step", "completed"]
    assert emitted(run) == ["before the write", "after the write"]


def test_cancelling_during_the_last_step_closes_the_child_and_the_question(probe):
    run = runs.start(flows.family, {"probe": probe})
    probe.wait("last")
    pending = wait_until(lambda: run.pending.first())

    runs.cancel(run)
    probe.open("last")
    with pytest.raises(AlreadyAnswered):
        reviews.answer(pending, by=None)
    finished(runs.start(flows.timed))  # time for the cancelled step to try its commit

    run.refresh_from_db()
    pending.refresh_from_db()
    assert {run.status, *(child.status for child in run.children.all())} == {"cancelled"}
    assert pending.status == "withdrawn"
    assert written(run) == ["before"]
    assert probe.notes("committed") == []
    assert [event.kind for event in runs.stream(run)][-1] == "cancelled"
    assert runs.tag(flows.family, run.thread).version == 1


def test_a_running_step_can_see_that_it_was_cancelled(probe):
    run = runs.start(flows.watching, {"probe": probe})
    probe.wait("watching")
    assert probe.notes("noticed") == []

    runs.cancel(run)

    probe.wait("noticed")
    finished(runs.start(flows.quick))
    assert written(run) == []


def someone_waits_for_a_lock():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock' LIMIT 1"
        )
        return cursor.rowcount


@pytest.mark.postgres
@pytest.mark.parametrize(
    ("step", "caller_waits"),
    [("lock_then_wait", 0), ("lock_then_wait", 0.7), ("lock_then_emit", 0), ("lock_then_once", 0)],
)
def test_a_caller_that_cancels_and_then_writes_the_steps_row_wins(probe, step, caller_waits):
    """PostgreSQL looks for a deadlock once, a second into each wait, so the step's commit is tried around that."""
    account = AccountFactory()
    run = runs.start(flows.locking[step], {"probe": probe, "account": account.pk})
    probe.wait("locked")

    def cancel_and_write():
        try:
            with transaction.atomic(), connection.cursor() as cursor:
                cursor.execute("SET LOCAL lock_timeout = '20s'")
                runs.cancel(run)
                Account.objects.filter(pk=account.pk).update(balance=F("balance") + 100)
        finally:
            connection.close()

    with ThreadPoolExecutor(1) as thread:
        caller = thread.submit(cancel_and_write)
        try:
            wait_until(someone_waits_for_a_lock)
            time.sleep(caller_waits)
        finally:
            probe.open("locked")
        caller.result(60)

    account.refresh_from_db()
    run.refresh_from_db()
    assert (run.status, account.balance, written(run)) == ("cancelled", 100, [])


def test_sleeps_backoffs_and_deadlines_ring_with_no_message(probe):
    run = finished(runs.start(flows.timed))

    assert written(run) == ["after", "flaky"]
    assert reviews.get(flows.timed, run.thread, "ask").status == "expired"


def test_a_run_started_in_a_slow_transaction_runs_when_that_commits(probe):
    with transaction.atomic():
        run = runs.start(flows.quick)
        time.sleep(0.7)  # longer than a shift lingers, so that a wake sent before the commit would be wasted
        assert written(run) == []

    assert written(finished(run)) == ["after", "before"]


def test_a_run_started_in_a_transaction_that_rolls_back_leaves_nothing(probe):
    with transaction.atomic():
        run = runs.start(flows.quick, thread="rolled back")
        transaction.set_rollback(True)

    again = finished(runs.start(flows.quick, thread="rolled back"))
    assert not Run.objects.filter(pk=run.pk).exists()
    assert written(again) == ["after", "before"]
    assert runs.tag(flows.quick, "rolled back").version == 1


@pytest.mark.parametrize("fault", ["lost", "refused", "doubled"])
def test_a_faulty_message_changes_nothing(probe, monkeypatch, fault):
    enqueue, sent = _ConsiderateOrm.enqueue, []

    def faulty(broker, task):
        sent.append(task)
        if fault == "refused":
            raise ConnectionError("The broker is down.")
        for _ in range(10 if fault == "doubled" else 0):
            enqueue(broker, task)

    monkeypatch.setattr(_ConsiderateOrm, "enqueue", faulty)
    time.sleep(0.5)  # the last test's shift would otherwise find the run, and its message would cover this one
    run = finished(runs.start(flows.quick))

    assert sent
    assert written(run) == ["after", "before"]
