"""Commits that share a statement. Each test holds the group's first member back until all have joined."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from django.db import connection, transaction

from agentflow import runs
from agentflow.engine.db import prepared
from agentflow.engine.db.connections import Loan, pool
from agentflow.engine.db.groups import groups
from agentflow.engine.execution.driver import drive
from agentflow.engine.execution.lease import Lease
from agentflow.engine.queue import claims
from agentflow.engine.tree import plain_commit
from agentflow.models import Checkpoint, Run
from tests.support.kit import ask, each, events, flow, fresh, node
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]


@pytest.fixture
def sizes(monkeypatch):
    """How many commits each statement was given."""
    seen, write = [], plain_commit._write
    monkeypatch.setattr(plain_commit, "_write", lambda some, **how: seen.append(len(some)) or write(some, **how))
    return seen


def work(run):
    lease = Lease(run, shared=True)
    lease.loan = Loan()
    lease.loan.take(permit=False)
    try:
        drive(lease)
    finally:
        lease.loan.give_back()


@contextmanager
def together(claimed):
    first = claimed[0]
    with ThreadPoolExecutor(len(claimed)) as threads:
        with pool.line(first.root_id if first.parent_id else None, 1):
            working = [threads.submit(work, run) for run in claimed]
            wait_until(lambda: len(getattr(groups._gathering.get(first.parent_id), "items", ())) == len(claimed))
        yield
    for one in working:
        one.result()


def test_siblings_end_in_one_statement_with_their_events_numbered_and_their_parent_due(sizes):
    run = runs.start(each(node("add", lambda item: {"total": item})), {"items": [1, 2, 3]})
    drive(Lease(claims.claim(1)[0], shared=False))
    sizes.clear()
    with together(claims.claim(3)):
        pass
    assert (sizes, fresh(run).moving) == ([3], 0)
    assert runs.advance(run).state["total"] == 6
    assert [event.seq for event in events(run)] == list(range(1, fresh(run).seq + 1))


def test_a_sibling_that_was_taken_over_writes_nothing_and_spoils_nothing():
    run = runs.start(each(node("add", lambda item: {"total": item})), {"items": [1, 2, 3]})
    drive(Lease(claims.claim(1)[0], shared=False))
    claimed = claims.claim(3)
    Run.objects.filter(pk=claimed[1].pk).update(token=99)
    with together(claimed):
        pass
    assert [fresh(one).status for one in claimed] == ["completed", "running", "completed"]
    assert (fresh(run).moving, fresh(run).due, Checkpoint.objects.filter(node="add").count()) == (1, None, 2)


def test_a_run_that_a_caller_holds_keeps_no_other_waiting():
    graph = flow("a", ask())
    held, *others = [runs.start(graph) for _ in range(3)]
    claimed = claims.claim(3)
    with ThreadPoolExecutor(1) as thread:
        locked, done = threading.Event(), threading.Event()

        def hold():
            with transaction.atomic():
                runs.pause(held)
                locked.set()
                done.wait(30)
            connection.close()

        thread.submit(hold)
        locked.wait(30)
        with together(claimed):
            try:
                wait_until(lambda: all(fresh(run).status == "waiting" for run in others))
                assert fresh(held).steps == 0
            finally:
                done.set()
    assert (fresh(held).steps, fresh(held).reason) == (1, "Paused before review")


def statements_prepared():
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_prepared_statements")
        return cursor.fetchone()[0]


def test_only_moving_a_run_prepares_statements_and_the_hosts_own_stay_as_they_were():
    connection.close()
    started = [runs.start(flow(*"abcdefgh")) for _ in range(8)]
    assert statements_prepared() == 0
    runs.advance(started[0])
    assert statements_prepared() > 0
    assert connection.connection.prepare_threshold is None


def test_a_pooler_is_noticed_with_no_setting(pgbouncer):
    pooled = connection.copy()
    pooled.settings_dict |= {"HOST": "127.0.0.1", "PORT": pgbouncer.port}
    try:
        assert (prepared.is_direct(connection), prepared.is_direct(pooled)) == (True, False)
    finally:
        pooled.close()
