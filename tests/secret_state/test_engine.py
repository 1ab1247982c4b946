"""A secret behaves as any other value does, and is in no table."""

import operator
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Literal
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from django.db import transaction
from pydantic import AfterValidator, BaseModel, Field

from agentflow import (
    END,
    START,
    Conflict,
    InvalidState,
    Recover,
    Ref,
    Review,
    Secret,
    Transient,
    Wait,
    append,
    runs,
    upkeep,
)
from agentflow.engine.state import loading
from agentflow.graph.codec import loads
from agentflow.models import Checkpoint
from agentflow.models.data_key import DataKey
from agentflow.models.start_key import StartKey
from tests.bank.models import Account
from tests.secret_state.helpers import IBAN, MARKER, OTHER, Private, tables_with
from tests.support.factories import AccountFactory, UserFactory
from tests.support.kit import (
    after,
    ask,
    boom,
    build,
    chain,
    decide,
    deploy,
    fan,
    flaky,
    flow,
    fresh,
    node,
    sets,
    state_of,
)


class Patient(BaseModel):
    name: str
    born: datetime


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (str, IBAN),
        (str | None, None),
        (Decimal, Decimal("1.50")),
        (list[list[str]], [[IBAN], []]),
        (list[str], []),
        (dict[str, float], {IBAN: float("inf")}),
        (Patient, Patient(name=IBAN, born=datetime(2000, 1, 2))),
    ],
)
def test_a_step_gets_the_value_after_a_pause_and_a_restart(kind, value):
    got = []
    run = runs.invoke(
        flow(ask(show=["it"]), node("read", lambda it: got.append(it)), state=state_of(it=Secret[kind])), {"it": value}
    )
    loading.cache.clear()
    assert run.pending.get().values == {"it": value}
    assert decide(run).state["it"] == got[0] == value
    assert not tables_with()


def test_reducers_gather_secrets_from_branches():
    both = [[sets(name, seen=[iban], joined=iban)] for name, iban in (("a", IBAN), ("b", OTHER))]
    run = runs.invoke(fan(*both, state=Private), {"seen": ["first"], "joined": ">"})
    assert (run.state["seen"], run.state["joined"]) == (["first", IBAN, OTHER], f">{IBAN}{OTHER}")
    assert not tables_with()


def test_a_secret_list_keeps_its_bound():
    state = state_of(seen=Annotated[Secret[list[str]], Field(max_length=2), append])
    run = runs.invoke(flow(*(sets(name, seen=[IBAN]) for name in "abc"), state=state))
    assert (run.status, run.node, run.state["seen"]) == ("failed", "c", [IBAN, IBAN])
    assert not tables_with()


def test_appending_stores_only_what_is_added():
    run = runs.invoke(flow(*(sets(f"s{n}", seen=[IBAN]) for n in range(10)), state=Private))
    assert len({len(checkpoint.delta) for checkpoint in run.history()[1:]}) == 1


@pytest.mark.parametrize(("second", "status"), [(IBAN, "completed"), (OTHER, "failed")])
def test_branches_conflict_only_if_their_values_differ(second, status):
    run = runs.invoke(fan([sets("a", iban=IBAN)], [sets("b", iban=second)], state=Private))
    assert (run.status, "ConflictingWrites" in run.error) == (status, status == "failed")
    assert not tables_with()


@pytest.mark.parametrize("ibans", [[IBAN, OTHER], []])
def test_a_map_gives_each_branch_its_item(ibans):
    graph = build(node("note", lambda iban: {"seen": [iban]}), "join", state=Private)
    graph.map(START, "note", over="ibans", item="iban", join="join")
    graph.edge("note", "join", END)
    run = runs.invoke(deploy(graph), {"ibans": ibans})
    assert (run.status, run.state["seen"]) == ("completed", ibans)
    assert not tables_with()


@pytest.mark.parametrize("inner", ["iban", "account"])
def test_a_subgraph_takes_and_gives_a_secret_under_any_name(inner):
    step = node("edit", lambda state: {inner: state[inner] + "!"})
    child = chain(step, name="child", state=state_of(**{inner: Secret[str]}))
    passing = node("child", child, takes={inner: "iban"}, gives={inner: "iban"})
    assert runs.invoke(flow(passing, state=Private), {"iban": IBAN}).state["iban"] == f"{IBAN}!"
    assert not tables_with()


def test_only_a_subgraph_may_have_secrets():
    child = chain(sets("fetch", iban=IBAN), name="child", state=Private)
    run = runs.invoke(flow(node("child", child, takes={}, gives={}), state=state_of()))
    assert run.children.get().state["iban"] == IBAN
    assert not tables_with()


@pytest.mark.parametrize("is_remembered", [False, True])
@pytest.mark.parametrize(("returned", "is_guarded"), [(IBAN, True), (OTHER, False)])
def test_returning_a_secret_unchanged_lifts_no_guard(returned, is_guarded, is_remembered):
    steps = ask(show=["iban"]), sets("echo", iban=returned), node("stop", boom)
    if is_remembered:  # so its ciphertext is under another run's data key
        runs.invoke(flow("first", state=Private, release=False), {"iban": IBAN}, thread="t")
    graph = flow(*steps, state=Private, release=False)
    run = decide(runs.invoke(graph, {} if is_remembered else {"iban": IBAN}, thread="t"))
    if is_guarded:
        with pytest.raises(Conflict, match="'iban' cannot change here"):
            runs.edit(run, {"iban": "changed"})
        runs.edit(run, {"iban": IBAN})
    else:
        assert runs.edit(run, {"iban": "changed"}).state["iban"] == "changed"


def test_resuming_with_the_approved_value_is_no_change():
    graph = flow(ask(show=["iban"]), "pay", state=Private)
    run = decide(runs.invoke(graph, {"iban": IBAN}, pause_before=["pay"]))
    with pytest.raises(Conflict, match="cannot change here"):
        runs.resume(run, {"iban": OTHER})
    assert runs.advance(runs.resume(run, {"iban": IBAN})).status == "completed"


def test_a_reviewers_change_is_sealed_and_the_kept_answer_masks_it():
    run = runs.invoke(flow(ask(edit=["iban", "n"], into="answer"), state=Private), {"iban": IBAN, "n": 1})
    pending = run.pending.get()
    run = decide(run, changes={"iban": OTHER, "n": 2})
    assert (run.state["iban"], run.state["answer"].changes) == (OTHER, {"iban": "[secret]", "n": 2})
    assert pending.decisions.get().changes == {"iban": OTHER, "n": 2}
    assert not tables_with()


def test_forks_messages_once_results_and_undo_get_the_value():
    undone, fetched = [], []

    def fetch(ctx):
        iban = ctx.once("lookup", lambda: fetched.append(1) or IBAN)
        ctx.ask("sure", Review("Sure?"))
        return {"iban": iban}

    steps = node("fetch", fetch, undo=lambda iban: undone.append(iban)), node("news", Wait("seen")), ask()
    run = runs.invoke(flow(*steps, state=Private), thread="t")
    assert not tables_with()
    run = decide(run)
    runs.send("flow", "t", "news", [OTHER])
    fork = runs.advance(runs.fork(after(runs.advance(run), "fetch"), {"joined": OTHER}))
    assert (fork.state["iban"], fork.state["seen"], fork.state["joined"]) == (IBAN, [OTHER], OTHER)
    runs.advance(runs.cancel(fork))
    runs.advance(runs.cancel(run))
    assert (undone, fetched, DataKey.objects.count()) == ([IBAN], [1], 1)
    assert not tables_with()


def test_a_recovery_and_a_snapshot_are_sealed():
    recover = node("fail", boom, on_error=lambda failure: Recover.result({"iban": failure.state["iban"] + "!"}))
    graph = build(recover, node("spin", lambda n: {"n": n + 1}), state=Private)
    graph.edge(START, "fail", "spin")
    graph.route("spin", lambda n: END if n > 250 else "spin", [END, "spin"])
    run = runs.invoke(deploy(graph), {"iban": IBAN, "n": 0})
    assert run.state["iban"] == f"{IBAN}!"
    assert Checkpoint.objects.exclude(snapshot=None).exists()
    assert not tables_with()


def test_an_input_that_waits_in_line_is_sealed():
    first = runs.invoke(flow(ask(), state=Private), thread="t")
    second = runs.start("flow", {"iban": IBAN, "seen": [OTHER]}, thread="t", if_busy="enqueue")
    assert second.head is None
    assert not tables_with()
    decide(first)
    assert runs.advance(second).state["seen"] == [OTHER]


def test_an_idempotency_key_compares_secrets_and_stores_no_guessable_hash():
    flow("a", state=Private)
    first = runs.start("flow", {"iban": IBAN}, idempotency_key="k")
    assert runs.start("flow", {"iban": IBAN}, idempotency_key="k") == first
    with pytest.raises(Conflict, match="other input"):
        runs.start("flow", {"iban": OTHER}, idempotency_key="k")
    runs.start("flow", {"iban": IBAN}, idempotency_key="another")
    assert len(set(StartKey.objects.values_list("request", flat=True))) == 2


def test_a_secret_ref_does_not_say_what_the_run_is_about():
    account = AccountFactory(name=MARKER)
    run = runs.invoke(flow("a", state=state_of(who=Secret[Ref[Account]])), {"who": account})
    assert (run.state["who"], run.about, list(runs.about(account))) == (account, "", [])
    with pytest.raises(InvalidState, match=r"bank.Account \[secret\] does not exist"):
        runs.start("flow", {"who": 987654})


def test_prune_deletes_a_data_key_only_with_its_last_reader():
    run = runs.invoke(flow("a", "b", state=Private), {"iban": IBAN})
    fork = runs.fork(after(run, "a"))
    list(upkeep.prune(run.created_at - run.created_at))
    assert (DataKey.objects.count(), runs.advance(fork).state["iban"]) == (1, IBAN)
    list(upkeep.prune(run.created_at - run.created_at))
    assert DataKey.objects.count() == 0


def quoting(value):
    raise ValueError(f"{value} has a bad checksum")


@pytest.mark.parametrize(
    ("kind", "value", "why"),
    [
        (Annotated[str, Field(max_length=3)], IBAN, "at most 3 characters"),
        (Annotated[str, AfterValidator(quoting)], IBAN, "value_error"),
        (dict[str, int], {IBAN: "x"}, "valid integer"),
        (UUID, MARKER * 5, "uuid_parsing"),
        (Literal["a"], IBAN, "should be 'a'"),
        (str, "[secret]", "that is the mask"),
    ],
)
def test_no_error_quotes_a_secret(kind, value, why):
    run = runs.invoke(flow(sets("set", it=value), state=state_of(it=Secret[kind])))
    assert why in run.error
    assert not tables_with()


def test_a_router_that_returns_a_secret_is_not_quoted():
    graph = build("a", state=Private)
    graph.route(START, lambda iban: iban, ["a"])
    graph.edge("a", END)
    assert "which is no target" in runs.invoke(deploy(graph), {"iban": IBAN}).error
    assert not tables_with()


@pytest.mark.parametrize("kind", [Any, Secret[Any]])
def test_ciphertext_from_outside_is_refused(kind):
    run = runs.invoke(flow("a", state=state_of(it=kind, iban=Secret[str])), {"iban": IBAN})
    stolen = loads(run.history()[0].delta)["set"]["iban"]
    for value in (stolen, [stolen], {"deep": [[stolen]]}):
        with pytest.raises(InvalidState, match="only encrypted values"):
            runs.start("flow", {"it": value})


def test_the_size_limit_counts_the_ciphertext(keys, settings):
    keys(*settings.AGENTFLOW["KEYS"], MAX_STATE_BYTES=1000)
    run = runs.invoke(flow(sets("big", iban="x" * 900), state=Private))
    assert "With 'iban' the state is" in run.error


class TestDeploys:
    def steps(self):
        more = sets("more", seen=[OTHER], joined=OTHER)
        return ask("first"), more, ask("second", show=["iban"]), node("copy", lambda iban: {"n": len(iban)})

    Plain = state_of(iban=str, seen=Annotated[list[str], append], joined=Annotated[str, operator.add], n=int)

    def test_a_key_becomes_secret_under_a_waiting_run(self):
        run = runs.invoke(flow(*self.steps(), state=self.Plain), {"iban": "old-iban", "seen": ["old"], "joined": "old"})
        flow(*self.steps(), state=Private)
        run = decide(run)
        assert "old-iban" not in run.pending.get().shown
        assert decide(run).state == {
            "iban": "old-iban",
            "seen": ["old", OTHER],
            "joined": f"old{OTHER}",
            "n": 8,
            "log": [],
        }
        assert not tables_with()

    def test_a_data_key_that_was_rolled_back_is_not_used_again(self):
        run = runs.invoke(flow(ask(), state=self.Plain))
        flow(ask(), state=Private)
        with transaction.atomic():
            runs.edit(run, {"iban": OTHER})
            transaction.set_rollback(True)
        runs.edit(run, {"iban": IBAN})
        assert DataKey.objects.get().pk.hex in fresh(run).head.delta

    def test_a_key_stops_being_secret_under_a_waiting_run(self):
        run = runs.invoke(flow(*self.steps(), state=Private), {"iban": IBAN, "seen": ["old"], "joined": "old"})
        flow(*self.steps(), state=self.Plain)
        state = decide(decide(run)).state
        assert (state["iban"], state["seen"], state["joined"]) == (IBAN, ["old", OTHER], f"old{OTHER}")

    def test_an_upgrade_gets_the_value_and_its_result_is_sealed(self):
        run = runs.invoke(flow(ask(), state=Private), {"iban": IBAN, "joined": OTHER})
        state = state_of(account=Secret[str], joined=Secret[str])
        flow(
            ask(),
            state=state,
            version=2,
            upgrade=lambda _, old: {"account": old["iban"] + "!", "joined": old["joined"]},
        )
        run = decide(run)
        assert (run.state["account"], run.state["joined"]) == (f"{IBAN}!", OTHER)
        assert not tables_with()

    def test_a_worker_of_the_release_takes_the_run_for_a_later_version(self):
        retried, _ = flaky(1)
        run = runs.start(flow("a", ask(), retried, state=Private))
        versions = [run.version, runs.advance(run).version, decide(run).version]
        versions.append(runs.fork(after(fresh(run), "a")).version)
        assert min(versions) > 1000
        assert fresh(run)._version == 1


def test_a_step_that_writes_a_secret_keeps_its_transients():
    state = state_of(iban=Secret[str], client=Transient[object], n=int)
    steps = sets("open", iban=IBAN, client=[1, 2]), node("use", lambda client: {"n": len(client)})
    assert runs.invoke(flow(*steps, state=state)).state["n"] == 2


def test_a_quorum_sees_a_changed_secret_and_the_step_gets_it():
    ana, ben = UserFactory.create_batch(2, groups=["managers"])
    got, gate = [], Review("Pay?", edit=["iban"], assign="managers", quorum=2)
    run = runs.invoke(flow(node("pay", lambda iban: got.append(iban), approval=gate), state=Private), {"iban": IBAN})
    run = decide(run, by=ana, changes={"iban": OTHER})
    assert run.pending.get().values == {"iban": OTHER}
    assert (decide(run, by=ben, changes={"iban": OTHER}).status, got) == ("completed", [OTHER])
    assert not tables_with()


def test_erasing_a_run_deletes_its_data_key():
    run = runs.invoke(flow("a", state=Private), {"iban": IBAN}, idempotency_key="k")
    runs.erase(run)
    assert not DataKey.objects.exists()
    assert runs.start("flow", {"iban": IBAN}, idempotency_key="k") == run


def test_a_secret_keeps_what_its_json_leaves_out_and_tells_no_table():
    born = datetime(2000, 1, 2, tzinfo=ZoneInfo("Pacific/Chatham"))
    state = state_of(born=Secret[datetime], times=Annotated[Secret[list[datetime]], append])
    steps = (
        node("copy", lambda born: {"times": [born]}),
        ask(edit=["born"]),
        node("again", lambda born: {"times": [born]}),
    )
    run = runs.invoke(flow(*steps, state=state), {"born": born})
    loading.cache.clear()
    state = decide(run).state
    assert [one.tzinfo for one in (state["born"], *state["times"])] == [born.tzinfo] * 3
    assert not tables_with("Chatham")
