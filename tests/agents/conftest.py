import pytest

from agentflow import register
from agentflow.agents import Agent, from_pydantic
from tests.agents.openai_server import OpenAIServer
from tests.agents.store.data import fill


@pytest.fixture
def store(db, settings):
    settings.TIME_ZONE = "UTC"
    fill()


@pytest.fixture
def server(monkeypatch):
    """Every "openai-chat:..." model reaches this server, also from a cluster."""
    with OpenAIServer() as running:
        monkeypatch.setenv("OPENAI_BASE_URL", running.url)
        monkeypatch.setenv("OPENAI_API_KEY", "test")
        yield running


@pytest.fixture(params=["own", "wrapped"])
def make_agent(request, db):
    """`make_agent(model, tools=[...], **options)` registers an `Agent`, and then one that `from_pydantic` wraps."""

    def make_agent(model, tools=(), **options):
        if request.param == "own":
            return register(Agent("assistant", model, tools=tools, **options))
        import pydantic_ai  # It takes seconds, and this file is loaded for every run of the suite.

        agent = pydantic_ai.Agent(model, name="assistant", tools=tools, retries=3, defer_model_check=True)
        return register(from_pydantic(agent, **options))

    return make_agent
