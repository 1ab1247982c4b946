"""Tools: their arguments, transactions, reviews and failures."""

import asyncio
from datetime import date, timedelta
from decimal import Decimal
from functools import partial, wraps
from typing import Annotated, Literal

import pytest
import requests
from pydantic import BaseModel, Field
from pydantic_ai.messages import ModelResponse, ToolCallPart

from agentflow import Interrupt, InvalidAnswer, InvalidGraph, Recover, Ref, Retry, Review, register, reviews, runs
from agentflow.agents import Agent, Tool
from agentflow.testing import drain
from tests.agents.scripts import Script, call, invoke
from tests.bank.models import Account
from tests.support.factories import StaffFactory, UserFactory

pytestmark = pytest.mark.usefixtures("db")


def open_account(name: str, balance: Annotated[Decimal, Field(gt=0)] = Decimal(1)) -> str:
    """Opens an account."""
    Account.objects.create(name=name, balance=balance)
    if name == "broken":
        raise ValueError("no such branch")
    return f"Opened {name}."


def gated(**options):
    return Tool(
        open_account, approval=Review("Open {name} with {balance}?", edit=["balance"], assign="bank", **options)
    )


def accounts():
    return dict(Account.objects.values_list("name", "balance"))


@pytest.fixture
def banker():
    return StaffFactory(groups=["bank"])


def test_the_model_sees_the_docstring_and_types_and_the_tool_gets_typed_values():
    class Address(BaseModel):
        city: str

    got = []

    def ship(to: Address, on: date, ctx, speed: Literal["slow", "fast"] = "slow", note: str = None, json=0):  # noqa: RUF013
        """Ships a parcel."""
        got.append((to, on, speed, note, json, ctx.user.username))
        return {"cost": Decimal("1.50"), "accounts": Account.objects.values("name")}

    model = Script(call("ship", to={"city": "Rome"}, on="2025-01-02"), "Done")
    invoke(model, tools=[ship], by=UserFactory(username="ann"))
    offered = model.offered()["ship"]
    assert (offered.description, offered.parameters_json_schema["required"]) == ("Ships a parcel.", ["to", "on"])
    assert "ctx" not in offered.parameters_json_schema["properties"]
    assert got == [(Address(city="Rome"), date(2025, 1, 2), "slow", None, 0, "ann")]
    assert model.heard() == ['{"cost":"1.50","accounts":[]}']


def test_a_tool_may_be_async_a_partial_or_named_like_the_agents_own_parts():
    async def model(prompt: str, messages: int, answer: bool) -> str:
        return f"{prompt} {messages} {answer}"

    fixed = Tool(partial(open_account, balance=Decimal(5)), name="check")
    calls = [
        call("model", prompt="p", messages=2, answer=True),
        call("check", name="a"),
        call("check", name="b", balance=9),
    ]
    script = Script(calls, "Done")
    invoke(script, tools=[model, fixed])
    assert script.heard()[:2] == ["p 2 True", "Opened a."]
    assert accounts() == {"a": 5}


@pytest.mark.parametrize("decorate", [lambda fn: fn, lambda fn: wraps(fn)(lambda **arguments: fn(**arguments))])
def test_an_async_tool_is_awaited_even_behind_a_decorator_and_may_return_a_queryset(decorate):
    async def open_one(name: str):
        await Account.objects.acreate(name=name, balance=0)
        return Account.objects.values_list("name", flat=True)

    model = Script(call("open_one", name="a"), "Done")
    invoke(model, tools=[decorate(open_one)])
    assert model.heard() == ['["a"]']


def test_a_failed_call_rolls_back_alone_and_goes_back_to_the_model():
    model = Script([call("open_account", name="broken"), call("open_account", name="a")], "Done")
    run = invoke(model, tools=[open_account])
    assert (run.status, accounts()) == ("completed", {"a": 1})
    assert model.heard() == ["The call failed. ValueError: no such branch", "Opened a."]
    assert [message.get("status") for message in run.state["messages"]] == [None, None, "failed", "ok", None]


def test_each_call_of_a_turn_is_approved_edited_or_rejected_on_its_own(banker):
    model = Script([call("open_account", name=name, balance="10") for name in "abc"], "Done")
    run = invoke(model, tools=[gated()])
    a, b, c = sorted(run.pending, key=lambda pending: pending.title)
    assert (a.key, a.title, a.values) == ("open_account", "Open a with 10?", {"name": "a", "balance": Decimal(10)})
    reviews.answer(b, by=banker, changes={"balance": Decimal("7.50")}, comment="Less.")
    drain()
    assert (accounts(), len(model.requests)) == ({"b": Decimal("7.50")}, 1)
    reviews.answer(c, "reject", by=banker, comment="Not this one.")
    reviews.answer(a, by=banker)
    assert runs.advance(run).status == "completed"
    assert accounts() == {"a": 10, "b": Decimal("7.50")}
    assert model.heard() == [
        "Opened a.",
        'Opened b.\n\nThe call ran with these arguments changed: {"balance":"7.50"}. The reviewer\'s comment: Less.',
        "A reviewer rejected this call, so it did not run. The reviewer's comment: Not this one.",
    ]


def test_a_reviewer_is_held_to_the_parameters_limits(banker):
    run = invoke(Script(call("open_account", name="a")), tools=[gated()])
    with pytest.raises(InvalidAnswer, match="greater than 0"):
        reviews.answer(run.pending.get(), by=banker, changes={"balance": Decimal(-5)})


def test_the_same_call_made_again_is_reviewed_again(banker):
    run = invoke(Script(call("open_account", name="a"), call("open_account", name="a")), tools=[gated()])
    reviews.answer(run.pending.get(), by=banker)
    assert (runs.advance(run).status, Account.objects.count()) == ("waiting", 1)


def test_a_review_that_is_not_needed_or_not_answered_in_time(banker):
    model = Script([call("open_account", name="a"), call("open_account", name="b", balance=99)], "Done")
    invoke(model, tools=[gated(when=lambda balance: balance > 50, deadline=60)])
    drain(advance=timedelta(seconds=61))
    assert accounts() == {"a": 1}
    assert model.heard()[1].startswith("This call was not approved")


@pytest.mark.parametrize(("decision", "told", "made"), [("approve", "Opened a.", 1), ("reject", "rejected", 0)])
def test_a_question_asked_inside_a_tool_is_reported_like_an_approval(banker, decision, told, made):
    def careful(name: str, ctx):
        ctx.ask("sure", Review("Open {name}?", assign="bank"))
        return open_account(name)

    model = Script(call("careful", name="a"), "Done")
    run = invoke(model, tools=[careful])
    reviews.answer(run.pending.get(), decision, by=banker)
    assert (runs.advance(run).status, Account.objects.count()) == ("completed", made)
    assert told in model.heard()[0]


def test_an_interrupt_in_a_tool_pauses_the_run():
    def wait(ctx):
        if not Account.objects.exists():
            raise Interrupt("No account yet")

    model = Script(call("wait"), "Done")
    run = invoke(model, tools=[wait])
    assert run.status == "waiting"
    open_account("a")
    assert runs.advance(runs.resume(run)).status == "completed"
    assert model.heard() == ["Done."]


def test_a_tools_own_retry_and_on_error_come_first():
    attempts = []

    def flaky(ctx):
        attempts.append(ctx.attempt)
        raise ConnectionError

    model = Script(call("flaky"), "Done")
    tool = Tool(flaky, retry=Retry(2, delay=0), on_error=lambda failure: Recover.result({"cached": True}), cost=3)
    run = invoke(model, tools=[tool])
    assert (attempts, model.heard(), run.spent) == ([1, 2], ['{"cached":true}'], 6)


def test_an_outside_call_that_timed_out_fails_the_run_and_is_retried_under_its_key():
    keys = []

    async def pay(ctx):
        keys.append(ctx.idempotency_key)
        if len(keys) == 1:
            await asyncio.Event().wait()

    model = Script(call("pay"), "Done")
    run = invoke(model, tools=[Tool(pay, atomic=False, timeout=1)])
    assert (run.status, len(model.requests)) == ("failed", 1)
    assert runs.advance(runs.retry(run)).status == "completed"
    assert (keys, model.heard()) == ([keys[0]] * 2, ["Done."])


def http_error(status):
    response = requests.Response()
    response.status_code = status
    return requests.HTTPError(response=response)


@pytest.mark.parametrize(
    ("error", "status", "model_calls"),
    [
        (requests.ReadTimeout(), "failed", 1),
        (ConnectionResetError(), "failed", 1),
        (http_error(504), "failed", 1),
        (http_error(402), "completed", 2),
        (ValueError(), "completed", 2),
    ],
)
def test_the_model_hears_of_an_outside_failure_only_if_its_outcome_is_known(error, status, model_calls):
    def pay():
        raise error

    model = Script(call("pay"), "Done")
    assert (invoke(model, tools=[Tool(pay, atomic=False)]).status, len(model.requests)) == (status, model_calls)


def test_a_refusal_does_not_settle_an_earlier_attempt_that_timed_out():
    def pay(ctx):
        raise requests.ReadTimeout() if ctx.attempt == 1 else http_error(409)

    model = Script(call("pay"), "Done")
    run = invoke(model, tools=[Tool(pay, atomic=False, retry=Retry(3, delay=0))])
    assert (run.status, len(model.requests)) == ("failed", 1)
    assert "HTTPError" in run.error


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({}, "The call failed. TimeoutError: slow"),
        ({"atomic": False, "on_error": lambda failure: Recover.result("Pending.")}, "Pending."),
    ],
)
def test_a_timeout_that_rolled_back_or_was_handled_goes_to_the_model(options, told):
    def pay():
        raise TimeoutError("slow")

    model = Script(call("pay"), "Done")
    invoke(model, tools=[Tool(pay, **options)])
    assert model.heard() == [told]


@pytest.mark.parametrize(
    "result", [{"receipt": b"\xff"}, "x" * 20_000, "x" * 6_000], ids=["not text", "too large", "too large twice"]
)
def test_a_result_that_cannot_be_shown_is_not_a_failure(settings, result):
    settings.AGENTFLOW = {"MAX_STATE_BYTES": 10_000}
    model = Script(call("pay"), "Done")
    run = invoke(model, tools=[Tool(lambda: open_account("a") and result, name="pay")])
    assert model.heard()[0].startswith("The call ran, but its result could not be shown")
    assert (run.state["messages"][2]["status"], accounts()) == ("ok", {"a": 1})


def test_a_call_in_a_reply_that_was_cut_off_does_not_run_on_its_defaults():
    model = Script(ModelResponse([ToolCallPart("pay", "")], finish_reason="length"), "Done")
    run = invoke(model, tools=[Tool(lambda name="default": open_account(name), name="pay")])
    assert (run.state["messages"][2]["status"], accounts()) == ("invalid", {})
    assert "cut off" in model.heard()[0]


def test_an_answer_that_was_cut_off_is_not_filled_with_defaults():
    class Verdict(BaseModel):
        amount: int = 0

    cut = ModelResponse([ToolCallPart("final_result", "{}")], finish_reason="length")
    assert invoke(Script(cut, call("final_result", amount=5)), output=Verdict).state["answer"].amount == 5


def test_an_agents_hooks_wrap_its_tools():
    nodes = []

    def hook(ctx, call):
        nodes.append(ctx.node)
        return call()

    invoke(Script(call("open_account", name="a"), "Done"), tools=[open_account], hooks=[hook])
    assert [node for node in nodes if node in ("model", "open_account")] == ["model", "open_account", "model"]


def takes_a_row(account: list[Ref[Account]]): ...
def takes_a_model(account: Account): ...
def takes_anything(**anything): ...
def takes_state(state: str): ...


@pytest.mark.parametrize(
    ("tools", "why"),
    [
        (lambda: [takes_a_row], r"cannot hold a Ref.*ctx\.user"),
        (lambda: [takes_a_model], "write as JSON"),
        (lambda: [takes_anything], "plain parameter"),
        (lambda: [takes_state], "reserved"),
        (lambda: [lambda: None], r"Tool\(\.\.\., name="),
        (lambda: [open_account, gated()], "two tools named 'open_account'"),
        (lambda: [gated(routes={"later": "x"})], "cannot have routes"),
        (lambda: [Tool(open_account, aproval=None)], "Did you mean 'approval'"),
        (lambda: [Tool(open_account, approval=Review("?", edit=["amount"]))], "unknown state key 'amount'"),
    ],
)
def test_a_tool_that_cannot_work_is_refused_at_start_up(tools, why):
    with pytest.raises(InvalidGraph, match=why):
        register(Agent("assistant", tools=tools()))


def test_a_tools_undo_gets_its_arguments_and_a_tool_may_give_up():
    def close_account(name):
        Account.objects.filter(name=name).delete()

    def audit() -> str:
        raise ValueError("No.")

    tools = [Tool(open_account, undo=close_account), Tool(audit, on_error=lambda failure: Recover.give_up())]
    run = invoke(Script(call("open_account", name="Acme"), call("audit")), tools=tools)
    undone = [event.path for event in runs.stream(run) if event.kind == "undone"]
    assert (run.status, undone, Account.objects.count()) == ("failed", ["open_account/open_account"], 0)
