"""A value's details go wherever it goes, and keep its run from a worker that would not read them."""

import json
import operator
from datetime import datetime, timedelta
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import pytest
from django.utils.translation import gettext_lazy

from agentflow import END, START, Budget, Conflict, Interrupt, Review, Secret, Wait, append, reviews, runs
from agentflow.engine.state import drafts, loading
from agentflow.graph.key import Key
from agentflow.models import Checkpoint
from agentflow.models.run import NEEDS_FORMAT_2
from tests.graph.values import EVE, Patch, Status, exactly
from tests.secret_state.helpers import OLD
from tests.support.factories import UserFactory
from tests.support.kit import ask, build, chain, decide, deploy, events, fan, flow, fresh, node, sets, state_of

pytestmark = pytest.mark.django_db

TORONTO = EVE.astimezone(ZoneInfo("America/Toronto"))
State = state_of(
    at=datetime,
    times=Annotated[list[datetime], append],
    patches=Annotated[dict[str, Patch], operator.or_],
    later=Annotated[list[datetime], append],
    n=int,
)


@pytest.fixture(autouse=True)
def a_restart_at_every_load(monkeypatch):
    monkeypatch.setattr(loading.cache, "get", lambda pk: None)


def holds(run, **expected):
    state = fresh(run).state
    assert exactly({name: state[name] for name in expected}) == exactly(expected)


def test_an_input_keeps_them_while_it_waits_in_line():
    graph = flow("a", state=State)
    first = runs.start(graph, thread="t")
    second = runs.start(graph, {"at": EVE}, thread="t", if_busy="enqueue")
    assert fresh(second).version & NEEDS_FORMAT_2
    runs.advance(first)
    holds(runs.advance(second), at=EVE)


@pytest.mark.parametrize("snapshots", [False, True])
def test_appends_and_reducers_keep_them(monkeypatch, snapshots):
    if snapshots:
        monkeypatch.setattr(drafts, "_SNAPSHOT_SLACK", -(10**6))
    one = sets("one", times=[EVE], patches={"a": Patch(name="a")})
    two = sets("two", times=[TORONTO], patches={"b": Patch(email="b")})
    run = runs.invoke(flow(one, two, state=State))
    holds(run, times=[EVE, TORONTO], patches={"a": Patch(name="a"), "b": Patch(email="b")})
    assert json.loads(run.head.delta)["add"]["patches"] == {"b": {"name": None, "email": "b"}}  # storage stays linear
    assert Checkpoint.objects.exclude(snapshot=None).exists() == snapshots


def test_a_map_a_subgraph_and_their_joins_keep_them():
    inner = chain(node("add", lambda at: {"later": [at + timedelta(days=1)]}), name="inner", state=State)
    graph = build("split", node("each", inner), "join", state=State)
    graph.edge(START, "split")
    graph.map("split", "each", over="times", item="at", join="join")
    graph.edge("each", "join", END)
    run = runs.invoke(deploy(graph), {"times": [EVE, TORONTO]})
    holds(run, later=[EVE + timedelta(days=1), TORONTO + timedelta(days=1)])


def test_branches_that_differ_only_in_a_zone_do_not_conflict():
    run = runs.invoke(fan([sets("a", at=EVE)], [sets("b", at=TORONTO)], state=State))
    holds(run, at=EVE)


def test_a_message_keeps_them():
    graph = flow(node("wait", Wait(into="at")), state=State)
    run = runs.invoke(graph, thread="t")
    runs.send(graph, "t", "wait", EVE)
    holds(runs.advance(run), at=EVE)


def test_a_change_keeps_them_until_a_second_person_approves():
    run = runs.invoke(flow(ask(edit=["at"], quorum=2), state=State), {"at": datetime(2025, 1, 1)})
    first, second = UserFactory.create_batch(2, permissions=["answer_pendingresponse"])
    reviews.answer(run.pending.get(), by=first, changes={"at": EVE})
    assert exactly(run.pending.get().values["at"]) == exactly(EVE)
    assert fresh(run).version & NEEDS_FORMAT_2
    reviews.answer(run.pending.get(), by=second)
    holds(run, at=EVE)


def test_an_edit_of_the_zone_alone_is_a_change_and_a_fork_keeps_it():
    run = runs.invoke(flow("a", "b", state=State), {"at": EVE}, pause_before=["b"])
    runs.edit(run, {"at": TORONTO})
    holds(run, at=TORONTO)
    fork = runs.fork(fresh(run).head)
    holds(fork, at=TORONTO)
    assert fresh(fork).version & NEEDS_FORMAT_2


def test_an_upgrade_keeps_those_of_what_it_moves():
    run = runs.invoke(flow("a", state=State), {"at": EVE}, pause_before=["a"])
    flow("a", state=state_of(when=datetime), version=2, upgrade=lambda version, old: {"when": old["at"]})
    holds(runs.advance(runs.resume(run)), when=EVE)


def test_a_result_of_once_keeps_them():
    seen = []

    def step(ctx):
        seen.append(ctx.once("status", lambda: {"status": Status.PAID, "label": gettext_lazy("Yes")}))
        if len(seen) == 1:
            raise Interrupt

    runs.advance(runs.resume(runs.invoke(flow(step))))
    assert exactly(seen) == exactly([{"status": Status.PAID, "label": "Yes"}] * 2)


def test_events_show_none_and_take_lazy_text():
    def step(ctx):
        ctx.emit({"label": gettext_lazy("Yes")})
        return {"at": EVE}

    run = runs.invoke(flow(step, state=State))
    assert events(run, "custom")[0].data == {"label": "Yes"}
    assert exactly(events(run, "step")[0].data["update"]) == exactly({"at": EVE.isoformat()})


def test_a_run_is_kept_from_format_1_only_while_it_has_any():
    nodes = sets("plain", n=1), sets("zoned", at=EVE), sets("other", n=2), sets("fixed", at=EVE.isoformat()), "end"
    run, marks = runs.invoke(flow(*nodes, state=State), pause_before=["*"]), []
    for _ in range(4):
        run = runs.advance(runs.resume(run))
        marks.append(bool(fresh(run).version & NEEDS_FORMAT_2))
    assert marks == [False, True, True, False]


def test_they_count_towards_the_limit_on_size(settings):
    settings.AGENTFLOW = {"MAX_STATE_BYTES": 2000}
    run = runs.advance(runs.start(flow(sets("many", value=[Status.PAID] * 100), state=state_of(value=Any))))
    assert "MAX_STATE_BYTES" in run.error


def test_a_budget_given_at_the_start_can_show_them():
    graph = flow(node("a", cost=2), state=state_of(patch=Patch))
    budget = Budget(1, ask=Review("More?", show=["patch"]))
    run = runs.invoke(graph, {"patch": Patch(name="a")}, budget=1)
    run = runs.advance(runs.retry(run, budget=budget))
    assert exactly(run.pending.get().values["patch"]) == exactly(Patch(name="a"))


BLANKING = Patch(name="a", email=None)


def test_a_change_of_them_alone_does_not_ride_on_another_branchs_approval():
    graph = fan([ask("x", show=["patch"])], [ask("y", edit=["patch"])], state=state_of(patch=Patch))
    run = runs.invoke(graph, {"patch": Patch(name="a")})
    decide(run, key="y", changes={"patch": BLANKING})
    run = decide(run, key="x")
    assert run.status == "failed" and "A person changed 'patch'" in run.error


@pytest.mark.parametrize("is_first", [True, False])
def test_of_two_branches_values_that_differ_only_in_them_the_approved_one_stands(is_first):
    branches = [sets("a", patch=Patch(name="a")), ask(show=["patch"])], [sets("b", patch=BLANKING)]
    run = runs.invoke(fan(*branches[:: 1 if is_first else -1], state=state_of(patch=Patch)))
    holds(decide(run), patch=Patch(name="a"))


@pytest.mark.parametrize("kind", [Patch, Secret[Patch]])
@pytest.mark.parametrize("name", ["a", "a" * 2000], ids=["small", "large"])
def test_a_step_that_changes_only_them_lifts_no_guard(settings, kind, name):
    settings.AGENTFLOW = {"KEYS": [OLD]}
    rebuild = node("rebuild", lambda patch: {"patch": Patch(**patch.model_dump())})
    graph = flow(ask(show=["patch"]), rebuild, "pay", state=state_of(patch=kind))
    run = decide(runs.invoke(graph, {"patch": Patch(name=name)}, pause_before=["pay"]))
    holds(run, patch=Patch(name=name, email=None))
    with pytest.raises(Conflict, match="was passed on its present value"):
        runs.edit(run, {"patch": Patch(name="other")})


def test_an_upgrade_renames_a_branchs_change_of_them_alone():
    run = runs.invoke(fan([sets("a", at=TORONTO)], [ask()], state=State), {"at": EVE})
    renaming = {"version": 2, "upgrade": lambda version, old: {"when": old["at"], "log": old.get("log", [])}}
    fan(["a"], [ask()], state=state_of(when=datetime), **renaming)
    holds(decide(run), when=TORONTO)


def test_a_field_that_a_client_leaves_out_is_no_longer_set():
    key = Key("patch", Patch)
    sent = key.parse({"email": "b"}, shown=key.encode(Patch(name="a"), None))
    assert sent.model_dump(exclude_unset=True) == {"email": "b"}
