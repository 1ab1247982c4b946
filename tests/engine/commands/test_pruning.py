from datetime import timedelta

import pytest
from django.apps import apps

from agentflow import AgentflowError, runs, upkeep
from agentflow.engine.commands import pruning
from agentflow.models import Run, Tag
from agentflow.models.notice import Notice
from agentflow.models.once_result import OnceResult
from tests.support.factories import UserFactory
from tests.support.kit import after, ask, boom, chain, decide, fan, flow, fresh, node

pytestmark = pytest.mark.django_db


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(pruning, "BATCH", 2)


def prune(days=0, **options):
    return sum(upkeep.prune(timedelta(days=days), **options))


def test_an_old_run_goes_with_everything_in_its_tree():
    user = UserFactory(groups=["managers"])
    run = runs.invoke(fan([node("sub", chain(ask(assign="managers")))], [node("say", lambda ctx: ctx.emit("x"))]))
    runs.edit(run.pending.get().run, {"n": 1}, by=user)
    decide(runs.advance(run), by=user)
    assert (prune(days=1), prune(dry_run=True), prune()) == (0, 1, 1)
    left = [model.__name__ for model in apps.get_app_config("agentflow").get_models() if model.objects.exists()]
    assert left == ["Structure"]


def test_live_runs_and_the_ancestry_of_a_fork_still_load_and_go_on():
    failed = runs.invoke(flow(boom, name="failing"))
    waiting, source = runs.invoke(flow("a", ask(), "b")), decide(runs.invoke("flow", {"n": 1}))
    middle = decide(runs.advance(runs.fork(after(source, "a"), {"text": "x"})))
    fork = runs.advance(runs.fork(middle.history()[2]))
    for _ in range(3):
        decide(runs.invoke("flow"))
    assert (prune(dry_run=True), prune()) == (3, 3)
    assert (decide(waiting).state, fresh(failed).status) == ({"log": ["a", "b"]}, "failed")
    assert decide(fork).state == {"n": 1, "text": "x", "log": ["a", "b"]}
    assert fresh(fork).history()[0].run == source
    assert (prune(dry_run=True), prune(), Run.objects.get()) == (4, 4, failed)


def test_a_fork_from_inside_a_branch_keeps_its_source():
    run = decide(runs.invoke(fan(["a", ask()], ["b"])))
    fork = runs.advance(runs.fork(next(one for one in run.children.all() if "a" in one.state["log"]).history()[1]))
    assert (prune(), decide(fork).state) == (0, run.state)


def test_a_threads_memory_stays_until_it_is_released():
    graph = flow("a", release=False)
    for _ in range(3):
        runs.invoke(graph, thread="t")
    assert prune() == 0
    last = runs.invoke(graph, thread="t")
    assert last.state["log"] == ["a"] * 4
    runs.release(last)
    assert (prune(keep_tags=1), runs.tag(graph, "t").checkpoint.state) == (0, last.state)
    assert (prune(), Run.objects.count()) == (4, 0)


def test_keep_tags_spares_each_threads_latest():
    graph = flow("a")
    for thread in "ttttu":
        runs.invoke(graph, thread=thread)
    assert prune(keep_tags=2) == 2
    runs.invoke(graph, thread="t")
    assert sorted(Tag.objects.values_list("thread", "version")) == [("t", 3), ("t", 4), ("t", 5), ("u", 1)]


def test_forking_a_pruned_checkpoint_is_a_clear_error():
    checkpoint = runs.invoke(flow("a")).history()[0]
    prune()
    with pytest.raises((AgentflowError, Run.DoesNotExist)):
        runs.fork(checkpoint)
    assert not Run.objects.exists()


def test_once_results_and_unsent_mail_go_with_their_run(db, settings):
    settings.AGENTFLOW, settings.EMAIL_BACKEND = {"BASE_URL": "https://shop.example"}, "no.such.Backend"
    UserFactory(groups=["managers"])
    runs.cancel(runs.invoke(flow(node("a", lambda ctx: ctx.once("a", dict)), ask(assign="managers"))))
    assert OnceResult.objects.exists() and Notice.objects.exists()

    assert sum(upkeep.prune(timedelta(0))) == 1
    assert not OnceResult.objects.exists() and not Notice.objects.exists()
