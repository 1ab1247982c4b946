"""An `Agent` hears of each call that committed, wherever its turn was cut short."""

import pytest
from pydantic_ai.messages import ToolCallPart

from agentflow import Review, register, runs
from agentflow.agents import Agent, Tool
from agentflow.testing import drain
from tests.agents.scripts import Script, call, invoke

pytestmark = pytest.mark.usefixtures("db")


def refund(order: int) -> str:
    return f"Refunded {order}."


GATED = Tool(refund, name="large_refund", approval=Review("Refund?"))


def chat(model, *tools):
    agent = register(Agent("assistant", model, tools=tools, release=False))
    return lambda prompt, **more: runs.invoke(agent, {"prompt": prompt}, thread="chat", if_busy="replace", **more)


def results(run):
    return [message["content"] for message in run.state["messages"] if message["role"] == "tool"]


def test_a_call_is_remembered_while_its_sibling_still_waits():
    say = chat(Script([call("refund", order=1), call("large_refund", order=2)], "Fine."), refund, GATED)
    assert say("Refund both.").status == "waiting"
    assert results(say("Never mind.")) == ["Refunded 1.", "This call did not run."]


def test_a_call_is_remembered_before_its_result_is_reported():
    say = chat(Script(call("refund", order=1), "Fine."), refund)
    assert say("Refund 1.", pause_before=["refund_result"]).status == "waiting"
    assert results(say("Well?")) == ["Refunded 1."]


def test_a_call_that_never_began_does_not_take_an_earlier_ones_result():
    same_id = [ToolCallPart("refund", {"order": order}, "call0") for order in (1, 2)]
    say = chat(Script(*same_id, "Fine."), refund)
    runs.advance(runs.resume(say("Refund both.", pause_before=["check"])))
    assert results(say("Well?")) == ["Refunded 1.", "This call did not run."]


def test_a_call_in_doubt_is_remembered_as_such():
    def pay() -> None:
        raise TimeoutError

    say = chat(Script(call("pay"), "Fine."), Tool(pay, atomic=False))
    assert say("Pay.").status == "failed"
    assert results(say("Well?")) == ["This call did not finish, and may have acted."]


def test_a_call_that_was_undone_is_remembered_as_such():
    model = Script(call("refund", order=1), ValueError(), "Fine.")
    say = chat(model, Tool(refund, undo=lambda order: None))
    runs.cancel(say("Refund 1."))
    drain()
    say("Well?")
    assert 'have since been undone: refund({"order": 1})' in model.heard()[-2]


def test_a_forks_calls_are_remembered_and_those_that_it_shares_only_once():
    model = Script(call("refund", order=1), ValueError(), call("refund", order=2), ValueError(), "Fine.")
    say = chat(model, refund)
    runs.advance(runs.fork(say("Refund.").head))
    assert results(say("Well?")) == ["Refunded 1.", "Refunded 2."]


def test_the_calls_of_a_sub_agent_that_was_cancelled_are_remembered():
    clerk = Agent("clerk", Script(call("refund", order=1), call("large_refund", order=2)), tools=[refund, GATED])
    say = chat(Script(call("clerk", prompt="Both."), "Fine."), clerk)
    assert say("Refund both.").status == "waiting"
    [result] = results(say("Well?"))
    assert result.endswith('calls:\n- refund({"order": 1}): Refunded 1.')


def test_a_supervisor_hears_what_a_sub_agent_did_before_it_failed():
    clerk = Agent("clerk", Script(call("refund", order=1), ValueError()), tools=[refund])
    [result] = results(invoke(Script(call("clerk", prompt="Refund 1."), "Fine."), tools=[clerk]))
    assert result.endswith('calls:\n- refund({"order": 1}): Refunded 1.')
