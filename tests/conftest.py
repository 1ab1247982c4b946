"""Fixtures for the whole suite. tests/README.md explains them."""

import gc
import os
import signal
from contextlib import ExitStack

import pytest
from django.core.management import call_command
from django.db import connections

from agentflow.graph.registry import GRAPHS
from project.database import database_from_url
from tests.support import matrix
from tests.support.browser import chromium, find_chromium
from tests.support.cluster import Cluster
from tests.support.databases import chosen_setup, chosen_vendor, given_server_url, postgres_database, sqlite_database
from tests.support.pgbouncer import PgBouncer, find_pgbouncer
from tests.support.postgres import PostgresServer, find_programs

# A developer may lack a program. CI may not, or a green run would hide a suite that never ran.
IN_CI = os.environ.get("CI") == "true"


def pytest_addoption(parser):
    parser.addoption("--release", action="store_true", help="also build, install and try the package")
    parser.addoption("--short", action="store_true", help="leave out what the short matrix runs on another database")


def interrupt_once(*_):
    signal.signal(signal.SIGTERM, lambda *_: None)  # a second one would cut the cleaning up short
    raise KeyboardInterrupt


def pytest_configure(config):
    if config.getoption("short"):
        os.environ["TEST_SHORT"] = "1"
    # As for Ctrl-C, the fixtures then stop their servers and clusters, which a signal to pytest does not reach.
    signal.signal(signal.SIGTERM, interrupt_once)
    if chosen_setup() not in (installed := matrix.installed_setups()):
        reason = "Skipping PostgreSQL: DATABASE_URL names no server, and initdb was not found."
        if "postgres" in installed:
            reason = "Skipping PgBouncer: pgbouncer was not found."
        pytest.exit(reason, returncode=1 if IN_CI else pytest.ExitCode.NO_TESTS_COLLECTED)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Database: {chosen_setup()}")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What collecting imports lives to the end, so the garbage collector need not walk it, then or later."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_ignore_collect(collection_path, config):
    """Saves importing the whole suite for the few modules that run behind PgBouncer."""
    if chosen_setup() == "pgbouncer" and collection_path.is_file():
        return not collection_path.relative_to(config.rootpath).as_posix().startswith(matrix.POOLED) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    installed = matrix.installed_setups()

    def is_wanted(item):
        marks = {mark.name for mark in item.iter_markers()}
        if "release" in marks and not config.getoption("release"):
            return False
        if config.getoption("short"):
            return chosen_setup() in matrix.short_setups(item.nodeid, marks, installed)
        return chosen_setup() in matrix.full_setups(item.nodeid, marks)

    kept, dropped = [], []
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker("browser")
        (kept if is_wanted(item) else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    # After pytest-django's own sorting, which puts the tests that commit, and so the slow ones, last.
    if hasattr(session.config, "workerinput"):
        session.items.sort(key=lambda item: matrix.rank(item.nodeid))


def missing(what):
    (pytest.fail if IN_CI else pytest.skip)(f"{what} was not found")


@pytest.fixture(scope="session")
def postgres_server():
    """A throwaway server, which tests may restart. The suite's database is on it unless DATABASE_URL is set."""
    if not find_programs():
        missing("PostgreSQL's initdb")
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def new_database(request):
    """`with new_database() as url`: an empty database of the suite's vendor."""
    if chosen_vendor() == "sqlite":
        return sqlite_database
    server_url = given_server_url() or request.getfixturevalue("postgres_server").url
    return lambda: postgres_database(server_url)


@pytest.fixture(scope="session")
def pgbouncer(request):
    """A pool in transaction mode, in front of the suite's PostgreSQL server."""
    if not find_pgbouncer():
        missing("pgbouncer")
    with PgBouncer(given_server_url() or request.getfixturevalue("postgres_server").url) as pool:
        yield pool


@pytest.fixture(scope="session")
def for_other_processes(request):
    """Turns a database's URL into the one that clusters and servers get: PgBouncer's, if the suite is behind it."""
    return request.getfixturevalue("pgbouncer").url_for if chosen_setup() == "pgbouncer" else lambda url: url


@pytest.fixture(scope="session")
def direct_database_url(new_database):
    with new_database() as url:
        yield url


@pytest.fixture(scope="session")
def database_url(direct_database_url, for_other_processes):
    return for_other_processes(direct_database_url)


@pytest.fixture(scope="session")
def django_db_setup(direct_database_url, django_test_environment, django_db_blocker):
    # Every thread's connection shares this one dictionary.
    connections["default"].settings_dict.update(database_from_url(direct_database_url))
    with django_db_blocker.unblock():
        call_command("migrate", run_syncdb=True, verbosity=0)
    yield
    with django_db_blocker.unblock():
        connections.close_all()


@pytest.fixture(autouse=True)
def restore_graph_registry():
    before = dict(GRAPHS)
    yield
    GRAPHS.clear()
    GRAPHS.update(before)


@pytest.fixture
def qcluster(transactional_db, database_url):
    """`qcluster(flows=[...], agentflow={...}, q_cluster={...}, env={...})` starts a real cluster and returns it."""
    with ExitStack() as stack:

        def start(**overrides):
            cluster = stack.enter_context(Cluster(database_url, **overrides))
            stack.callback(lambda: print(cluster.output()))  # pytest shows it when the test has failed
            return cluster

        yield start


@pytest.fixture(scope="module")
def browser():
    # Playwright keeps an event loop running in this thread, which would upset the async steps of later modules.
    if not find_chromium():
        missing("Chromium")
    with pytest.MonkeyPatch.context() as patch, chromium() as browser:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "true")
        yield browser


@pytest.fixture
def page(browser):
    """A page with no cookies. An uncaught JavaScript error fails the test."""
    errors = []
    with browser.new_context() as context:
        context.on("weberror", lambda event: errors.append(event.error))
        yield context.new_page()
    assert not errors
