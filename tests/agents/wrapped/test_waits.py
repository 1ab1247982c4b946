"""Approvals and deferred calls, also across a deploy."""

from decimal import Decimal
from typing import Annotated, TypedDict
from uuid import uuid4

import pytest
from asgiref.sync import sync_to_async
from pydantic import AfterValidator, BaseModel, Field
from pydantic_ai import Agent, ApprovalRequired, CallDeferred, DeferredToolRequests, FunctionToolset, RunContext, Tool
from pydantic_ai.capabilities import HandleDeferredToolCalls, Hooks
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import ExternalToolset

from agentflow import Conflict, InvalidAnswer, InvalidState, Review, agents, register, reviews, runs
from agentflow.testing import drain
from tests.agents.scripts import Script, call
from tests.agents.wrapped.helpers import answer, book, booked, invoke, pay, results, wrap
from tests.bank.models import Ledger
from tests.graph.values import Patch
from tests.inbox.reading import read, typed
from tests.support.factories import StaffFactory

pytestmark = pytest.mark.django_db
GATED = Tool(pay, requires_approval=True)
REVIEW = Review("Pay ${amount}?", edit=["amount"], assign="managers")


def decide(run, decision="approve", **options):
    reviews.answer(run.pending.get(), decision, **{"by": None, **options})
    return runs.advance(run)


def test_a_reviewer_changes_a_call_and_the_model_is_told():
    model, manager = Script(call("pay", amount=20), "Paid $15."), StaffFactory(groups=["managers"])
    run = invoke(model, GATED, graph={"approval": REVIEW}, output_type=[str, DeferredToolRequests])
    pending = run.pending.get()
    assert (pending.title, pending.key, pending.values, booked()) == (
        "Pay $20?",
        "pay",
        {"note": "refund", "amount": 20},
        [],
    )
    assert pending.run.state["_call"] == run.state["messages"][-1]["tool_calls"][0]
    with pytest.raises(InvalidAnswer, match="greater than 0"):
        decide(run, changes={"amount": -1}, by=manager)
    run = decide(run, changes={"amount": Decimal(15)}, comment="Our limit.", by=manager)
    assert (answer(run), booked()) == ("Paid $15.", [15])
    assert model.heard() == [
        "Paid 15.",
        f"From the review of pay ({run.state['messages'][2]['call_id']}): "
        """The call ran with these arguments changed: {"amount":"15"}. The reviewer's comment: Our limit.""",
    ]


@pytest.mark.parametrize(("changes", "name"), [({}, "Ann"), ({"patch": {"name": "Bo", "email": None}}, "Bo")])
def test_a_reviewed_partial_update_blanks_no_other_field(changes, name):
    def update(customer: int, patch: Patch) -> dict:
        return patch.model_dump(exclude_unset=True)

    model = Script(call("update", customer=1, patch={"name": "Ann"}), "Done.")
    run = invoke(model, update, graph={"approval": {"update": Review("OK?", edit=["patch"])}})
    assert (answer(decide(run, changes=changes)), model.heard()[0]) == ("Done.", {"name": name})


def test_an_output_functions_result_keeps_its_details():
    def finish(name: str) -> Patch:
        return Patch(name=name)

    run = invoke(Script(call("final_result", name="Ann")), output_type=finish)
    assert answer(run).model_fields_set == {"name"}


def test_each_call_has_its_own_review_and_a_rejection_goes_to_the_model():
    model = Script([call("pay", amount=1), call("pay", amount=2)], "Paid one.")
    run = invoke(model, GATED)
    assert run.pending.get().title == "Run pay?"
    run = decide(decide(run, "reject", comment="Not this.", by=StaffFactory(is_superuser=True)), changes={"note": "x"})
    assert (answer(run), booked(), results(run)) == ("Paid one.", [2], [("pay", "rejected"), ("pay", "ok")])
    assert model.heard()[0] == "A reviewer rejected this call, so it did not run. The reviewer's comment: Not this."


def test_naming_a_tool_gates_it_whatever_handler_the_agent_has():
    approve_all = HandleDeferredToolCalls(lambda ctx, requests: requests.build_results(approve_all=True))
    review = Review("Pay ${amount}?", when=lambda amount: amount > 10)
    model = Script(call("pay", amount=5), call("pay", amount=50), "Paid.")
    run = invoke(model, pay, capabilities=[approve_all], graph={"approval": {"pay": review}})
    assert (run.pending.get().title, booked()) == ("Pay $50?", [5])
    assert (answer(decide(run)), booked()) == ("Paid.", [5, 50])


def test_a_tool_that_asks_part_way_is_rolled_back_first():
    def move(ctx: RunContext, amount: int, key: str = Field(default_factory=lambda: uuid4().hex)) -> str:
        book(amount)
        if not ctx.tool_call_approved:
            raise ApprovalRequired
        return key

    model = Script(call("move", amount=7), "Moved.")
    run = invoke(model, move)
    shown = run.pending.get().values
    assert booked() == []
    assert (answer(decide(run)), booked(), model.heard()) == ("Moved.", [7], [shown["key"]])


class Transfer(BaseModel):
    amount: Decimal
    to: str = "ada"


def test_a_tool_whose_parameter_is_a_model_is_reviewed_by_its_fields():
    def move(transfer: Transfer) -> str:
        book(transfer.amount)
        return "Moved."

    run = invoke(Script(call("move", amount=20), "Moved."), move, graph={"approval": {"move": REVIEW}})
    assert run.pending.get().values == {"amount": 20, "to": "ada"}
    assert (answer(decide(run, changes={"amount": 3})), booked()) == ("Moved.", [3])


@pytest.mark.parametrize(
    ("approval", "changes"), [({"pay": REVIEW}, {"amount": 3}), (None, {"arguments": {"amount": 3}})]
)
def test_a_tool_that_is_found_only_at_run_time_is_reviewed_too(approval, changes):
    toolsets = [lambda ctx: FunctionToolset([pay], requires_approval=approval is None)]
    run = invoke(Script(call("pay", amount=20, note="x"), "Paid."), toolsets=toolsets, graph={"approval": approval})
    assert run.pending.get().values["arguments"] == {"amount": 20, "note": "x"}
    assert (answer(decide(run, changes=changes)), booked()) == ("Paid.", [3])


def test_a_deferred_call_waits_for_its_message():
    def export(month: str) -> str:
        book(1, "the job")
        raise CallDeferred

    calls = [call("export", month="May"), call("locate")]
    model, external = Script(calls, "Done."), ExternalToolset([ToolDefinition(name="locate")])
    run = invoke(model, export, toolsets=[external])
    assert (run.status, booked()) == ("waiting", [1])
    runs.send("clerk", run.thread, "locate", "Paris", match=calls[1].tool_call_id)
    runs.send("clerk", run.thread, "export", "another call's", match="other")
    assert runs.advance(run).status == "waiting"
    runs.send("clerk", run.thread, "export", {"rows": 3}, match=calls[0].tool_call_id)
    run = runs.advance(run)
    assert (answer(run), model.heard(), booked()) == ("Done.", [{"rows": 3}, "Paris"], [1])
    assert results(run) == [("export", "ok"), ("locate", "ok")]


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_deferred_call_is_remembered_when_its_turn_is_cancelled(is_nested):
    def export() -> str:
        book(1, "the job")
        raise CallDeferred

    graph = wrap(Agent(Script(call("export"), "It is under way."), tools=[export]), release=False)
    if is_nested:
        model = Script(call("clerk", prompt="Export."), "It is under way.")
        graph = register(agents.Agent("boss", model, tools=[graph], release=False))
    assert runs.invoke(graph, {"prompt": "Export."}, thread="ada").status == "waiting"
    run = runs.invoke(graph, {"prompt": "Well?"}, thread="ada", if_busy="replace")
    assert any(one["content"].endswith("did not finish, and may have acted.") for one in run.state["messages"])


def test_a_tool_that_is_found_only_at_run_time_may_defer_too():
    toolsets, model = [lambda ctx: ExternalToolset([ToolDefinition(name="locate")])], Script(call("locate"), "Done.")
    run = invoke(model, toolsets=toolsets)
    runs.send("clerk", run.thread, "tool result", "Paris", match=run.state["messages"][-1]["tool_calls"][0]["id"])
    assert (answer(runs.advance(run)), model.heard()) == ("Done.", ["Paris"])


def test_an_approved_call_may_then_be_deferred():
    def export() -> str:
        raise CallDeferred

    model = Script(made := call("export"), "Done.")
    run = decide(invoke(model, Tool(export, requires_approval=True)))
    runs.send("clerk", run.thread, "export", "Exported.", match=made.tool_call_id)
    assert (answer(runs.advance(run)), model.heard()) == ("Done.", ["Exported."])


def test_a_gate_on_a_tool_that_the_run_lacks_is_warned_of(caplog):
    toolsets = [lambda ctx: FunctionToolset([pay])]
    answer(invoke(Script("Hello."), toolsets=toolsets, graph={"approval": {"pya": REVIEW}}))
    assert "approval names 'pya', which is not among the tools of this run. Did you mean 'pay'?" in caplog.text


def test_a_manager_changes_the_call_in_the_inbox(client):
    run = invoke(Script(call("pay", amount=20), "Paid."), GATED, graph={"approval": REVIEW})
    client.force_login(StaffFactory(groups=["managers"]))
    page = read(client, url := f"/agentflow/inbox/{run.pending.get().pk}/")
    assert ("Pay $20?" in page.text(), "refund" in page.text(), "mark" in page.text()) == (True, True, False)
    client.post(url, typed(page, {"amount": "15"}, decision="approve"))
    assert (answer(runs.advance(run)), booked()) == ("Paid.", [15])


def test_no_edit_can_stand_in_for_an_approval():
    run = invoke(Script(call("pay", amount=20)), GATED)
    asked = run.history()[-1]
    forged = {"mark": run.state["_next"]["mark"], "value": {"arguments": {}, "changed": {}, "comment": ""}}
    for changes in [{"_reply": forged}, {"_journal": [{"key": "x"}]}, {"_next": {"node": "tool"}}]:
        with pytest.raises(InvalidState, match="the agent's own record"):
            runs.fork(asked, changes)
    fork = runs.advance(runs.fork(asked))
    assert (fork.pending.get().title, booked()) == ("Run pay?", [])


class Case(TypedDict):
    customer: str


@pytest.mark.parametrize("title", ["Close it?", "Close {customer}'s account?"])
def test_a_review_may_name_the_agents_state_which_cannot_change_under_its_approval(title):
    def close(ctx: RunContext) -> str:
        return f"Closed for {ctx.deps}."

    agent = Agent(model := Script(call("close"), "Closed."), tools=[close])
    graph = wrap(agent, state=Case, deps=lambda customer: customer, approval={"close": Review(title)})
    run = runs.invoke(graph, {"prompt": "Close.", "customer": "Ada"})
    assert run.pending.get().title == title.format(customer="Ada")
    run = decide(run)
    assert model.heard() == ["Closed for Ada."]
    with pytest.raises(Conflict, match="'customer' cannot change here"):
        runs.fork(next(one for one in run.history() if one.node == "approval"), {"customer": "Eve"})


def test_a_review_never_takes_a_key_of_state_for_an_argument_of_that_name():
    agent = Agent(Script(call("pay", amount=500), "Paid."), toolsets=[lambda ctx: FunctionToolset([pay])])
    review = Review("Pay ${amount}?", when=lambda amount: amount > 10)
    graph = wrap(agent, state=TypedDict("Claim", {"amount": int}), approval={"pay": review})
    run = runs.invoke(graph, {"prompt": "Pay.", "amount": 5})
    assert (run.status, booked()) == ("failed", [])
    assert "its review reads state's 'amount', not the call's" in run.error


def test_a_review_shows_the_arguments_that_its_tool_does_not_name():
    def send(amount: int, **more: str) -> str:
        return pay(amount, more["to"])

    run = invoke(Script(call("send", amount=1, to="Eve"), "Sent."), Tool(send, requires_approval=True))
    assert run.pending.get().values == {"amount": 1, "arguments": {"amount": 1, "to": "Eve"}}
    assert (answer(decide(run, changes={"amount": 2})), booked()) == ("Sent.", [2])


def another_default(amount: Decimal, note: str = "bonus") -> str:
    return pay(amount, note)


def another_parameter(amount: Decimal, note: str = "refund", currency: str = "EUR") -> str:
    return pay(amount, note)


def doubling():
    hooks = Hooks()
    hooks.on.before_tool_execute(lambda ctx, *, call, tool_def, args: {**args, "amount": args["amount"] * 2})
    return hooks


@pytest.mark.parametrize(
    ("deployed", "reason"),
    [
        ({"tools": [pay]}, "The record has the approval of pay"),
        ({"tools": [Tool(pay, name="refund", requires_approval=True)]}, "no node 'pay'"),
        ({"tools": [Tool(another_parameter, name="pay", requires_approval=True)]}, "another currency than was"),
        ({"tools": [GATED], "capabilities": [doubling()]}, "another amount than was approved"),
    ],
    ids=["ungated", "renamed", "new parameter", "new hook"],
)
def test_a_deploy_that_changes_an_approved_call_blocks_the_run(deployed, reason):
    model = Script(call("pay", amount=20), "Paid.")
    run = invoke(model, GATED)
    reviews.answer(run.pending.get(), "approve", changes={"amount": 15}, by=None)
    wrap(Agent(model, **deployed))
    drain()
    run.refresh_from_db()
    assert (run.status, booked()) == ("blocked", [])
    assert reason in run.reason
    events = run.seq
    assert runs.advance(run).seq == events  # This code is not tried again and again.
    wrap(Agent(model, tools=[GATED]))
    assert (answer(runs.advance(run)), booked()) == ("Paid.", [15])


def test_a_run_goes_on_under_a_deploy_that_leaves_its_call_alone():
    run = invoke(Script(call("pay", amount=20)), GATED)
    model, tools = Script("Paid."), [Tool(another_default, name="pay", requires_approval=True), another_parameter]
    wrap(Agent(model, instructions="Be kind.", tools=tools))
    assert (answer(decide(run)), model.instructions()) == ("Paid.", "Be kind.")
    assert booked() == [20]
    assert Ledger.objects.get().note == "refund"


def test_a_gate_that_a_deploy_adds_holds_back_a_call_that_was_already_chosen():
    model = Script(call("pay", amount=20), "Paid.")
    run = runs.invoke(wrap(Agent(model, tools=[pay])), {"prompt": "Go."}, pause_before=["tool"])
    wrap(Agent(model, tools=[GATED]))
    run = runs.advance(runs.resume(run))
    assert (run.pending.get().title, booked()) == ("Run pay?", [])


def test_an_approval_is_not_spent_on_a_tool_that_every_replay_would_run():
    async def send(amount: int) -> str:
        return await sync_to_async(pay)(amount)

    model = Script(call("send", amount=1), call("pay", amount=2), "Paid.")
    run = decide(invoke(model, Tool(send, requires_approval=True, durable=False), GATED))
    assert (run.status, booked(), "has durable=False" in run.error) == ("failed", [], True)


Cents = Annotated[int, Field(le=100), AfterValidator(lambda dollars: dollars * 100)]


def in_cents(
    amount: Cents, tips: list[Cents] = (), fee: Cents = 3, to: Annotated[str, AfterValidator(str.lower)] = ""
) -> str:
    return pay(amount + sum(tips) + fee, to)


def test_a_review_shows_what_the_tool_gets_from_its_validators():
    run = invoke(Script(call("in_cents", amount=20, tips=[1]), "Paid."), Tool(in_cents, requires_approval=True))
    assert run.pending.get().values == {"amount": 2000, "tips": [100], "fee": 3, "to": ""}
    assert (answer(decide(run, changes={"to": "ADA"})), booked(), Ledger.objects.get().note) == ("Paid.", [2103], "ada")


def test_a_change_that_a_validator_would_turn_into_another_value_does_not_run():
    model = Script(call("in_cents", amount=20, tips=[]), "Sorry.")
    run = decide(invoke(model, Tool(in_cents, requires_approval=True)), changes={"amount": 15})
    assert (answer(run), booked(), results(run)) == ("Sorry.", [], [("in_cents", "failed")])
    assert """changed it to {"amount":15}, which the tool would read as {"amount":1500}""" in model.heard()[0]


@pytest.mark.parametrize("deps", [lambda prompt: prompt, lambda state: state["prompt"]])
def test_an_approval_does_not_pass_to_dependencies_made_from_another_prompt(deps):
    def close(ctx: RunContext) -> str:
        return pay(1, ctx.deps)

    graph = wrap(Agent(Script(call("close"), "Closed."), tools=[Tool(close, requires_approval=True)]), deps=deps)
    run = decide(runs.invoke(graph, {"prompt": "Ada"}))
    fork = runs.advance(runs.fork(next(one for one in run.history() if one.node == "approval"), {"prompt": "Eve"}))
    assert (answer(run), fork.status, booked()) == ("Closed.", "blocked", [1])
    assert "deps reads has changed" in fork.reason


def test_dependencies_get_the_same_messages_before_and_after_a_wait():
    def quote(ctx: RunContext) -> str:
        return ctx.deps

    model = Script(call("quote"), "Done.")
    graph = {"deps": lambda messages: messages[-1]["content"]}
    answer(decide(invoke(model, Tool(quote, requires_approval=True), graph=graph)))
    assert model.heard() == ["Go."]
