"""Changing a graph under live runs."""

from contextlib import suppress
from decimal import Decimal
from typing import Annotated, TypedDict

import pytest
from pydantic import AfterValidator

from agentflow import END, START, Conflict, Review, Sleep, append, reviews, runs, upkeep
from agentflow.graph.registry import GRAPHS
from agentflow.models import Checkpoint
from agentflow.testing import drain
from tests.support.kit import (
    after,
    ask,
    build,
    chain,
    decide,
    deploy,
    each,
    events,
    fan,
    flow,
    fresh,
    node,
    paid,
    pay,
    state_of,
)

pytestmark = pytest.mark.django_db


class Old(TypedDict, total=False):
    dollars: int
    items: list[int]
    item: int
    log: Annotated[list[str], append]


class New(TypedDict, total=False):
    cents: int
    items: list[int]
    item: int
    log: Annotated[list[str], append]


def to_cents(version, stored):
    assert version == 1
    if "dollars" in stored:
        stored["cents"] = stored.pop("dollars") * 100
    return stored


V1, V2 = {"state": Old}, {"state": New, "version": 2, "upgrade": to_cents}
CHARGE = node("charge", lambda cents: pay(cents))


def settled(run):
    drain()
    return fresh(run)


def approve_until_done(run):
    """An upgrade may have a question asked again."""
    for _ in range(2):
        if settled(run).pending.exists():
            with suppress(Conflict):
                decide(run)
    return fresh(run)


def stored():
    return list(Checkpoint.objects.order_by("pk").values())


SHAPES = {
    "plain": lambda one: flow("a", one, "b"),
    "branch": lambda one: fan(["a", one], ["b"]),
    "map": lambda one: each("a", one),
    "subgraph": lambda one: flow(node("sub", chain("a", one)), "b"),
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@every_shape
@pytest.mark.parametrize("cure", [ask("check"), node("verify", Review("?"), aliases=["check"])])
def test_a_renamed_node_blocks_a_waiting_run_until_the_code_fits(shape, cure):
    run = runs.invoke(shape(ask("check")), {"items": [1]})
    before, pending = stored(), run.pending.get()
    shape(ask("verify"))
    assert [reason for _, reason in upkeep.misfits() if "'check'" in reason]
    run = settled(run)
    assert run.status == "blocked" and "'check'" in run.reason and len(events(run, "blocked")) == 1
    with pytest.raises(Conflict):
        reviews.answer(pending, by=None)
    assert stored() == before and run.history()[0].state["items"] == [1]
    shape(cure)
    assert (settled(run).status, run.pending.get(), list(upkeep.misfits())) == ("waiting", pending, [])
    assert decide(run).status == "completed"


@every_shape
def test_a_new_step_ahead_is_followed(shape):
    run = runs.invoke(shape(node("inner", chain(ask()))), {"items": [1]})
    shape(node("inner", chain(ask(), "added")))
    assert "added" in decide(run).state["log"]


def test_a_renamed_subgraph_or_split_continues_through_its_alias():
    run = runs.invoke(flow(node("old", chain("a", ask(), "b"))))
    flow(node("new", chain("a", ask(), "b")))
    assert settled(run).status == "blocked"
    graph = build(node("new", chain("a", ask(), "b"), aliases=["old"]), "split", ask("wait"))
    graph.edge(START, "new", "split")
    graph.parallel("split", ["wait"], join=END)
    graph.edge("wait", END)
    deploy(graph)
    assert decide(settled(run)).next == ["wait"]
    graph = build(node("spread", aliases=["split"]), ask("wait"))
    graph.edge(START, "spread")
    graph.parallel("spread", ["wait"], join=END)
    graph.edge("wait", END)
    deploy(graph)
    assert decide(settled(run)).status == "completed"


def test_without_its_graph_a_run_blocks_reads_as_json_and_can_be_cancelled():
    graph = flow(ask(show=["amount"]), pay)
    waiting, queued, doomed = runs.invoke(graph, {"amount": 5}), *(runs.start(graph, {"amount": 5}) for _ in "12")
    del GRAPHS["flow"]
    assert [settled(run).status for run in (waiting, queued)] == ["blocked"] * 2
    assert fresh(waiting).state["amount"] == waiting.pending.get().values["amount"] == "5"
    assert runs.cancel(doomed).status == "cancelled"
    deploy(graph)
    assert [decide(settled(run)).state["amount"] for run in (waiting, queued)] == [Decimal(5)] * 2


@pytest.mark.parametrize("keys", [{"text": int}, {}], ids=["changed", "removed"])
def test_a_changed_type_blocks_by_name_and_loses_nothing(keys):
    run = runs.start(flow(node("a", lambda: None)), {"text": "abc"})
    before = stored()
    flow(node("a", lambda: None), state=TypedDict("Changed", keys))
    run = settled(run)
    assert (run.status, run.state["text"], stored()) == ("blocked", "abc", before) and "'text'" in run.reason
    flow("a")
    assert settled(run).status == "completed"


def test_a_blocked_run_is_freed_by_an_edit_or_a_goto():
    misplaced, mistyped = runs.start(flow("a", "b")), runs.start(flow("b", name="typed"), {"text": "abc"})
    flow("b")
    flow("b", name="typed", state=state_of(text=int))
    drain()
    runs.edit(misplaced, {}, goto="b")
    runs.edit(mistyped, {"text": 1})
    assert [settled(run).status for run in (misplaced, mistyped)] == ["completed"] * 2


def test_a_sleep_or_a_deadline_that_passed_while_blocked_still_ends():
    graphs = [flow(node("nap", Sleep(60)), name="nap"), flow(ask(deadline=60), name="ask")]
    started = [runs.invoke(graph) for graph in graphs]
    del GRAPHS["nap"], GRAPHS["ask"]
    drain()
    drain(advance=60)
    for graph in graphs:
        deploy(graph)
    assert [settled(run).status for run in started] == ["completed", "rejected"]


def test_a_gate_added_by_a_deploy_is_asked():
    run = runs.invoke(flow(pay), {"amount": 1}, pause_before=["pay"])
    flow(node("pay", pay, approval=Review("?")))
    assert (runs.advance(runs.resume(run)).pending.get().kind, paid()) == ("review", [])


def test_a_review_that_becomes_a_step_does_not_skip_it():
    run = runs.invoke(flow(ask("pay")), {"amount": 1})
    flow(pay)
    assert (decide(run).status, paid()) == ("completed", [1])


def test_a_decision_whose_route_is_gone_strands_nothing():
    run = runs.invoke(flow(ask(routes={"redo": "fix"}), "fix"))
    flow(ask())
    with pytest.raises(Conflict, match="'fix'"):
        decide(run, "redo")
    assert decide(run).status == "completed"


@pytest.mark.parametrize("shape", [flow, lambda *nodes, **options: fan(nodes, ["b"], **options), each])
def test_upgrade_carries_state_once_and_rewrites_no_history(shape):
    run = runs.invoke(shape(ask(), "charge", **V1), {"dollars": 9, "items": [1]})
    before = stored()
    shape(ask(), CHARGE, **V2)
    run = decide(settled(run))
    assert (run.status, run.state["cents"], "dollars" in run.state, paid()) == ("completed", 900, False, [900])
    assert stored()[: len(before)] == before


def test_upgrade_carries_what_a_finished_branch_wrote():
    run = runs.invoke(fan([node("price", lambda: {"dollars": 7, "log": ["price"]})], [ask()], **V1), {"dollars": 1})
    fan(["price"], [ask()], join=CHARGE, **V2)
    assert (decide(run).state["log"], paid()) == (["split", "price"], [700])


def test_upgrade_of_a_growing_list_applies_once_to_each_branchs_items():
    run = runs.invoke(fan(["a"], ["b", ask(), "c"]))
    shout = lambda _, old: {**old, "log": [f"{line}!" for line in old.get("log", [])]}  # noqa: E731
    fan(["a"], ["b", ask(), "c"], version=2, upgrade=shout)
    assert decide(run).state["log"] == ["split!", "a!", "b!", "c", "join"]


def test_upgrade_that_renames_a_growing_list_keeps_each_branchs_items():
    run = runs.invoke(fan(["a"], ["b", ask()]))
    state = state_of(lines=Annotated[list[str], append])
    rename = lambda _, old: {"lines": old.get("log", [])}  # noqa: E731
    fan(["a"], ["b", ask()], join=node("join", lambda: None), state=state, version=2, upgrade=rename)
    assert decide(run).state == {"lines": ["split", "a", "b"], "log": []}


def test_a_subgraph_has_its_own_version():
    run = runs.invoke(flow(node("sub", chain(ask(), "charge", **V1), takes={"dollars": "n"})), {"n": 9})
    flow(node("sub", chain(ask(), CHARGE, **V2), takes={"cents": "n"}))
    assert (decide(run).status, paid()) == ("completed", [900])


def test_upgrade_reaches_forks_enqueued_runs_and_memory():
    old = runs.invoke(flow("a", "charge", release=False, **V1), {"dollars": 1}, thread="t")
    runs.start("flow", {"dollars": 2}, thread="u")
    runs.start("flow", {"dollars": 3}, thread="u", if_busy="enqueue")
    flow("a", CHARGE, release=False, **V2)
    drain()
    runs.invoke("flow", thread="t")
    runs.advance(runs.fork(after(old, "a")))
    assert paid() == [200, 300, 100, 100]


def test_a_question_can_be_approved_after_an_upgrade_renames_its_edit_key():
    run = runs.invoke(flow(ask(edit=["dollars"]), "charge", **V1), {"dollars": 9})
    flow(ask(edit=["cents"]), CHARGE, **V2)
    assert (approve_until_done(run).status, paid()) == ("completed", [900])


def test_an_answer_is_not_applied_in_the_units_of_the_old_version():
    run = runs.invoke(flow(ask(edit=["amount"]), pay), {"amount": 9})
    flow(ask(edit=["amount"]), pay, version=2, upgrade=lambda _, old: {**old, "amount": str(int(old["amount"]) * 100)})
    with suppress(Conflict):
        decide(run, changes=settled(run).pending.get().values)  # as a form posts them, untouched
    assert (approve_until_done(run).status, paid()) == ("completed", [900])


def test_an_approved_value_stays_guarded_when_an_upgrade_renames_it():
    run = decide(runs.invoke(flow(ask(show=["dollars"]), "charge", **V1), {"dollars": 9}, pause_before=["charge"]))
    flow(ask(show=["cents"]), CHARGE, **V2)
    for change in (runs.edit, runs.resume, lambda run, changes: runs.fork(run.head, changes)):
        with pytest.raises(Conflict, match="'cents'"):
            change(run, {"cents": 490000})


@pytest.mark.parametrize("upgrade", [None, lambda *_: 1 / 0, lambda *_: None, lambda *_: {"cents": "many"}])
def test_a_broken_upgrade_blocks_until_it_is_mended(upgrade):
    run = runs.start(flow("charge", **V1), {"dollars": 9})
    flow(CHARGE, **{**V2, "upgrade": upgrade})
    assert (settled(run).status, len(stored())) == ("blocked", 1)
    flow(CHARGE, **V2)
    assert (settled(run).status, paid()) == ("completed", [900])


def test_old_code_leaves_a_newer_run_alone():
    run = runs.start(flow("a", version=2))
    flow("a")
    assert settled(run).status == "blocked" and "version" in fresh(run).reason
    flow("a", version=2)
    assert settled(run).status == "completed"


@pytest.mark.parametrize("keys", [{"text": int}, {}], ids=["changed", "removed"])
def test_a_type_that_only_a_finished_branch_used_blocks_and_is_seen_by_check(keys):
    run = runs.invoke(fan([node("write", lambda: {"text": "abc"})], [ask()]))
    reviews.answer(run.pending.get(), by=None)
    fan(["write"], [ask()], state=state_of(**keys))
    reasons = [reason for _, reason in upkeep.misfits()]
    assert settled(run).status == "blocked" and "'text'" in fresh(run).reason
    assert "'text'" in str(reasons)
    fan(["write"], [ask()])
    assert settled(run).state["text"] == "abc"


def test_a_stricter_validator_blocks_until_it_is_relaxed():
    def short(text):
        assert len(text) < 3
        return text

    read = node("read", lambda text: None)
    run = runs.start(flow(read, state=state_of(text=str)), {"text": "abc"})
    flow(read, state=state_of(text=Annotated[str, AfterValidator(short)]))
    assert [settled(run).status for _ in "12"] == ["blocked"] * 2
    flow(read, state=state_of(text=str))
    assert settled(run).status == "completed"


@pytest.mark.parametrize("shape", [SHAPES["branch"], SHAPES["map"], SHAPES["subgraph"]])
def test_children_block_when_their_split_or_subgraph_becomes_plain_steps(shape):
    run = runs.invoke(shape(ask()), {"items": [1]})
    flow("split", "sub", "a", ask(), "b", "join")
    assert settled(run).status == "blocked"
    shape(ask())
    assert decide(settled(run)).status == "completed"


def test_a_parallel_that_becomes_a_map_does_not_drop_its_branches_writes():
    write = node("write", lambda: {"text": "kept"})
    run = runs.invoke(fan([write, ask()]), {"items": [1]})
    each(write, ask())
    run = approve_until_done(run)
    assert run.status == "blocked" or run.state["text"] == "kept"


def test_a_step_that_a_deploy_puts_before_the_join_is_not_skipped_or_doubled():
    run = runs.invoke(fan(["a"], [ask()]))
    fan(["a"], [ask(), "added"], join="renamed")
    assert decide(settled(run)).state["log"] == ["split", "a", "added", "renamed"]


def test_a_queued_branch_does_not_run_a_former_join_as_its_own_step():
    run = runs.invoke(fan([ask("one")], [ask("two")]))
    for pending in run.pending:
        reviews.answer(pending, by=None)
    graph = build("split", ask("one"), ask("two"), "audit", "join")
    graph.edge(START, "split")
    graph.parallel("split", ["one", "two"], join="audit")
    graph.edge("one", "audit")
    graph.edge("two", "audit", "join", END)
    deploy(graph)
    assert settled(run).state["log"] == ["split", "audit", "join"]
    assert Checkpoint.objects.filter(node="join").count() == 1


def test_memory_that_no_longer_fits_blocks_the_next_turn():
    runs.invoke(flow("a", release=False), {"text": "abc"}, thread="t")
    run = runs.invoke(flow("a", release=False, state=state_of(text=int)), thread="t")
    assert run.status == "blocked" and "'text'" in run.reason
    flow("a", release=False)
    assert settled(run).state == {"text": "abc", "log": ["a", "a"]}


def test_an_alias_keeps_the_visits_approval_key_and_once():
    seen = []

    def step(ctx):
        seen.append((ctx.idempotency_key, ctx.once("first", lambda: ctx.attempt)))
        assert ctx.attempt > 1

    run = decide(runs.invoke(flow(node("old", step, approval=Review("?")))))
    flow(node("new", step, approval=Review("?"), aliases=["old"]))
    assert (runs.advance(runs.retry(run)).status, seen[1]) == ("completed", seen[0])
