from contextlib import ExitStack

import pytest

from tests.api.helpers import EVERY_PERMISSION, Api
from tests.api.servers import Server
from tests.support.factories import UserFactory


@pytest.fixture
def api(db):
    """A manager with every permission."""
    return Api(UserFactory(username="alice", permissions=EVERY_PERMISSION, groups=["managers"]))


@pytest.fixture
def scoped(settings):
    settings.AGENTFLOW = {"VISIBLE_RUNS": "tests.api.helpers.hide_by_thread"}


@pytest.fixture(scope="module")
def running_servers(django_db_setup, database_url):
    started = {}
    with ExitStack() as stack:

        def running(name):
            if name not in started:
                started[name] = stack.enter_context(Server(name, database_url))
            return started[name]

        yield running


@pytest.fixture(params=["gunicorn", "uvicorn"])
def server(request, running_servers, transactional_db):
    """A real server, with the settings of tests/api/host.py. Anything that it logs as an error fails the test."""
    running = running_servers(request.param)
    before = len(running.output())
    yield running
    assert "Traceback" not in (logged := running.output()[before:]), logged
