"""A wrapped agent among the other parts: types, dependencies, threads, parents, budgets, limits, pages, bad input."""

from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, TypedDict

import pytest
from django.urls import reverse
from pydantic import BaseModel
from pydantic_ai import Agent, ModelRetry, RunContext, TextOutput, Tool, ToolOutput, ToolReturn
from pydantic_ai.capabilities import ModelFallback, ProcessHistory
from pydantic_ai.exceptions import ModelConnectionError
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import ExternalToolset

from agentflow import (
    END,
    START,
    Budget,
    Graph,
    InvalidGraph,
    Limit,
    Recover,
    Ref,
    Review,
    agents,
    register,
    reviews,
    runs,
)
from agentflow.agents import context, from_pydantic
from agentflow.agents.wrapped import shelf as shelves
from agentflow.testing import drain
from tests.agents.scripts import Script, call
from tests.agents.wrapped.helpers import answer, book, booked, invoke, pay, steps, wrap
from tests.bank.models import Account
from tests.support.factories import AccountFactory, SuperuserFactory, UserFactory

pytestmark = pytest.mark.django_db
ONE_CALL = Decimal("0.0002")
PRICE = (1, 10)


class Verdict(BaseModel):
    amount: Decimal


class Case(TypedDict):
    account: Ref[Account]


def sent(model):
    return [getattr(part, "content", None) for message in model.requests[-1][0] for part in message.parts]


def test_the_answer_has_the_agents_output_type():
    model = Script(call("final_result", amount="many"), call("final_result", amount="1.50"))
    run = invoke(model, output_type=[Verdict, str])
    assert answer(run) == Verdict(amount=Decimal("1.50"))
    assert [one.get("status") for one in run.state["messages"]] == [None, None, "invalid", None, "ok"]


@pytest.mark.parametrize("form", [ToolOutput, TextOutput])
def test_an_output_function_is_a_step_like_a_tool(form, monkeypatch):
    def settle(text: str) -> Verdict:
        book(int(text))
        if text == "9":
            raise ModelRetry("Less.")
        return Verdict(amount=text)

    monkeypatch.setattr(shelves, "MOST_KEPT", 0)
    model = Script(*[call("final_result", text=text) if form is ToolOutput else text for text in "95"])
    run = invoke(model, output_type=form(settle))
    assert (answer(run), booked(), steps(run).count("tool")) == (Verdict(amount=5), [5], 2)
    assert "Less." in model.heard()[0]


@pytest.mark.parametrize(
    ("form", "reason"), [(ToolOutput, "length"), (TextOutput, "length"), (TextOutput, "content_filter")]
)
def test_no_output_function_runs_from_a_cut_reply(form, reason):
    def settle(text: str = "99") -> str:
        return pay(int(text))

    cut, whole = (
        (call("final_result"), call("final_result", text="10")) if form is ToolOutput else (TextPart("1"), "10")
    )
    run = invoke(Script(ModelResponse([cut], finish_reason=reason), whole), output_type=form(settle))
    assert (answer(run), booked()) == ("Paid 10.", [10])


def test_dependencies_come_from_state_and_follow_an_edit():
    @dataclass
    class Deps:
        account: Account
        ctx: object

    agent = Agent(model := Script(call("whose"), call("whose"), "Done."), deps_type=Deps)
    agent.instructions(lambda ctx: f"There are {Account.objects.count()} accounts.")

    @agent.tool
    async def whose(ctx: RunContext[Deps]) -> str:
        assert ctx.deps.ctx.idempotency_key == context().idempotency_key
        return f"{ctx.deps.account.name} for {context().user.username}"

    graph = wrap(agent, state=Case, deps=lambda account, ctx: Deps(account, ctx))
    given = {"prompt": "Whose?", "account": AccountFactory(name="first")}
    run = runs.invoke(graph, given, by=UserFactory(username="ada"), pause_after=["tool"])
    runs.edit(run, {"account": AccountFactory(name="second")}, keep_key=True)
    answer(runs.advance(runs.resume(runs.advance(runs.resume(run)))))
    assert (model.heard(1), model.heard(2)) == (["first for ada"], ["second for ada"])
    assert model.instructions(-1) == "There are 2 accounts."


def test_a_thread_keeps_pydantic_ais_own_history_until_its_messages_are_edited():
    def look() -> ToolReturn:
        return ToolReturn({"rows": 3}, metadata="private")

    model = Script(call("look"), "Three.", "Still.", "Who?")
    graph = wrap(Agent(model, system_prompt="Be brief.", tools=[look]), release=False)
    runs.invoke(graph, {"prompt": "Count."}, thread="ada")
    second = runs.invoke(graph, {"prompt": "Again?"}, thread="ada")
    assert sent(model) == ["Be brief.", "Count.", None, {"rows": 3}, "Three.", "Again?"]
    assert model.requests[-1][0][2].parts[0].metadata == "private"
    assert [len(patch["added"]) for patch in second.state["_history"]] == [4, 2]
    runs.edit(second, {"messages": second.state["messages"][-2:]})
    runs.invoke(graph, {"prompt": "And?"}, thread="ada")
    assert sent(model) == ["Be brief.", "Again?", "Still.", "And?"]


def test_an_edit_of_earlier_messages_reaches_a_coroutine_that_was_kept():
    model = Script("Noted.", call("pay", amount=1), "Paid.")
    graph = wrap(Agent(model, tools=[pay]), release=False)
    runs.invoke(graph, {"prompt": "My PIN is 1234."}, thread="ada")
    run = runs.invoke(graph, {"prompt": "Pay."}, thread="ada", pause_before=["tool"])
    runs.edit(run, {"messages": run.state["messages"][2:]}, keep_key=True)
    answer(runs.advance(runs.resume(run)))
    assert sent(model) == ["Pay.", None, "Paid 1."]


def test_instructions_are_not_stored_again_with_each_request():
    model = Script(*[call("pay", amount=1) for _ in range(5)], "Paid.", "Yes.")
    graph = wrap(Agent(model, instructions="Be brief.", tools=[pay]), release=False)
    assert str(runs.invoke(graph, {"prompt": "Pay."}, thread="ada").state).count("Be brief.") <= 2
    answer(runs.invoke(graph, {"prompt": "Sure?"}, thread="ada"))
    assert model.requests[-1][0][2].instructions == model.requests[1][0][2].instructions == "Be brief."


def test_a_history_processor_shapes_requests_and_leaves_messages_whole():
    model = Script("One.", "Two.")
    graph = wrap(Agent(model, capabilities=[ProcessHistory(lambda messages: messages[-1:])]), release=False)
    run = [runs.invoke(graph, {"prompt": prompt}, thread="ada") for prompt in ("First", "Second")][-1]
    assert (sent(model), len(run.state["messages"])) == (["Second"], 4)


def test_a_fork_repeats_no_call_from_before_it():
    model = Script(call("pay", amount=1), call("pay", amount=2), "Paid.", call("pay", amount=3), "Paid again.")
    run = invoke(model, pay)
    fork = runs.advance(runs.fork(next(one for one in run.history() if one.node == "tool")))
    assert (answer(fork), booked(), sent(model)[2]) == ("Paid again.", [1, 2, 3], "Paid 1.")


def test_it_nests_in_each_branch_of_a_map():
    class Batch(TypedDict, total=False):
        prompts: list[str]
        prompt: str
        answer: Annotated[str, lambda old, new: old + new]

    parent = Graph("batch", Batch)
    inner = from_pydantic(Agent(Script(*[call("pay", amount=1), "Paid."] * 2), name="inner", tools=[pay]))
    parent.add("split", lambda: None)
    parent.add("agent", inner, takes={"prompt": "prompt"}, gives={})
    parent.edge(START, "split")
    parent.map("split", "agent", over="prompts", item="prompt", join=END, limit=1)
    parent.edge("agent", END)
    run = runs.invoke(register(parent), {"prompts": ["a", "b"]})
    assert (run.status, booked()) == ("completed", [1, 1])


def supervise(inner, model):
    supervisor = agents.Agent("supervisor", model, tools=[from_pydantic(inner, price=PRICE)], price=PRICE)
    return runs.invoke(register(supervisor), {"prompt": "Go."})


def test_it_serves_as_a_tool_and_its_review_reaches_the_top():
    tools, model = [Tool(pay, requires_approval=True)], Script(call("cashier", prompt="Pay."), "Done.")
    inner = Agent(Script(call("pay", amount=1), "Paid."), name="cashier", description="It pays.", tools=tools)
    run = supervise(inner, model)
    reviews.answer(run.pending.get(), "approve", by=None)
    run = runs.advance(run)
    assert (answer(run), model.heard(), run.spent) == ("Done.", ["Paid."], 4 * ONE_CALL)
    assert model.offered()["cashier"].description.endswith("It pays.")


@pytest.mark.parametrize(
    ("error", "status"), [(ValueError("No."), "completed"), (TimeoutError(), "failed"), (None, "failed")]
)
def test_as_a_tool_it_reports_a_failure_unless_that_may_have_acted(error, status):
    def charge() -> str:
        if error:
            raise error
        return object()

    model = Script(call("cashier", prompt="Pay."), "Sorry.")
    run = supervise(Agent(Script(call("pay", amount=1), call("charge")), name="cashier", tools=[pay, charge]), model)
    assert run.status == status
    assert ("Paid 1." in model.heard()[0]) == (status == "completed")


def test_on_error_may_end_the_turn():
    run = invoke(Script(ValueError()), graph={"on_error": lambda failure: Recover.result({"answer": "Later."})})
    assert answer(run) == "Later."


def test_a_budget_stops_it_between_calls_and_a_larger_one_lets_it_go_on():
    model = Script(call("pay", amount=1), call("pay", amount=2), "Paid.")
    run = invoke(model, pay, graph={"price": PRICE, "budget": Budget("0.0005")})
    assert (run.error[:14], run.spent, booked()) == ("BudgetExceeded", 2 * ONE_CALL, [1, 2])
    run = runs.advance(runs.retry(run, budget=1))
    assert (answer(run), run.spent, run.state["messages"][-1]["cost"]) == ("Paid.", 3 * ONE_CALL, "0.0002")


def test_a_budget_counts_the_instructions_and_needs_a_price():
    model = Script()
    run = invoke(model, instructions=lambda: "word " * 200_000, graph={"price": PRICE, "budget": Budget("0.01")})
    assert (run.error[:14], model.requests) == ("BudgetExceeded", [])
    run = invoke(model, graph={"budget": Budget(1)})
    assert ("Give from_pydantic price=" in run.error, run.spent, model.requests) == (True, 0, [])


def test_limits_count_model_calls_alone():
    model = Script([call("pay", amount=1), call("pay", amount=2)], "Paid.")
    run = invoke(model, pay, graph={"limits": [Limit("provider", rate=1, per=60)]})
    assert (run.status, "provider" in run.reason, booked()) == ("queued", True, [1, 2])
    drain(advance=61)
    run.refresh_from_db()
    assert answer(run) == "Paid."


def test_the_run_page_shows_the_conversation_and_not_the_journal(client):
    run = invoke(Script(call("pay", amount=1), "It is <paid>."), pay)
    client.force_login(SuperuserFactory())
    page = client.get(reverse("admin:agentflow_run_change", args=[run.pk])).content.decode()
    assert ("Paid 1." in page, "It is &lt;paid&gt;." in page, "a model request" in page) == (True, True, False)


def plain(**options):
    return Agent(Script(), **{"name": "clerk", "tools": [Tool(pay, requires_approval=True)], **options})


@pytest.mark.parametrize(
    ("agent", "options", "cause"),
    [
        (plain(name=None), {}, "The agent has no name"),
        (Agent(name="clerk"), {}, "needs to have a `model`"),
        (pay, {}, "takes a pydantic_ai.Agent"),
        (plain(), {"state": dict}, "state takes a TypedDict"),
        (plain(), {"state": TypedDict("Own", {"answer": int})}, "'answer' is one of the agent's own keys"),
        (plain(), {"deps": 7}, "deps takes a sync function"),
        (plain(), {"state": Case, "deps": lambda acount: 7}, "Did you mean 'account'"),
        (plain(), {"approval": "managers"}, "approval takes a Review"),
        (plain(), {"approval": {"pya": Review("?")}}, "none of its tools. Did you mean 'pay'"),
        (plain(), {"approval": Review("Pay {sum}?")}, "unknown state key 'sum'"),
        (plain(), {"state": Case, "approval": Review("?", edit=["account"])}, "edit only its tool's parameters"),
        (plain(), {"approval": Review("?", into="answer")}, "cannot have routes or into"),
        (plain(toolsets=[ExternalToolset([ToolDefinition(name="x")])]), {"approval": {"x": Review("?")}}, "outside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_definition_is_refused_with_its_cause(agent, options, cause):
    with pytest.raises(InvalidGraph, match=cause):
        register(from_pydantic(agent, **options))


@pytest.mark.parametrize(
    ("result", "cause"),
    [(object(), "Unable to serialize unknown type"), ("\ud800", "surrogate"), ("x" * 20_000, "MAX_STATE_BYTES")],
    ids=["object", "surrogate", "large"],
)
def test_a_result_that_cannot_be_stored_fails_the_run_and_rolls_back(result, cause, settings):
    def fetch():
        book(5)
        return result

    settings.AGENTFLOW = {"MAX_STATE_BYTES": 20_000}
    run = invoke(Script(call("fetch")), fetch)
    assert (run.status, run.node, booked()) == ("failed", "tool", [])
    assert cause in run.error
    assert ("the call of fetch" in run.error) == (cause != "MAX_STATE_BYTES")


def test_an_argument_that_cannot_be_stored_runs_nothing():
    part = call("pay")
    part.args = {"amount": 1, "note": object()}
    run = invoke(Script(part), pay)
    assert (run.status, booked()) == ("failed", [])
    assert "The result of a model request cannot be stored: Unable to serialize unknown type" in run.error


class Refund(BaseModel):
    amount: Decimal


@pytest.mark.parametrize("kind", [Verdict, Refund])
@pytest.mark.parametrize("output", [[Verdict, Refund], Verdict | Refund | None])
def test_outputs_of_one_shape_keep_their_types(kind, output):
    run = invoke(Script(call(f"final_result_{kind.__name__}", amount="1.50")), output_type=output)
    assert answer(runs.advance(run)) == kind(amount=Decimal("1.50"))


def test_a_request_that_failed_and_was_billed_leaves_no_reservation_for_a_fallback():
    first, *others = (Script(ModelConnectionError("script", "It broke off.", phase="read")) for _ in range(4))
    options = {"price": (1000, 1000), "budget": Budget("0.4")}
    run = invoke(first, instructions="word" * 250, capabilities=[ModelFallback(*others)], graph=options)
    assert (run.status, run.error[:14], [len(one.requests) for one in others]) == (
        "failed",
        "BudgetExceeded",
        [0, 0, 0],
    )
    assert Decimal("0.25") < run.spent < Decimal("0.4")
