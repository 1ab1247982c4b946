import pytest

from agentflow import register
from agentflow.agents import Agent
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


@pytest.fixture
def make_agent(db):
    """`make_agent(model, tools=[...], **options)` registers an agent."""
    return lambda model, name="assistant", **options: register(Agent(name, model, **options))
