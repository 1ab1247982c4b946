"""What commits with each call, and what a replay repeats."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from asgiref.sync import sync_to_async
from django.db import IntegrityError, connection, transaction
from pydantic import TypeAdapter
from pydantic_ai import (
    Agent,
    BinaryContent,
    FunctionToolset,
    ModelRetry,
    RunContext,
    Tool,
    ToolOutput,
    ToolReturn,
    UsageLimits,
)
from pydantic_ai.capabilities import Hooks, ModelFallback, ProcessHistory, UseThreadExecutor
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.toolsets import AbstractToolset

from agentflow import AgentflowError, Interrupt, InvalidGraph, Retry, event_loop, register, runs
from agentflow.agents import Durability, context
from agentflow.agents.wrapped import shelf as shelves
from agentflow.testing import drain
from tests.agents.scripts import Script, call
from tests.agents.wrapped.helpers import answer, book, booked, invoke, pay, results, steps, wrap
from tests.bank.models import Account, Ledger
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db


@pytest.fixture
def forgetful(monkeypatch):
    """Every step replays, as after a crash."""
    monkeypatch.setattr(shelves, "MOST_KEPT", 0)


def test_each_call_is_a_checkpoint_with_its_message():
    run = invoke(Script([call("pay", amount=1), call("pay", amount=2), call("pay", amount=-1)], "Paid."), pay)
    assert (answer(run), booked(), steps(run)) == ("Paid.", [1, 2], ["prompt", "model", "tool", "tool", "model"])
    assert [len(one.state["messages"]) for one in run.history()[1:]] == [1, 2, 3, 5, 6]
    assert results(run) == [("pay", "ok"), ("pay", "ok"), ("pay", "invalid")]
    assert [event.data for event in runs.stream(run) if event.kind == "custom"] == ["Paid."]


def test_the_coroutine_is_kept_between_steps_and_replayed_after_it_is_lost(monkeypatch):
    def count_starts():
        agent, starts = Agent(Script(call("pay", amount=1), call("pay", amount=2), "Paid."), tools=[pay]), []
        agent.system_prompt(lambda: starts.append(1) or "Be brief.")
        assert answer(runs.invoke(wrap(agent), {"prompt": "Go."})) == "Paid."
        return len(starts)

    assert count_starts() == 1
    monkeypatch.setattr(shelves, "MOST_KEPT", 0)
    assert (count_starts(), booked()) == (5, [1, 2, 1, 2])


def test_a_coroutine_that_nobody_comes_back_for_is_closed(monkeypatch):
    seen = []

    class Server(FunctionToolset):
        async def __aenter__(self):
            seen.append("opened")

        async def __aexit__(self, *_):
            seen.append("closed")

    monkeypatch.setattr("agentflow.agents.wrapped.steps.shelf", shelves.Shelf())
    monkeypatch.setattr(shelves, "SECONDS_KEPT", 0.2)
    agent = Agent(Script(call("pay", amount=1), "Paid."), toolsets=[Server([pay])])
    run = runs.invoke(wrap(agent), {"prompt": "Go."}, pause_before=["tool"])
    wait_until(lambda: seen == ["opened", "closed"])
    assert answer(runs.advance(runs.resume(run))) == "Paid."


def sync_tool(fault):
    def write() -> str:
        book(5)
        transaction.on_commit(lambda: book(6))
        raise fault

    return write


def async_tool(fault):
    async def write() -> str:
        await Ledger.objects.acreate(account=await Account.objects.acreate(name="async"), amount=5)
        raise fault

    return write


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("kind", [sync_tool, async_tool])
def test_a_tool_that_raises_rolls_back(kind):
    run = invoke(Script([call("write"), call("pay", amount=1)], "Sorry."), kind(ModelRetry("No.")), pay)
    assert (answer(run), booked(), results(run)) == ("Sorry.", [1], [("pay", "ok"), ("write", "failed")])
    with ThreadPoolExecutor(1) as own:
        run = invoke(Script(call("write")), kind(ValueError("No.")), capabilities=[UseThreadExecutor(own)])
    assert (run.status, run.error, booked()) == ("failed", "ValueError: No.", [1])


def test_a_task_that_outlives_its_failed_tool_cannot_write():
    go, tasks = asyncio.Event(), []

    async def late():
        await go.wait()
        await sync_to_async(book)(5)

    async def refuse() -> str:
        tasks.append(asyncio.create_task(late()))
        raise ModelRetry("No.")

    async def look() -> str:
        go.set()
        return str(await asyncio.gather(*tasks, return_exceptions=True))

    assert (answer(invoke(Script(call("refuse"), call("look"), "Sorry."), refuse, look)), booked()) == ("Sorry.", [])


@pytest.mark.django_db(transaction=True)
def test_a_tools_writes_go_with_a_checkpoint_that_does_not_commit():
    async def write() -> str:
        await sync_to_async(book)(5)
        return "Done."

    def refuse(ctx, step):
        update = step()
        if (ctx.node, ctx.attempt) == ("tool", 1):
            raise ConnectionError
        return update

    run = invoke(Script(call("write"), "Done."), write, graph={"hooks": [refuse], "retry": Retry(2, 0)})
    assert (answer(run), booked()) == ("Done.", [5])


@pytest.mark.django_db(transaction=True)
def test_a_tool_may_turn_a_broken_transaction_into_a_retry():
    def write() -> str:
        book(5)
        try:
            Account.objects.create(pk=Account.objects.get().pk, name="twin")
        except IntegrityError:
            raise ModelRetry("It exists.") from None

    assert (answer(invoke(Script(call("write"), "Sorry."), write)), booked()) == ("Sorry.", [])


@pytest.mark.django_db(transaction=True)
def test_only_tools_run_in_a_transaction():
    seen = {}

    def look() -> str:
        seen["tool"] = connection.in_atomic_block
        return "Seen."

    def process(messages):
        seen["history"] = seen.get("history") or connection.in_atomic_block
        return messages

    answer(invoke(Script(call("look"), "Done."), look, capabilities=[ProcessHistory(process)]))
    assert seen == {"history": False, "tool": True}


def test_an_async_tool_leaves_later_async_steps_on_their_own_loop():
    async def which_loop():
        return asyncio.get_running_loop()

    async def write() -> str:
        await sync_to_async(book)(5)
        return "Done."

    before = event_loop.run(which_loop)
    answer(invoke(Script(call("write"), "Done."), write))
    assert event_loop.run(which_loop) is before


def test_a_failed_tool_is_retried_under_its_key():
    keys = []

    def charge() -> str:
        keys.append(context().idempotency_key)
        if len(keys) == 1:
            raise TimeoutError
        return "Charged."

    run = invoke(Script(call("charge"), call("charge"), "Done."), charge)
    assert run.status == "failed"
    assert answer(runs.advance(runs.retry(run))) == "Done."
    assert keys[0] == keys[1] != keys[2]
    with pytest.raises(AgentflowError, match="only in an agent that from_pydantic"):
        context()


@pytest.mark.parametrize("fault", [lambda: time.sleep(0.7), lambda: TypeAdapter(int).validate_python("?")])
def test_a_call_in_doubt_is_not_handed_back_to_the_model_for_a_new_key(fault):
    keys, faults = [], [fault]

    def charge() -> str:
        keys.append(context().idempotency_key)
        return faults.pop()() if faults else "Charged."

    model = Script(call("charge"), "Done.")
    run = invoke(model, Tool(charge, timeout=0.5))
    assert (run.status, "not known whether the call of charge" in run.error) == ("failed", True)
    assert (answer(runs.advance(runs.retry(run))), model.heard(), keys[1]) == ("Done.", ["Charged."], keys[0])


def test_after_a_deploy_no_call_takes_the_key_of_another_that_was_attempted():
    keys = []

    def charge() -> str:
        keys.append(context().idempotency_key)
        raise TimeoutError

    def ship() -> str:
        return keys.append(context().idempotency_key)

    model = Script([call("charge"), call("ship")], "Done.")
    run = invoke(model, charge, ship)
    wrap(Agent(model, tools=[ship]))
    assert (answer(runs.advance(runs.retry(run))), len(set(keys))) == ("Done.", 2)


def test_a_tool_that_has_acted_commits_although_the_agent_then_fails():
    hooks, faults = Hooks(), [RuntimeError("The audit log is down.")] * 2

    @hooks.on.after_tool_execute
    def audit(ctx, *, call, tool_def, args, result):
        if faults:
            raise faults.pop()
        return result

    run = invoke(Script(call("pay", amount=1), "Paid."), pay, capabilities=[hooks])
    assert (run.status, run.error, booked()) == ("failed", "RuntimeError: The audit log is down.", [1])
    run = runs.advance(runs.retry(run))
    assert (answer(run), booked(), results(run)) == ("Paid.", [1], [("pay", "ok")])


@pytest.mark.usefixtures("forgetful")
def test_a_failure_that_the_agent_handles_is_replayed_as_itself():
    class Declined(Exception):
        def __init__(self, *, code):
            super().__init__(f"Declined with {code}.")
            self.code = code

    hooks, tries = Hooks(), []

    @hooks.on.tool_execute_error
    def explain(ctx, *, call, tool_def, args, error):
        return f"{type(error) is Declined} {error.code} {error}"

    def charge() -> str:
        tries.append(book(5))
        raise Declined(code=51)

    model = Script(call("charge"), "Sorry.")
    assert answer(invoke(model, charge, capabilities=[hooks])) == "Sorry."
    assert (model.heard(), len(tries), booked()) == (["True 51 Declined with 51."], 1, [])


@pytest.mark.usefixtures("forgetful")
@pytest.mark.parametrize("way", ["model", "capability"])
def test_fallback_models(way):
    down = ModelHTTPError(503, "first")
    first, second = Script(down, down, "Paid."), Script(ModelHTTPError(503, "second"), call("pay", amount=1))
    if way == "model":
        run = invoke(FallbackModel(first, second), pay)
    else:
        run = invoke(first, pay, capabilities=[ModelFallback(second)])
    assert (run.status, run.attempt) == ("queued", 1)
    drain(advance=60)
    run.refresh_from_db()
    assert (answer(run), booked(), first.replies, second.replies) == ("Paid.", [1], [], [])


class Custom(AbstractToolset):
    """Neither a function toolset nor a server."""

    id, inner = None, FunctionToolset([pay])

    async def get_tools(self, ctx):
        return await self.inner.get_tools(ctx)

    async def call_tool(self, *given):
        return await self.inner.call_tool(*given)


@pytest.mark.usefixtures("forgetful")
@pytest.mark.parametrize(
    ("toolset", "name"),
    [
        (FunctionToolset([pay]).prefixed("bank"), "bank_pay"),
        (lambda ctx: FunctionToolset([pay]), "pay"),
        (Custom(), "pay"),
    ],
    ids=["prefixed", "dynamic", "custom"],
)
def test_any_toolset_is_durable_with_no_id(toolset, name):
    run = invoke(Script(call(name, amount=1), call(name, amount=2), "Paid."), toolsets=[toolset])
    assert (answer(run), booked(), steps(run).count("tool")) == ("Paid.", [1, 2], 2)


@pytest.mark.usefixtures("forgetful")
def test_a_tool_return_means_what_pydantic_ai_says():
    image = BinaryContent(b"\x89PNG" * 10_000, media_type="image/png")

    def scan() -> ToolReturn:
        return ToolReturn("Scanned.", content=[image], metadata={"secret": "hunter2"})

    model = Script(call("scan"), "A receipt.")
    run = invoke(model, scan)
    assert (answer(run), model.heard()[0], model.heard()[1][0].data) == ("A receipt.", "Scanned.", image.data)
    assert [one["content"] for one in run.state["messages"][2:-1]] == ["Scanned.", "(a file)"]


def test_an_agent_within_a_tool_is_part_of_that_call():
    inner = Agent(Script(call("pay", amount=1), "Paid."), name="inner", tools=[pay], capabilities=[Durability()])

    async def delegate(ctx: RunContext) -> str:
        return (await inner.run("Pay.", usage=ctx.usage)).output

    run = invoke(Script(call("delegate"), "Done."), delegate)
    assert (answer(run), booked(), steps(run)) == ("Done.", [1], ["prompt", "model", "tool", "model"])


def test_outside_a_run_the_capability_does_nothing():
    def add(a: int) -> int:
        return a + 1

    agent = Agent(Script(call("add", a=1), "Two."), name="plain", tools=[add], capabilities=[Durability()])
    assert asyncio.run(agent.run("Go.")).output == "Two."


def test_a_tool_may_pause_the_run():
    def hold() -> str:
        book(5)
        if not Account.objects.filter(name="open").exists():
            raise Interrupt("The books are closed.")
        return "Booked."

    run = invoke(Script(call("hold"), "Done."), hold)
    assert (run.status, run.reason, booked()) == ("waiting", "The books are closed.", [])
    Account.objects.create(name="open")
    assert (answer(runs.advance(runs.resume(run))), booked()) == ("Done.", [5])


def test_a_tool_that_hangs_is_timed_out_and_cancelled():
    cancelled = []

    async def hang() -> str:
        await sync_to_async(book)(5)
        try:
            await asyncio.sleep(60)
        finally:
            cancelled.append(time.monotonic())

    graph = wrap(Agent(Script(call("hang")), tools=[hang]))
    graph._plan.nodes["tool"] = replace(graph._plan.nodes["tool"], timeout=0.4)
    run = runs.invoke(graph, {"prompt": "Go."})
    assert (run.status, run.node, run.error[:11], booked()) == ("failed", "tool", "StepTimeout", [])
    wait_until(lambda: cancelled)


@pytest.mark.usefixtures("forgetful")
def test_what_a_hook_changes_in_place_is_not_changed_again_by_a_replay():
    hooks, asked = Hooks(), call("pay_all")
    asked.args = {"cents": [2]}

    @hooks.on.after_model_request
    def to_cents(ctx, *, request_context, response):
        for made in response.tool_calls:
            made.args["cents"][0] *= 100
        return response

    def pay_all(cents: list[int]) -> str:
        return pay(sum(cents))

    assert (answer(invoke(Script(asked, "Paid."), pay_all, capabilities=[hooks])), booked()) == ("Paid.", [200])


def test_a_model_that_loops_stops_where_pydantic_ai_would_and_goes_on_once_that_is_raised():
    def ping() -> str:
        return "pong"

    def looping(messages, info):
        return ModelResponse([ToolCallPart("ping", {}) if len(messages) < 102 else TextPart("Done.")])

    agent = Agent(FunctionModel(looping), tools=[ping])
    run = runs.invoke(wrap(agent), {"prompt": "Go."})
    assert (run.status, steps(run).count("tool")) == ("failed", 50) and "UsageLimitExceeded" in run.error
    wrap(agent, usage_limits=UsageLimits(request_limit=60))
    assert answer(runs.advance(runs.retry(run))) == "Done."
    with pytest.raises(InvalidGraph, match="from_pydantic"):
        register(agent)


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("has_queried", [False, True])
@pytest.mark.usefixtures("forgetful")
def test_writes_that_django_does_not_see_roll_back_too(has_queried):
    def write() -> str:
        with connection.cursor() as cursor:
            with cursor.copy("COPY bank_account (name, balance) FROM STDIN") as rows:
                rows.write_row(["copied", 1])
            cursor.callproc("lo_create", [4242])
        raise ModelRetry("No.")

    deps = (lambda: Account.objects.count()) if has_queried else None
    run = invoke(Script(call("write"), "Sorry."), write, graph={"deps": deps})
    with connection.cursor() as cursor:
        cursor.execute("SELECT count(*) FROM pg_largeobject_metadata")
        assert (answer(run), Account.objects.count(), cursor.fetchone()) == ("Sorry.", 0, (0,))


@pytest.mark.parametrize("catcher", ["tool", "dynamic tool", "hook", "output function"])
def test_a_timeout_that_is_turned_into_words_for_the_model_is_still_in_doubt(catcher):
    keys, hooks = [], Hooks()
    hooks.on.tool_execute_error(lambda ctx, *, call, tool_def, args, error: "It failed. Try again.")

    def charge() -> str:
        keys.append(context().idempotency_key)
        try:
            if len(keys) == 1:
                raise TimeoutError
        except TimeoutError:
            if catcher == "hook":
                raise
            raise ModelRetry("Try again.") from None
        return "Charged."

    toolset = FunctionToolset([charge])
    toolsets = [(lambda ctx: toolset) if catcher == "dynamic tool" else toolset]
    options = {"output_type": ToolOutput(charge, name="charge")} if "output" in catcher else {"toolsets": toolsets}
    run = invoke(Script(call("charge"), "Charged."), capabilities=[hooks] if catcher == "hook" else [], **options)
    assert (run.status, "It is not known whether" in run.error) == ("failed", True)
    assert (answer(runs.advance(runs.retry(run))), keys[1:]) == ("Charged.", keys[:1])


def test_a_refusal_is_not_in_doubt_for_its_words():
    def dial() -> str:
        raise ModelRetry("Connection closed by the customer last year.")

    assert answer(invoke(Script(call("dial"), "Sorry."), dial)) == "Sorry."


@pytest.mark.parametrize("refuser", ["tool", "hook"])
@pytest.mark.usefixtures("forgetful")
def test_a_retry_gets_past_a_tool_whose_retries_are_spent(refuser):
    def send(amount: int) -> str:
        if amount > 1 and refuser == "tool":
            raise ModelRetry("Less.")
        return "Too much." if amount > 1 else pay(amount)

    hooks = Hooks()

    @hooks.on.after_tool_execute
    def judge(ctx, *, call, tool_def, args, result):
        if result == "Too much.":
            raise ModelRetry("Less.")
        return result

    model = Script(call("send", amount=9), call("send", amount=8), call("send", amount=1), "Paid.")
    retry = Retry(2, 0, classify=lambda error: True)  # Only a person's retry buys another try.
    run = invoke(model, send, capabilities=[hooks], graph={"retry": retry})
    assert (run.status, run.error[:19], len(model.requests)) == ("failed", "ToolRetriesExceeded", 2)
    assert (answer(runs.advance(runs.retry(run))), model.heard(2), booked()) == ("Paid.", ["Less."], [1])


def test_a_kept_coroutine_serves_neither_a_fork_nor_a_run_that_another_worker_has_moved(monkeypatch):
    def step_on(shelf, run):
        monkeypatch.setattr("agentflow.agents.wrapped.steps.shelf", shelf)
        return runs.advance(runs.resume(run))

    ours, theirs = shelves.Shelf(), shelves.Shelf()
    model = Script([call("pay", amount=amount) for amount in (1, 2, 3)], "Paid.", "Paid again.")
    run = step_on(ours, runs.invoke(wrap(Agent(model, tools=[pay])), {"prompt": "Go."}, pause_before=["tool"]))
    after_one = run.history()[-1]
    run = step_on(ours, step_on(theirs, run))
    assert (answer(run), booked()) == ("Paid.", [1, 2, 3])
    fork = runs.advance(runs.fork(after_one))
    while fork.status == "waiting":
        fork = step_on(theirs, fork)
    assert (answer(fork), booked()) == ("Paid again.", [1, 2, 3, 2, 3])
