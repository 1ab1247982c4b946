"""Random graphs whose runs fail, fork and give up at random. A state lists the keys of the visits behind it."""

import random
from contextlib import suppress
from dataclasses import replace

import pytest

from agentflow import Conflict, register, runs
from agentflow.models import Checkpoint, Run
from tests.bank.models import Ledger
from tests.engine.random_graphs import build
from tests.engine.test_random_graphs import SEEDS, assert_nothing_is_stranded, example, help_along, move_one


def keys_in(state):
    return {entry.removeprefix("key ") for entry in state["log"] if entry.startswith("key ")}


def make_undoable(plan, rng, builds_on):
    def acting(step):
        def act(state, ctx):
            Ledger.objects.get_or_create(key=ctx.idempotency_key, note="done")  # as a gateway honours a key
            builds_on[ctx.idempotency_key] = keys_in(state)
            update = step(state, ctx)
            return {**update, "log": [*update["log"], f"key {ctx.idempotency_key}"]}

        return act

    def undo(state, ctx):
        visit = ctx.undoing
        assert (visit.idempotency_key in keys_in(state)) != visit.in_doubt
        if rng.random() < 0.15:
            raise rng.choice([TimeoutError, ValueError])
        Ledger.objects.create(key=visit.idempotency_key, note=f"{ctx.run_id} {visit.in_doubt}")

    for name, node in plan.nodes.items():
        if node.kind == "subgraph":
            make_undoable(node.action, rng, builds_on)
        elif node.kind == "step" and not name.endswith("_out"):
            plan.nodes[name] = replace(node, action=acting(node.action), undo=undo)


def meddle(rng):
    roll, run = rng.random(), rng.choice(Run.objects.filter(parent=None).order_by("id"))
    with suppress(Conflict):
        if roll < 0.6 and Run.objects.filter(parent=None).count() < 4:
            runs.fork(rng.choice(Checkpoint.objects.order_by("id")))
        elif roll > 0.6 and Ledger.objects.count() > 2:
            rng.choice([runs.cancel, runs.release])(run)


@pytest.mark.parametrize("seed", SEEDS)
def test_every_visit_is_in_force_or_undone_exactly_once_and_in_order(db, seed):
    _, blocks, given, _ = example(seed)
    rng, builds_on = random.Random(seed), {}
    graph = build("random", blocks, lambda: rng.choices([None, "transient", "fatal", "pause"], [15, 2, 2, 1])[0])
    make_undoable(graph._plan, rng, builds_on)
    runs.start(register(graph), given)

    for _ in range(3000):
        if not runs.incomplete().exists():
            break
        if not move_one(rng) or rng.random() < 0.2:
            help_along(rng)
        if rng.random() < 0.25:
            meddle(rng)
        assert_nothing_is_stranded()

    assert not runs.incomplete().exists()
    done = list(Ledger.objects.filter(note="done").order_by("pk").values_list("key", flat=True))
    undos = list(Ledger.objects.exclude(note="done").order_by("pk").values_list("key", "note"))
    undone = [key for key, _ in undos]
    in_force = {key for run in Run.objects.filter(parent=None, status="completed") for key in keys_in(run.state)}
    assert sorted([*in_force, *undone]) == sorted(done)
    for place, key in enumerate(undone):
        assert builds_on[key].isdisjoint(undone[:place])
    steps = Checkpoint.objects.filter(kind="step").order_by("pk")
    commits = [key for one in steps for key in keys_in({"log": [], **one.update})]
    for run in Run.objects.filter(parent=None):
        its_own = [key for key, note in undos if note == f"{run.pk} False"]
        assert its_own == [key for key in reversed(commits) if key in its_own]
