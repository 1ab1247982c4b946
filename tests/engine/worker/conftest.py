"""A cluster takes seconds to start, so each module here shares one, and the tables are emptied once, after it."""

from contextlib import ExitStack, suppress

import pytest
from django.core.management import call_command
from django.db import connection

from agentflow import Conflict, runs
from tests.engine.worker.probe import Probe
from tests.support.cluster import Cluster


@pytest.fixture(scope="module")
def start_cluster(django_db_setup, django_db_blocker, database_url):
    """Like `qcluster`, for a whole module. Its tests must not use `db` or `transactional_db`."""
    with django_db_blocker.unblock():
        with ExitStack() as stack:

            def start(**overrides):
                cluster = stack.enter_context(Cluster(database_url, **overrides))
                start.clusters.append(cluster)
                return cluster

            start.clusters = []
            yield start
        call_command("flush", interactive=False, verbosity=0)
        connection.close()


@pytest.fixture
def probe(tmp_path, start_cluster):
    """Afterwards, whatever the test left running is let go and cancelled, so that it cannot upset the next."""
    probe = Probe(str(tmp_path))
    seen = {cluster: len(cluster.output()) for cluster in start_cluster.clusters}
    yield probe
    probe.open()
    for cluster in start_cluster.clusters:
        print(cluster.output()[seen.get(cluster, 0) :])  # pytest shows it when the test has failed
    for run in runs.incomplete():
        with suppress(Conflict):
            runs.cancel(run)
