"""One worker at the default CONCURRENCY, which the host's code and its callers' locks try to stall."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from django.db import connection, transaction
from django.db.models import F
from django.test import override_settings
from django_q.tasks import async_task

from agentflow import runs
from agentflow.engine.queue import claims
from agentflow.engine.tree.transaction import locked
from agentflow.health import health
from agentflow.models import Run
from tests.bank.models import Account
from tests.engine.worker import flows, stall_flows
from tests.engine.worker.probe import written
from tests.support.factories import AccountFactory, UserFactory
from tests.support.smtp import MailServer
from tests.support.waiting import wait_for_status, wait_until

SETTINGS = {"BASE_URL": "https://shop.example", "LEASE": 2}


@pytest.fixture(scope="module")
def mail_server():
    with MailServer() as server:
        yield server


@pytest.fixture(scope="module", autouse=True)
def cluster(start_cluster, mail_server):
    return start_cluster(flows=[stall_flows], agentflow=SETTINGS, settings=mail_server.settings)


def another_run_completes(graph=flows.quick):
    wait_for_status(runs.start(graph), "completed", timeout=25)  # before any timeout could have freed the worker


@contextmanager
def holding(run):
    """Another caller's transaction, which has used a verb on the run."""

    def close():
        lock.__exit__(None, None, None)
        connection.close()

    lock = locked(run)
    with ThreadPoolExecutor(1) as caller:
        caller.submit(lock.__enter__).result()
        try:
            yield
        finally:
            caller.submit(close).result()


def test_a_run_completes_beside_twelve_each_of_silent_mails_hung_reviews_and_slow_receivers(probe, mail_server):
    manager = UserFactory(groups=["managers"])
    mail_server.is_silent = True
    try:
        mailed = [runs.start(stall_flows.mailing) for _ in range(12)]
        deciding = [runs.start(stall_flows.deciding, {"probe": probe}) for _ in range(12)]
        for _ in range(12):
            runs.start(stall_flows.received, {"probe": probe})
        probe.wait("hung", 24)
        wait_until(lambda: mail_server.kept_waiting)

        another_run_completes()
    finally:
        mail_server.is_silent = False
    probe.open()
    for run in mailed + deciding:
        wait_for_status(run, "waiting")
    wait_until(lambda: mail_server.recipients() == [manager.email] * 12)


@pytest.mark.parametrize(("named", "graph"), stall_flows.timing_out.items(), ids=lambda one: getattr(one, "name", ""))
def test_the_timeout_covers_all_of_the_hosts_code(probe, named, graph):
    run = wait_for_status(runs.start(graph, {"probe": probe}), "failed")
    assert run.error.startswith("StepTimeout") and named.strip() in run.error

    probe.open()
    another_run_completes()
    run.refresh_from_db()
    assert (run.status, run.pending.count()) == ("failed", 0)


def test_a_run_goes_on_past_a_commit_hook_that_hangs(probe):
    run = wait_for_status(runs.start(stall_flows.hooked, {"probe": probe}), "completed")
    assert written(run) == ["after", "hang_after_commit"]
    assert [one.attempt for one in run.history()] == [1, 1, 1]
    assert [note["rows"] for note in probe.notes("next hook")] == [1]


def test_a_step_outside_a_transaction_loses_its_own_at_its_timeout(probe):
    account = AccountFactory()
    run = wait_for_status(runs.start(stall_flows.outside, {"probe": probe, "account": account.pk}), "failed")

    Account.objects.filter(pk=account.pk).update(balance=F("balance") + 100)
    probe.open()
    another_run_completes()
    account.refresh_from_db()
    assert (account.balance, written(run)) == (100, [])


def test_health_says_where_a_worker_is_stuck_for_as_long_as_it_is(probe, cluster):
    runs.start(stall_flows.deciding, {"probe": probe})
    probe.wait("hung")
    with override_settings(AGENTFLOW=SETTINGS):
        stuck = wait_until(lambda: health().stuck)
        assert not health().ok
        assert all(part in stuck for part in ("'hang'", "'ask' of 'workers_deciding'", "probe.hold, line"))
        assert "is stuck in the function 'hang'" in cluster.output()

        probe.open()
        wait_until(lambda: health().ok)


def test_runs_that_had_stalled_never_exceed_concurrency(probe):
    started = [runs.start(stall_flows.slow_to_start, {"probe": probe}) for _ in range(12)]
    probe.wait("hung", 12)
    probe.open("hung")
    probe.wait("counted", 8)
    time.sleep(0.5)  # for any more to arrive
    assert len(probe.notes("counted")) == 8

    probe.open()
    for run in started:
        wait_for_status(run, "completed")


@pytest.mark.postgres
def test_a_caller_that_holds_a_wide_run_holds_up_no_other(probe):
    wide = runs.start(stall_flows.passing, {"probe": probe, "items": list(range(20))})
    probe.wait("branch", 8)
    with holding(wide):
        probe.open()
        another_run_completes()

    wait_for_status(wide, "completed")
    assert len(probe.notes("branch")) == 20


@pytest.mark.postgres
def test_a_locked_overdue_run_hides_no_other_runs_timer(probe):
    overdue, sleeping = (runs.invoke(stall_flows.mailing) for _ in range(2))
    Run.objects.filter(pk=overdue.pk).update(due=1, queue="unserved")
    Run.objects.filter(pk=sleeping.pk).update(due=4e9, queue="unserved")
    with holding(overdue):
        assert claims.next_due("unserved") == 4e9
    assert claims.next_due("unserved") == 1


@pytest.mark.postgres
def test_a_live_worker_keeps_its_session_while_a_caller_holds_its_run_past_the_lease(probe):
    run = runs.start(stall_flows.paying_outside, {"probe": probe})
    probe.wait("paid")
    with holding(run):
        probe.open()
        time.sleep(2 * SETTINGS["LEASE"])

    wait_for_status(run, "completed")
    assert len(probe.notes("paid")) == 1


def test_an_async_steps_spend_does_not_hold_up_the_step_whose_lock_it_needs(probe):
    spending = runs.start(stall_flows.spending_async, {"probe": probe})
    probe.wait("started")
    writing = runs.start(stall_flows.writing_async, {"probe": probe})
    probe.wait("wrote")
    probe.open("started")
    probe.wait("spending")
    probe.open()

    wait_for_status(writing, "completed", timeout=25)
    assert wait_for_status(spending, "completed").spent == 1


def test_runs_go_on_beside_a_review_that_hangs_after_the_shift_has_closed(probe):
    slow = runs.start(flows.thinking, {"probe": probe})
    probe.wait("read")
    async_task("tests.engine.worker.flows.host_task", probe.folder, save=False)
    time.sleep(1.5)  # longer than the shift takes to notice that task
    runs.start(stall_flows.deciding, {"probe": probe})
    probe.wait("hung")
    probe.open("read")
    wait_for_status(slow, "completed")
    another_run_completes()


def test_an_async_step_that_blocks_the_loop_holds_up_no_later_one_and_fails_none(probe):
    wait_for_status(runs.start(stall_flows.with_a_client, {"probe": probe}), "completed")
    runs.start(stall_flows.blocking, {"probe": probe})
    probe.wait("blocking")
    another_run_completes(stall_flows.awaiting)

    displaced = runs.start(stall_flows.with_a_client, {"probe": probe})
    probe.wait("client", 3)
    probe.open()
    assert wait_for_status(displaced, "completed", "failed").status == "completed"


def test_a_last_attempt_waits_for_no_healthy_step_and_holds_up_none(probe):
    runs.start(flows.thinking, {"probe": probe})
    probe.wait("read")
    with transaction.atomic():
        suspect = runs.start(flows.signing, {"probe": probe})
        Run.objects.filter(pk=suspect.pk).update(crashes=2)

    probe.wait("attempt 1")
    another_run_completes()


def test_the_hosts_sync_tasks_start_no_sweepers(probe):
    for count in (1, 2):
        async_task("tests.engine.worker.stall_flows.send_sync_tasks", probe.folder, save=False)
        probe.wait("threads", count)
    first, second = probe.notes("threads")
    assert first["sweepers"] == second["sweepers"] > 0


@pytest.mark.postgres
def test_eight_steps_that_deadlock_on_two_rows_all_complete(probe):
    pair = [account.pk for account in AccountFactory.create_batch(2)]
    started = [runs.start(flows.deadlocking, {"probe": probe, "items": pair[:: (-1) ** n]}) for n in range(8)]
    probe.wait("first lock", 2)
    probe.open()

    assert [wait_for_status(run, "completed", "failed").status for run in started] == ["completed"] * 8
    assert [account.balance for account in Account.objects.filter(pk__in=pair)] == [8, 8]
