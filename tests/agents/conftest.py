import pytest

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
