"""The tests of `Agent` that hold for a wrapped agent too: against each provider's client, and of its memory."""


import pydantic_ai
import pytest

from agentflow import register
from agentflow.agents import from_pydantic
from tests.agents.test_any_agent import *  # noqa: F403
from tests.agents.test_providers import *  # noqa: F403
from tests.agents.test_providers import stopping


@pytest.fixture
def make_agent(db):
    def make(model, name="assistant", tools=(), **options):
        agent = pydantic_ai.Agent(model, name=name, tools=tools, defer_model_check=True)
        return register(from_pydantic(agent, **options))

    return make


@stopping(chat="length", responses="max_output_tokens", anthropic="max_tokens", google="MAX_TOKENS")
def test_a_reply_at_the_length_limit_runs_no_call_and_is_no_answer(provider, stop, say, refunds):
    """In place of `Agent`'s: pydantic-ai takes text that was cut off as the answer, and that stays."""
    provider.will(provider.reply(("refund", {}), stop=stop), provider.reply("It is 12", stop=stop))
    run = say()
    assert (run.error, refunds) == ("", [])
    assert run.state["messages"][-1]["cut_off"]
