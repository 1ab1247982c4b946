"""What a step is given, and what commits with it."""

import asyncio
import time
from contextlib import suppress
from typing import Annotated, TypedDict

import pytest
from django.db import IntegrityError, transaction

from agentflow import AgentflowError, Conflict, InvalidState, MissingInput, Recover, Ref, Transient, runs
from agentflow.models import Checkpoint
from agentflow.testing import assert_path
from tests.bank.models import Account, Ledger
from tests.support.factories import AccountFactory, UserFactory
from tests.support.kit import ask, boom, chain, decide, events, fan, flow, node, paid, pay, sets

pytestmark = pytest.mark.django_db


class Rich(TypedDict, total=False):
    accounts: list[Ref[Account]]
    maybe: Ref[Account] | None
    client: Transient[object]
    items: list[int]
    merged: Annotated[dict[str, int], lambda old, new: old | new]
    joined: Annotated[str, lambda old, new: f"{old}+{new}"]


def test_a_run_records_each_step():
    run = runs.invoke(flow(sets("a", n=1, log=["a"]), sets("b", n=2, log=["b"])), {"text": "hi"})
    history = run.history()
    assert (run.status, run.next, run.error, run.head) == ("completed", [], "", history[-1])
    assert run.state == {"text": "hi", "n": 2, "log": ["a", "b"]}
    assert [(one.kind, one.next, one.update) for one in history] == [
        ("input", ["a"], {"text": "hi"}),
        ("step", ["b"], {"n": 1, "log": ["a"]}),
        ("step", [], {"n": 2, "log": ["b"]}),
    ]
    assert [one.state["log"] for one in history] == [[], ["a"], ["a", "b"]]
    assert [one.parent for one in history] == [None, *history[:-1]]


def test_a_reducer_takes_the_first_write_as_it_is():
    graph = flow(sets("a", joined="a", merged={"x": 1}), sets("b", joined="b", merged={"y": 2}), state=Rich)
    run = runs.invoke(graph)
    assert run.state == {"joined": "a+b", "merged": {"x": 1, "y": 2}}
    assert run.head.update == {"joined": "b", "merged": {"y": 2}}


@pytest.mark.parametrize(
    ("update", "named"),
    [({"n": "x"}, "'n'"), ({"txet": ""}, "'txet'"), ({"log": "abc"}, "'log'"), ({"account": 0}, "'account'"), (5, "")],
)
def test_a_bad_update_rolls_its_step_back(update, named):
    run = runs.invoke(flow(node("step", lambda: pay(1) or update)))
    assert (run.status, paid(), run.next, len(run.history())) == ("failed", [], ["step"], 1)
    assert run.error.startswith("InvalidState") and named in run.error


@pytest.mark.parametrize(("atomic", "left"), [(True, [1]), (False, [1, 2])])
def test_a_failed_step_keeps_its_writes_only_without_a_transaction(atomic, left):
    run = runs.invoke(flow(pay, node("second", lambda: pay(2) or boom(), atomic=atomic)), {"amount": 1})
    assert (run.status, run.error, paid()) == ("failed", "ValueError: boom", left)


@pytest.mark.parametrize(("fails", "left"), [(False, [4]), (True, [])])
def test_an_async_steps_writes_commit_with_its_checkpoint(fails, left):
    async def step():
        await Ledger.objects.acreate(amount=4)
        return boom() if fails else {"n": 1}

    run = runs.invoke(flow(step))
    assert (paid(), run.state.get("n")) == (left, None if fails else 1)


def test_a_step_that_breaks_its_transaction_does_not_commit():
    def step():
        row = Ledger.objects.create(amount=1)
        with suppress(IntegrityError):
            Ledger.objects.create(pk=row.pk)
        return {"n": 1}

    run = runs.invoke(flow(step))
    assert (run.status, paid(), "n" in run.state) == ("failed", [], False)


def test_arguments_come_by_name_with_defaults():
    def step(text, state, n=7, tone="calm"):
        with pytest.raises(TypeError):
            state["text"] = "changed"
        return {"other": f"{text} {n} {tone} {sorted(state)}"}

    assert runs.invoke(flow(step), {"text": "hi"}).state["other"] == "hi 7 calm ['log', 'text']"


def test_an_absent_key_is_a_missing_input():
    errors = []
    run = runs.invoke(flow(pay, on_error=lambda failure: errors.append(failure.error)))
    assert (run.status, type(errors[0]), errors[0].key) == ("failed", MissingInput, "amount")


def test_optional_skips_only_for_a_missing_input():
    run = runs.invoke(flow(node("pay", pay, optional=True), "next"))
    assert [one.kind for one in run.history()] == ["input", "skip", "step"]
    assert [event.node for event in events(run, "skipped")] == ["pay"]
    assert runs.invoke(flow(node("boom", boom, optional=True))).status == "failed"


def test_changing_an_argument_changes_nothing():
    def spoil(items, log, state):
        items.append(9)
        log.append("x")
        state["items"].append(9)

    run = runs.invoke(flow(spoil, node("read", lambda items, log: {"n": len(items + log)})), {"items": [1]})
    assert run.state == {"items": [1], "log": [], "n": 1}


@pytest.mark.parametrize("clone_state", [True, False])
def test_clone_state_decides_whether_steps_share_objects(clone_state):
    seen = []
    steps = [node(name, lambda items: seen.append(items)) for name in "ab"]
    assert runs.invoke(flow(*steps, clone_state=clone_state), {"items": [1]}).state["items"] == [1]
    assert (seen[0] is seen[1]) != clone_state


@pytest.mark.parametrize("clone_state", [True, False])
def test_each_step_gets_a_freshly_loaded_row(clone_state):
    def rename(account):
        Account.objects.update(name="new")

    graph = flow(rename, node("read", lambda account: {"text": account.name}), clone_state=clone_state)
    account = AccountFactory()
    for given in (account, account.pk, str(account.pk)):
        Account.objects.update(name="old")
        assert runs.invoke(graph, {"account": given}).state == {"account": account, "text": "new", "log": []}


def test_refs_work_in_lists_and_optionals():
    one, two = AccountFactory.create_batch(2)
    seen = []
    graph = flow(node("read", lambda accounts, maybe: seen.extend([[row.name for row in accounts], maybe])), state=Rich)
    runs.invoke(graph, {"accounts": [two.pk, one, two], "maybe": None})
    assert seen == [[two.name, one.name, two.name], None]


def test_a_ref_must_be_a_saved_row_of_its_model():
    account = AccountFactory()
    for wrong in (Account(), Ledger.objects.create(pk=account.pk), account.pk + 1, "x", None, True, 10**30):
        with pytest.raises(InvalidState, match="'account'"):
            runs.start(flow("a"), {"account": wrong})


def test_a_deleted_ref_fails_the_step_that_needs_it_and_history_still_opens():
    run = runs.start(flow("a", node("read", lambda account: None)), {"account": AccountFactory()})
    Account.objects.all().delete()
    run = runs.advance(run)
    assert (run.status, run.state["log"]) == ("failed", ["a"])
    assert run.error.startswith("InvalidState") and "'account'" in run.error


def test_a_transient_is_passed_on_but_never_stored():
    client, seen = ["secret-client"], []
    read = node("read", lambda client=None: seen.append(client))
    run = runs.invoke(flow(sets("open", client=client, items=[1]), read, state=Rich))
    assert seen[0] is client
    assert run.state == {"items": [1]}
    assert "secret-client" not in str([*Checkpoint.objects.values(), *(event.data for event in events(run))])
    runs.advance(runs.fork(run.history()[1]))
    assert seen[1] is None


def test_a_transient_input_reaches_branches_and_subgraphs():
    client, seen = object(), []

    def read(client=None):
        seen.append(client)

    inner = chain(read, state=Rich)
    graph = fan([read], [node("sub", inner)], state=TypedDict("Both", {"client": Transient[object], "log": list[str]}))
    runs.invoke(graph, {"client": client})
    assert seen == [client, client]


def test_hooks_wrap_each_step_first_outermost():
    def hook(name):
        return lambda ctx, call: {"log": [f"{name}>{ctx.node}", *call()["log"], f"<{name}"]}

    async def b():
        return {"log": ["b"]}

    run = decide(runs.invoke(flow("a", ask(), b, hooks=[hook("1"), hook("2")])))
    assert run.state["log"] == ["1>a", "2>a", "a", "<2", "<1", "1>b", "2>b", "b", "<2", "<1"]


def test_a_hook_can_stand_in_for_a_step_or_fail_it():
    assert runs.invoke(flow(boom, hooks=[lambda ctx, call: {"n": 1}])).state["n"] == 1
    assert runs.invoke(flow(pay, hooks=[lambda ctx, call: call() or boom()]), {"amount": 1}).status == "failed"
    assert paid() == []


def test_the_context_says_where_a_step_is():
    user, seen = UserFactory(), []

    def fetch(ctx):
        seen.append((ctx.thread, ctx.node, ctx.path, ctx.attempt, ctx.user, ctx.cancelled))

    runs.invoke(flow(fetch, node("research", chain(fetch))), thread="t", by=user)
    assert seen == [("t", "fetch", "fetch", 1, user, False), ("t", "fetch", "research/fetch", 1, user, False)]


@pytest.mark.parametrize("use", [lambda ctx: ctx.emit("x"), lambda ctx: ctx.once("x", list), lambda ctx: ctx.spend(1)])
def test_a_context_is_useless_after_its_step(use):
    kept = []
    run = runs.invoke(flow(node("keep", lambda ctx: kept.append(ctx))))
    assert (kept[0].run_id, kept[0].cancelled) == (run.id, True)
    with pytest.raises(AgentflowError):
        use(kept[0])


@pytest.mark.parametrize(
    "verb", [runs.cancel, runs.pause, runs.advance, lambda run: runs.start("flow", thread="t", if_busy="enqueue")]
)
def test_a_step_may_not_act_on_its_own_thread(verb):
    run = runs.invoke(flow(node("step", lambda: verb(runs.incomplete("flow").get()))), thread="t")
    assert run.error.startswith(Conflict.__name__)


@pytest.mark.parametrize("fails", [False, True])
def test_a_run_that_a_step_starts_commits_with_the_step(fails):
    def step():
        runs.start("second")
        return boom() if fails else None

    flow("x", name="second")
    runs.invoke(flow(step))
    assert runs.incomplete("second").count() == (0 if fails else 1)


def test_invoke_and_advance_refuse_a_transaction():
    run = runs.start(flow("a"))
    with transaction.atomic():
        for call in (lambda: runs.invoke("flow"), lambda: runs.advance(run)):
            with pytest.raises(AgentflowError, match="transaction"):
                call()
    assert runs.incomplete().get().status == "queued"


def test_a_late_sync_step_does_not_commit():
    run = runs.invoke(flow(node("slow", lambda: pay(1) or time.sleep(0.03), timeout=0.01)))
    assert (run.error.partition(":")[0], paid()) == ("StepTimeout", [])


def test_an_async_step_is_cancelled_at_its_timeout():
    async def forever():
        await asyncio.Event().wait()

    run = runs.invoke(flow(forever, timeout=0.02))
    assert run.error.startswith("StepTimeout")
    assert_path(run, [])


def test_a_transient_is_not_part_of_a_threads_memory():
    seen = []
    graph = flow(node("read", lambda client=None: seen.append(client)), state=Rich, release=False)
    runs.invoke(graph, {"client": "alice's session"}, thread="t")
    runs.invoke(graph, thread="t")
    assert seen == ["alice's session", None]


def test_without_cloning_a_failed_attempts_changes_do_not_reach_the_next():
    def spoil(ctx, items):
        items.append(9)
        return boom() if ctx.attempt == 1 else {"items": items}

    run = runs.invoke(flow(spoil, clone_state=False, on_error=lambda _: Recover.retry()), {"items": [1]})
    assert run.state["items"] == [1, 9]
