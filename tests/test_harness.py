"""The fixtures that the rest of the suite trusts."""

import pytest
from django.db import connection
from django_q.tasks import async_task

from tests.bank.models import Ledger
from tests.support.databases import chosen_vendor, postgres_database
from tests.support.waiting import wait_until


def write_entry(key):
    Ledger.objects.create(key=key)


def test_the_suite_is_on_the_chosen_database(db):
    assert connection.vendor.startswith(chosen_vendor())


def test_a_cluster_works_on_the_test_database_after_being_killed(qcluster):
    qcluster().restart()
    async_task("tests.test_harness.write_entry", "from a worker", save=False)
    assert wait_until(Ledger.objects.first).key == "from a worker"


@pytest.mark.postgres
def test_the_throwaway_server_keeps_its_data_through_a_crash(postgres_server):
    import psycopg

    with postgres_database(postgres_server.url) as url:
        with psycopg.connect(url) as session:
            session.execute("CREATE TABLE kept AS SELECT 7 AS number")
        postgres_server.restart("immediate")
        connection.close()
        with psycopg.connect(url) as session:
            assert session.execute("SELECT number FROM kept").fetchall() == [(7,)]
