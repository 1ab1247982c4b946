"""An agent's dependencies may be secret. What its model says or hears cannot be."""

from typing import TypedDict

import pydantic_ai
import pytest

from agentflow import InvalidGraph, Review, Secret, register, runs
from agentflow.agents import Agent
from tests.agents.scripts import Script, call
from tests.agents.wrapped.helpers import answer, wrap
from tests.secret_state.helpers import IBAN, tables_with
from tests.support.kit import decide

pytestmark = pytest.mark.sqlite


class Customer(TypedDict):
    iban: Secret[str]


def test_a_tool_and_its_reviewer_get_a_secret_that_the_model_never_hears():
    paid = []

    def refund(ctx: pydantic_ai.RunContext) -> str:
        paid.append(ctx.deps)
        return "Refunded."

    agent = pydantic_ai.Agent(Script(call("refund"), "Done."), tools=[refund])
    graph = wrap(agent, state=Customer, deps=lambda iban: iban, approval={"refund": Review("Refund?", show=["iban"])})
    run = runs.invoke(graph, {"prompt": "Refund me.", "iban": IBAN})
    assert run.pending.get().values == {"iban": IBAN}
    assert (answer(decide(run)), paid) == ("Done.", [IBAN])
    assert not tables_with()


def pay(iban: Secret[str]) -> str:
    """The model would write it into the conversation."""
    return iban


@pytest.mark.parametrize("options", [{"tools": [pay]}, {"output": Secret[str]}])
def test_what_the_model_writes_cannot_be_secret(options):
    with pytest.raises(InvalidGraph, match="goes around the whole type of a state key"):
        register(Agent("clerk", Script("Hello"), **options))


def test_a_pydantic_ai_tool_cannot_take_a_secret_from_the_model():
    with pytest.raises(InvalidGraph, match="goes around the whole type of a state key"):
        pydantic_ai.Agent(Script("Hello"), tools=[pay])
