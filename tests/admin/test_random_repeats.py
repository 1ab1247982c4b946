"""Random graphs that fail, and are forked, edited and cancelled at random. The steps themselves say what ran."""

import random
from contextlib import suppress
from dataclasses import dataclass, replace

import pytest
from django.db import transaction

from agentflow import AgentflowError, register, runs
from agentflow.admin import previews
from agentflow.engine.execution.context import current_step
from agentflow.graph.registry import find_plan
from agentflow.models import Checkpoint, Run
from tests.engine.random_graphs import build
from tests.engine.test_random_graphs import SEEDS, example, help_along, move_one


@dataclass(frozen=True)
class Call:
    path: str
    items: tuple
    line: frozenset
    """The run that made it, and those above."""


@dataclass
class Promise:
    root: object
    listed: set
    calls_before: int
    bystanders: set
    """The branches that an edit leaves as they were."""
    until: int | None = None


def line_of(run):
    return [run, *line_of(run.parent)] if run.parent else [run]


def record_calls(plan, calls, rng):
    def recording(name, action):
        def step(state, ctx):
            line = line_of(Run.objects.get(pk=current_step.get().pk))
            items = tuple(run.state["item"] for run in line if run.role == "map")
            calls.append(Call(ctx.path, items, frozenset(run.pk for run in line)))
            return None if name.endswith("_out") else action(state, ctx)

        return step

    for name, node in plan.nodes.items():
        if node.kind == "subgraph":
            record_calls(node.action, calls, rng)
        elif node.kind == "step":
            undo = (lambda: None) if rng.random() < 0.2 else None
            plan.nodes[name] = replace(node, action=recording(name, node.action), undo=undo)


def meddle(rng, calls, promises):
    roll, bystanders = rng.random(), set()
    changes = {"items": rng.sample(range(4), rng.randint(1, 2))} if rng.random() < 0.3 else {}
    if roll < 0.4 and Run.objects.filter(parent=None).count() < 4:
        point = rng.choice(Checkpoint.objects.order_by("id"))
        cancel = previews.goes_on(point.root) and rng.random() < 0.5
        run, preview = previews.fork(point.root, point, changes, None, cancel=cancel)
    elif roll > 0.4 and (stopped := list(Run.objects.filter(status__in=("failed", "waiting")).order_by("id"))):
        run = rng.choice(stopped)
        plan = find_plan(run.graph, run.scope)
        outside_splits = set(plan.nodes).difference(
            *(plan.branch_nodes(one) for one in plan.exits.values() if one.splits)
        )
        may_jump = run.status == "failed" and not run.join and rng.random() < 0.5
        goto = rng.choice(sorted(outside_splits)) if may_jump else ""
        run, preview = previews.edit(run, {}, None, previews.attempted_step(run, plan), goto, afresh=rng.random() < 0.5)
        bystanders = set(Run.objects.values_list("pk", flat=True)) - {one.pk for one in line_of(run)}
        for earlier in promises:  # a goto leads where no earlier preview could foresee
            if goto and earlier.root == run.root_id and earlier.until is None:
                earlier.until = len(calls)
    else:
        return
    listed = {one.path for one in preview.repeats}
    assert listed <= {call.path for call in calls}
    promises.append(Promise(run.root_id, listed | {preview.kept}, len(calls), bystanders))


def play(seed):
    """How many repeats were found in their previews."""
    _, blocks, given, _ = example(seed)
    rng, calls, promises = random.Random(seed), [], []
    graph = build(f"random{seed}", blocks, lambda: rng.choices([None, "transient", "fatal", "pause"], [12, 1, 3, 1])[0])
    record_calls(graph._plan, calls, rng)
    runs.start(register(graph), given)
    for _ in range(150):
        if not move_one(rng):
            help_along(rng)
        if len(promises) < 12 and rng.random() < 0.3:
            with suppress(AgentflowError), transaction.atomic():
                meddle(rng, calls, promises)

    repeats = 0
    for promise in promises:
        done = {(call.path, call.items) for call in calls[: promise.calls_before]}
        later = [call for call in calls[promise.calls_before : promise.until] if promise.root in call.line]
        again = {call.path for call in later if (call.path, call.items) in done and not call.line & promise.bystanders}
        assert again <= promise.listed
        repeats += len(again)
    return repeats


@pytest.mark.parametrize("seed", SEEDS)
def test_whatever_runs_again_after_a_fork_or_an_edit_was_in_its_preview(db, seed):
    assert play(seed) > 0
