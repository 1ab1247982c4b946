"""When a worker opens another connection."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from agentflow.engine.db import connections
from agentflow.engine.db.connections import Loan, Pool, close
from tests.support.waiting import wait_until


@pytest.fixture
def crowded(transactional_db, monkeypatch):
    """A worker's pool with plenty lent, those loans, and the coming connection of one more thread."""
    monkeypatch.setattr(connections, "_PATIENCE", 30)
    pool = Pool()
    pool.keeps = True
    lent = {loan: pool.take(loan) for loan in [Loan() for _ in range(connections._PLENTY)]}
    with ThreadPoolExecutor(1) as thread:
        coming = thread.submit(pool.take, Loan())
        wait_until(lambda: pool._waiting)
        yield pool, lent, coming
    for connection in lent.values():
        close(connection)


def test_a_thread_waits_for_a_connection_that_is_in_quick_use(crowded):
    pool, lent, coming = crowded
    loan, used = next(iter(lent.items()))
    used.ensure_connection()
    pool.put(loan, used)
    assert coming.result(10) is used


def test_a_slow_step_keeps_nobody_waiting(crowded):
    _, lent, coming = crowded
    next(iter(lent)).busy_for = lambda: 1
    assert coming.result(10) not in lent.values()


def test_a_connection_that_comes_back_broken_is_not_handed_on(crowded):
    pool, lent, coming = crowded
    pool.put(*next(iter(lent.items())))
    assert coming.result(10) not in lent.values()


def test_nobody_waits_for_long(crowded, monkeypatch):
    pool, lent, _ = crowded
    monkeypatch.setattr(connections, "_PATIENCE", 0.01)
    assert pool.take(Loan()) not in lent.values()
    pool.keeps = False  # which ends the other thread's wait
