"""Limits on an agent's model calls, and on its tools."""

import pytest

from agentflow import InvalidGraph, Limit, register, runs
from agentflow.agents import Agent, OrmRetriever, Skill, Tool
from agentflow.testing import drain
from tests.agents.scripts import Script, call, invoke
from tests.agents.store.data import SOURCES
from tests.support.factories import UserFactory
from tests.support.kit import fresh

pytestmark = pytest.mark.usefixtures("db")
HOURLY = Limit("provider", rate=1, per=3600)
HELPERS = {
    "skill": lambda model: (Skill("helper", "Helps.", "Help.", model=model), {"prompt": "Help."}),
    "retriever": lambda model: (OrmRetriever(SOURCES, model=model), {"question": "How many?"}),
    "agent": lambda model: (Agent("helper", model), {"prompt": "Help."}),
}


def text(number: str) -> str:
    return f"Sent to {number.lower()[0]}."


def test_an_agents_limits_count_its_model_calls_and_not_its_tools():
    model = Script([call("text", number="1"), call("text", number="2")], "Done")
    run = invoke(model, tools=[text], limits=[HOURLY])
    assert (run.status, run.reason) == ("queued", "Waiting for the limit provider (1 in 3600 s)")
    assert (len(model.requests), len(run.state["messages"])) == (1, 4)
    drain(advance=3600)
    assert fresh(run).state["answer"] == "Done"


def test_a_tools_limit_is_keyed_by_its_parameters():
    model = Script([call("text", number=number) for number in "112"], "Done")
    run = invoke(model, tools=[Tool(text, limits=[Limit("sms", rate=1, per=60, key=lambda number: number)])])
    assert sorted(run.children.values_list("status", flat=True)) == ["completed", "completed", "running"]
    drain(advance=60)
    assert model.heard() == ["Sent to 1.", "Sent to 1.", "Sent to 2."]


def test_a_tools_key_that_raises_on_the_models_arguments_does_not_run_it():
    sent = []
    limit = Limit("sms", concurrency=1, key=lambda number: number[0])
    model = Script(call("text", number=""), "Sorry")
    run = invoke(model, tools=[Tool(lambda number: sent.append(number), name="text", limits=[limit])])
    assert (run.status, "IndexError" in run.error, sent) == ("failed", True, [])


@pytest.mark.parametrize(("kind", "calls"), [("skill", 0), ("retriever", 0), ("agent", 1)])
def test_skills_and_retrievers_share_their_agents_limits_and_a_sub_agent_has_its_own(kind, calls):
    helper, arguments = HELPERS[kind](inner := Script("Helped"))
    outer = Script(call("helper", **arguments))
    invoke(outer, tools=[Tool(helper, name="helper")], limits=[HOURLY], by=UserFactory())
    assert (len(inner.requests), runs.incomplete().get().error) == (calls, "")


@pytest.mark.parametrize("kind", HELPERS)
def test_a_helpers_limits_as_a_tool_count_its_model_calls(kind):
    reply = call("cannot_answer", reason="No.") if kind == "retriever" else "Helped"
    helper, arguments = HELPERS[kind](inner := Script(reply, reply))
    outer = Script([call("helper", **arguments), call("helper", **arguments)], "Done")
    run = invoke(outer, tools=[Tool(helper, name="helper", limits=[HOURLY])], by=UserFactory())
    assert len(inner.requests) == 1
    drain(advance=3600)
    assert (len(inner.requests), fresh(run).status) == (2, "completed")


def test_an_agents_limits_are_checked():
    with pytest.raises(InvalidGraph, match=r"list of Limit.*not 'provider'"):
        register(Agent("assistant", limits="provider"))
