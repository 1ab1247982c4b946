"""Random graphs, run with random pauses, failures, forks and orders of execution."""

import os
import random
import time
from contextlib import suppress
from datetime import timedelta

import pytest
from django.db.models import F, Q

from agentflow import Conflict, register, reviews, runs
from agentflow.engine.execution.driver import drive
from agentflow.engine.execution.lease import Lease
from agentflow.engine.queue import claims
from agentflow.engine.state import loading
from agentflow.models import Checkpoint, PendingResponse, Run
from agentflow.models.run import ENDED, UNFINISHED
from agentflow.testing import drain
from tests.engine.random_graphs import build, evaluate, random_blocks
from tests.support.matrix import rounds

SEEDS = range(int(os.environ.get("GRAPH_SEEDS", rounds(25, short=2))))


class FickleLease(Lease):
    """Hands the run back at random, as a crowded worker does."""

    def __init__(self, run, rng):
        super().__init__(run, shared=False)
        self.rng = rng

    def turn_is_over(self):
        return self.rng.random() < 0.3


def assert_nothing_is_stranded():
    everything = {run.pk: run for run in Run.objects.all()}
    asked = set(PendingResponse.objects.filter(status="open").values_list("run", flat=True))
    children = {pk: [] for pk in everything}
    for run in everything.values():
        children.get(run.parent_id, []).append(run)
    for run in everything.values():
        unfinished = [child for child in children[run.pk] if child.status in UNFINISHED]
        moving = [child for child in unfinished if child.status in ("queued", "running") and not child.held_by_id]
        assert run.moving == len(moving)
        assert all(run.moving <= (child.width or run.moving) for child in moving)
        if run.status in ENDED:
            assert not (unfinished or run.pk in asked or run.due)
        elif run.held_by_id:
            assert everything[run.held_by_id].moving
        elif moving:
            assert (run.status, run.due) == ("running", None)
        elif run.status != "failed":
            assert run.due or run.pk in asked or (unfinished and run.status == "waiting")


def move_one(rng):
    due = list(Run.objects.filter(due__lte=time.time()).order_by("id").values_list("pk", flat=True))
    if due:
        Run.objects.filter(pk=rng.choice(due)).update(turn=1)
        [claimed] = claims.claim(1)
        if rng.random() < 0.2:
            with suppress(Conflict):
                rng.choice([runs.pause, runs.resume])(claimed.root)
        drive(FickleLease(claimed, rng))
    return bool(due)


def help_along(rng):
    """Does one of the things that a stopped run waits for."""
    failed = Run.objects.filter(status="failed", root__released=False).filter(~Q(root__phase="undo") | Q(parent=None))
    stopped = [*PendingResponse.objects.filter(status="open").order_by("id"), *failed]
    chosen = rng.choice([*stopped, None])
    if chosen is None:
        Run.objects.exclude(due=None).update(due=F("due") - 100)
    elif isinstance(chosen, Run):
        runs.retry(chosen)
    elif chosen.kind == "interrupt":
        runs.resume(chosen.run, step=rng.random() < 0.2)
    else:
        reviews.answer(chosen, by=None)


def meddle(rng):
    roll, run = rng.random(), rng.choice(Run.objects.order_by("id"))
    with suppress(Conflict):
        if roll < 0.4 and Run.objects.filter(parent=None).count() < 3:
            runs.fork(rng.choice(Checkpoint.objects.order_by("id")))
        elif roll < 0.6:
            runs.pause(run)
        elif roll < 0.8:
            runs.edit(run, {})
        else:
            loading.cache.clear()


def example(seed):
    """A graph of a size that is quick to run, its input, and the state in which it should end."""
    rng = random.Random(seed)
    while True:
        blocks = random_blocks(rng)
        given = {"log": [], "hash": 1, "text": "", "items": [*range(rng.randint(0, 3))], "item": 0, "salt": seed}
        expected = dict(given)
        if 4 <= len(evaluate(blocks, expected)) <= 30:
            return rng, blocks, given, expected


@pytest.mark.parametrize("seed", SEEDS)
def test_every_run_and_fork_ends_in_the_state_of_a_plain_evaluation(db, seed):
    rng, blocks, given, expected = example(seed)
    graph = register(
        build("random", blocks, lambda: rng.choices([None, "transient", "fatal", "pause"], [17, 1, 1, 1])[0])
    )
    runs.start(graph, given)

    for _ in range(3000):
        if not runs.incomplete().exists():
            break
        if not move_one(rng) or rng.random() < 0.2:
            help_along(rng)
        if rng.random() < 0.15:
            meddle(rng)
        assert_nothing_is_stranded()

    for run in Run.objects.filter(parent=None):
        assert (run.status, run.state) == ("completed", expected)
        assert [event.seq for event in runs.stream(run)] == list(range(1, run.seq + 1))


@pytest.mark.parametrize("seed", SEEDS[: rounds(8)])
def test_a_fork_with_changes_leaves_every_earlier_checkpoint_as_it_was(db, seed):
    rng, blocks, given, _ = example(seed)
    run = runs.start(register(build("random", blocks, lambda: None)), given)

    def finish():
        while runs.incomplete().exists():
            drain(advance=timedelta(minutes=2))
            for pending in PendingResponse.objects.filter(status="open"):
                reviews.answer(pending, by=None)

    finish()
    before = {checkpoint.pk: checkpoint.state for checkpoint in Checkpoint.objects.all()}
    salted = {**given, "salt": rng.randint(100, 200)}
    fork = runs.fork(Run.objects.get(pk=run.pk).history()[0], {"salt": salted["salt"]})
    finish()

    evaluate(blocks, salted)
    assert Run.objects.get(pk=fork.pk).state == salted
    assert {checkpoint.pk: checkpoint.state for checkpoint in Checkpoint.objects.filter(root=run.pk)} == before
