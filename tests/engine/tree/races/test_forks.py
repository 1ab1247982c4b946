"""Forks against pruning, and against each other."""

from datetime import timedelta
from functools import partial

from agentflow import runs, upkeep
from agentflow.models import Run, Tag
from agentflow.testing import drain
from tests.engine.tree.races import flows
from tests.engine.tree.races.racing import ROUNDS, race


def prune():
    return sum(upkeep.prune(timedelta(0)))


def test_a_fork_keeps_its_source_or_finds_it_pruned():
    for _ in ROUNDS:
        source = runs.invoke(flows.plain)

        fork, _ = race(partial(runs.fork, source.history()[1]), prune, jitter=0.01)

        if isinstance(fork, Exception):
            assert not Run.objects.filter(thread=source.thread).exists()
        else:
            fork = runs.advance(fork)
            assert (fork.status, fork.state["log"]) == ("completed", ["first", "second"])
            assert [checkpoint.kind for checkpoint in fork.history()] == ["input", "step", "fork", "step"]


def test_forks_made_and_finished_at_once_each_get_their_own_label_and_tag():
    for _ in ROUNDS:
        source = runs.invoke(flows.plain)

        forks = race(*[partial(runs.fork, source.history()[1])] * 3)
        race(drain, drain, drain)

        assert sorted(fork.fork_label for fork in forks) == ["b", "c", "d"]
        tags = Tag.objects.filter(thread=source.thread).order_by("version")
        assert [tag.version for tag in tags] == [1, 2, 3, 4]
        assert {tag.run for tag in tags} == {source, *forks}
