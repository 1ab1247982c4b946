"""Bytes go with the last run that holds them, and never before."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from django.db import connection, transaction

from agentflow import END, START, Graph, InvalidAnswer, InvalidState, register, reviews, runs, upkeep
from agentflow.engine.state import files
from agentflow.models import Run
from tests.files import flows
from tests.files.flows import order, pdf, read
from tests.files.storage import Bucket
from tests.support.waiting import wait_for_status

pytestmark = pytest.mark.django_db(transaction=True)


def prune(older_than=timedelta(0), **options):
    return sum(upkeep.prune(older_than, **options))


def finished(**values):
    return runs.cancel(runs.start(flows.purchase, order(**values)))


def test_bytes_go_with_their_run_and_not_in_a_dry_run(stored):
    finished()
    runs.start(flows.purchase, order(quote=pdf(b"live")))
    assert prune(dry_run=True) == 1 and prune(timedelta(days=1)) == 0
    assert stored() == [b"live", b"quote"]
    assert prune() == 1
    assert stored() == [b"live"]


def test_a_fork_and_an_unrelated_run_keep_a_file(stored):
    source = finished()
    file = source.state["quote"]
    fork, other = runs.fork(source.head), runs.start(flows.purchase, {"terms": file})
    prune()
    assert read(fork.state["quote"]) == b"quote"
    runs.cancel(fork)
    assert prune() == 2
    assert read(other.state["terms"]) == b"quote" and len(stored()) == 1
    runs.cancel(other)
    prune()
    assert stored() == []
    with pytest.raises(InvalidState, match="has been deleted"):
        runs.start(flows.purchase, {"terms": file})


def test_a_threads_memory_keeps_its_files(stored):
    graph = Graph("remembering", flows.Papers, release=False)
    graph.add("nothing", lambda: None)
    graph.edge(START, "nothing", END)
    register(graph)
    turns = [runs.invoke(graph, {"papers": [pdf(content)]}, thread="t") for content in (b"one", b"two")]
    prune()
    assert [read(one) for one in turns[1].state["papers"]] == [b"one", b"two"]
    for run in Run.objects.filter(released=False):
        runs.release(run)
    prune()
    assert stored() == []


def test_what_a_verb_rolled_back_is_pruned_whatever_its_age(stored):
    pending = runs.invoke(flows.purchase, order()).pending.get()
    with transaction.atomic():
        runs.start(flows.purchase, order(quote=pdf(b"rolled back")))
        transaction.set_rollback(True)
    with pytest.raises(InvalidAnswer):
        reviews.answer(pending, by=None, changes={"quote": pdf(b"refused"), "amount": "many"})
    assert len(stored()) == 3
    prune(timedelta(days=30))
    assert stored() == [b"quote"]


@pytest.mark.parametrize("atomic", [True, False])
def test_what_a_failed_step_made_is_pruned_while_its_run_stays(atomic, stored):
    graph = Graph("failing", flows.Papers)
    graph.add("make", lambda: {"papers": [pdf()]}, atomic=atomic)
    graph.edge(START, "make")
    graph.route("make", lambda: 1 / 0, [END])
    assert runs.invoke(register(graph)).status == "failed"
    assert stored() == [b"quote"]
    assert prune() == 0
    assert stored() == []


def test_what_a_killed_worker_stored_is_pruned(qcluster, settings, stored):
    qcluster(flows=[flows], agentflow={"LEASE": 1, "MAX_CRASHES": 1}, settings={"STORAGES": settings.STORAGES})
    run = runs.invoke(flows.purchase, order())
    reviews.answer(run.pending.get(), by=None)
    wait_for_status(run, "completed")
    wait_for_status(runs.start(flows.dying), "failed")
    assert b"lost" in stored()
    prune(timedelta(days=1))
    assert stored() == [b"quote"]


@pytest.mark.parametrize("commits", [True, False])
@pytest.mark.parametrize("is_new", [True, False])
def test_prune_spares_the_bytes_of_a_transaction_in_flight(commits, is_new, stored, monkeypatch):
    """With an old file, its last holder goes while another run is taking it."""
    source = finished()
    given = pdf(b"new") if is_new else source.state["quote"]
    stored_them, may_end, listed = threading.Event(), threading.Event(), threading.Event()
    if connection.vendor == "sqlite":  # prune must wait for the writer, so let that end once prune has seen no hold
        held = files._held
        monkeypatch.setattr(files, "_held", lambda *ids, **where: (held(*ids, **where), where or listed.set())[0])

    def upload():
        try:
            with transaction.atomic():
                runs.start(flows.purchase, {"quote": given})
                stored_them.set()
                assert (listed if connection.vendor == "sqlite" else may_end).wait(60)
                transaction.set_rollback(not commits)
        finally:
            connection.close()

    with ThreadPoolExecutor() as pool:
        uploading = pool.submit(upload)
        assert stored_them.wait(60)
        if connection.vendor == "sqlite":
            files.delete_leftovers()
        else:
            assert prune() == 1
            assert stored() == [b"new" if is_new else b"quote"]
        may_end.set()
        uploading.result()
    prune()
    assert stored() == ([b"new" if is_new else b"quote"] if commits else [])


def test_an_upload_that_was_set_aside_and_pruned_is_stored_again(stored):
    file = flows.File(pdf())._set_aside()
    prune()
    assert stored() == []
    assert read(runs.start(flows.purchase, {"quote": file}).state["quote"]) == b"quote"


def test_forgetting_deletes_nothing_until_it_commits(stored):
    run = runs.start(flows.purchase, order())
    for commits, left in ((False, [b"quote"]), (True, [])):
        with transaction.atomic():
            files.forget([run.pk])
            assert stored() == [b"quote"]
            transaction.set_rollback(not commits)
        assert stored() == left


def test_bytes_that_could_not_be_deleted_go_with_the_next_prune(stored, monkeypatch):
    finished()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Bucket, "delete", lambda self, name: 1 / 0)
        prune()
    prune()
    assert stored() == []


def test_another_sites_files_and_the_hosts_own_are_left(settings, stored):
    files.storage().save("avatar.png", pdf(b"host"))
    key, settings.SECRET_KEY = settings.SECRET_KEY, "of another site"
    flows.File(pdf(b"theirs"))._set_aside()
    finished()  # as if the key had been rotated since
    settings.SECRET_KEY = key
    prune()
    assert stored() == [b"host", b"theirs"]
