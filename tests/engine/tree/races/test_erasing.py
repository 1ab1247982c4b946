"""Erasing and deleting, against all that could bring a run's values back."""

from datetime import timedelta
from functools import partial

from agentflow import Conflict, runs, upkeep
from agentflow.models import Checkpoint, Run
from agentflow.models.event import Event
from tests.engine.tree.races.racing import ROUNDS, race, winners
from tests.erasing.flows import MARK, remembering, tables_with
from tests.support import kit


def test_a_fork_or_a_later_turn_stops_the_erasing_or_gets_nothing():
    graph = remembering()
    for round in ROUNDS:
        run = runs.invoke(graph, {"text": MARK}, thread=f"t{round}")
        forking, starting = partial(runs.fork, run.head), partial(runs.start, graph, {"text": "x"}, thread=run.thread)

        erased, other = race(partial(runs.erase, run), starting if round % 2 else forking, jitter=0.01)

        if isinstance(erased, Conflict):
            assert MARK in runs.advance(other).state["log"]
            runs.erase(run)
        elif round % 2:
            assert runs.advance(other).state["log"] == ["x"]
        else:
            assert "has been erased" in str(other)
        assert tables_with(MARK) == set()


def test_erasures_of_one_family_and_a_prune_at_once_act_once():
    graph = kit.flow("a")
    for round in ROUNDS:
        run = runs.invoke(graph, {"text": MARK}, thread=f"{MARK}{round}")
        fork = runs.advance(runs.fork(run.head))
        prune = [lambda: sum(upkeep.prune(timedelta(0)))] * (round % 2)

        outcomes = race(partial(runs.erase, run), partial(runs.erase, fork), *prune, jitter=0.01)

        assert tables_with(MARK) == set()
        assert Event.objects.filter(kind="erased").count() == Run.objects.count()
        assert prune or len(winners(outcomes)) == 2


def test_a_fork_or_a_later_turn_stops_a_delete_or_does_without_the_run():
    graph = remembering()
    for round in ROUNDS:
        run = runs.invoke(graph, {"text": "one"}, thread=f"t{round}" if round % 4 > 1 else None)
        forking, starting = partial(runs.fork, run.head), partial(runs.start, graph, {"text": "x"}, thread=run.thread)

        deleted, other = race(Run.objects.filter(pk=run.pk).delete, starting if round % 2 else forking, jitter=0.01)

        if not isinstance(other, Exception):
            assert ("one" in runs.advance(other).state["log"]) == isinstance(deleted, Conflict)
        assert not Checkpoint.objects.exclude(root__in=Run.objects.all()).exists()
