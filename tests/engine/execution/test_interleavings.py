"""Narrow windows between threads, each held open on purpose."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connections, transaction

from agentflow import runs, upkeep
from agentflow.engine.db.sessions import Sessions
from agentflow.models import Run
from agentflow.testing import drain
from tests.bank.models import Account
from tests.support.factories import AccountFactory
from tests.support.kit import ask, flow, fresh, paid, pay, state_of

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize(("verb", "status"), [(runs.cancel, "cancelled"), (runs.pause, "waiting")])
def test_no_step_starts_after_a_commit_hook_has_stopped_the_run(verb, status):
    started = []

    def first(ctx):
        transaction.on_commit(lambda: verb(Run.objects.get(pk=ctx.run_id)))

    def second():
        started.append(True)

    assert (runs.invoke(flow(first, second)).status, started) == (status, [])


def test_a_late_timeout_does_not_reach_the_connections_next_step():
    timed_out = Sessions(Run())
    with timed_out.of_this_thread():
        timed_out.add(connections["default"])
    with transaction.atomic():
        pay(5)
        timed_out.end()
    assert paid() == [5]


@pytest.mark.postgres
def test_two_steps_that_each_start_a_run_on_the_others_thread_both_finish():
    both_hold_a_lock, attempts = threading.Barrier(2), []

    def cross(text):
        attempts.append(text)
        runs.start("flow", {"text": "elsewhere"}, thread=text, if_busy="join")
        if len(attempts) <= 2:
            both_hold_a_lock.wait(30)

    def advance(run):
        try:
            return runs.advance(run).status
        finally:
            connections.close_all()

    graph = flow(cross)
    started = [runs.start(graph, {"text": other}, thread=own) for own, other in ("AB", "BA")]
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(advance, started)) == ["completed", "completed"]


@pytest.mark.postgres
def test_a_listener_may_wait_for_a_row_that_the_step_holds():
    account, heard = AccountFactory(), threading.Event()

    def credit(ctx):
        Account.objects.update(balance=1)
        ctx.emit("half way")
        assert heard.wait(30)

    def listen(event):
        if event.kind == "custom":
            heard.set()
            Account.objects.update(name="heard")

    assert runs.invoke(flow(credit), on_event=listen).status == "completed"
    account.refresh_from_db()
    assert (account.name, account.balance) == ("heard", 1)


def test_an_enqueued_run_whose_input_no_longer_fits_stays_blocked():
    graph = flow(ask(), state=state_of(old=int))
    first, second = (runs.start(graph, given, thread="t", if_busy="enqueue") for given in ({}, {"old": 1}))
    flow(ask(), state=state_of())
    runs.cancel(first)
    drain()
    drain()
    assert [event.kind for event in runs.stream(second)] == ["blocked"]
    assert [run for run, _ in upkeep.misfits()] == [fresh(second)]
