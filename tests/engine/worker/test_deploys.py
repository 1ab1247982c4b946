"""Clusters that differ: in the queue that they serve, or in their code."""

from agentflow import reviews, runs
from agentflow.graph.registry import GRAPHS
from tests.bank.models import Ledger
from tests.engine.worker import flows, releases
from tests.engine.worker.probe import steps, written
from tests.support.waiting import wait_for_status, wait_until


def test_a_step_with_a_queue_waits_for_that_cluster_and_runs_only_there(qcluster):
    settings = {"flows": [flows], "q_cluster": {"ALT_CLUSTERS": {"heavy": {"workers": 1}}}}
    qcluster(**settings)
    run = runs.start(flows.routed)
    wait_until(lambda: written(run) == ["fetch"])
    wait_for_status(runs.start(flows.quick), "completed")
    assert written(wait_for_status(run, "queued")) == ["fetch"]

    qcluster(**settings, env={"Q_CLUSTER_NAME": "heavy"})

    assert wait_for_status(run, "completed").state["log"] == ["fetch on default", "render on heavy", "send on default"]


def deploy_here(release):
    """This process stands for the web servers."""
    for name in ("workers_invoice", "workers_contract"):
        GRAPHS.pop(name, None)
    releases.register_release(release)


def test_old_and_new_workers_side_by_side_finish_every_run_once(qcluster):
    deploy_here("old")
    qcluster(flows=[releases], env={"RELEASE": "old"})
    started = [runs.start("workers_invoice", {"dollars": 5}) for _ in range(5)]
    for run in started:
        wait_for_status(run, "waiting")

    deploy_here("new")
    early = runs.start("workers_invoice", {"cents": 500})
    assert "version" in wait_for_status(early, "blocked").reason

    qcluster(flows=[releases], env={"RELEASE": "new"})
    started += [early, *(runs.start("workers_invoice", {"cents": 500}) for _ in range(5))]
    for run in started:
        wait_for_status(run, "waiting")
    for run in started:
        reviews.answer(run.pending.get(), by=None)

    for run in started:
        assert steps(wait_for_status(run, "completed")) == ["first", "second"]
        assert run.state["log"][-1] == "new"
        assert [row.amount for row in Ledger.objects.filter(key=run.thread)] == [500, 500]


def test_a_deploy_that_renames_a_waiting_node_blocks_the_run_until_it_is_rolled_back(qcluster):
    deploy_here("old")
    run = runs.invoke("workers_contract")
    pending = run.pending.get()

    new = qcluster(flows=[releases], env={"RELEASE": "new"})
    assert "approve" in wait_for_status(run, "blocked").reason
    assert [checkpoint.kind for checkpoint in run.history()] == ["input"]

    new.kill()
    qcluster(flows=[releases], env={"RELEASE": "old"})
    wait_for_status(run, "waiting")
    reviews.answer(pending, by=None)
    assert written(wait_for_status(run, "completed")) == ["sign"]
