"""Waking workers leaves the caller alone."""

import socket
import threading

import pytest
from django.db import connections, transaction
from django_q.conf import Conf
from django_q.models import OrmQ

from agentflow import runs
from agentflow.engine.queue import broker
from tests.bank.models import Account
from tests.support.factories import AccountFactory
from tests.support.kit import flow

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def every_start_sends(monkeypatch):
    monkeypatch.setattr(broker, "WINDOW", 0)


@pytest.fixture
def other():
    """A second alias, on the same kind of database."""
    connections["other"] = connection = connections["default"].copy("other")
    if connection.vendor == "sqlite":
        connection.settings_dict["NAME"] += "-other"
    yield connection
    connection.close()
    del connections["other"]


def test_a_transaction_on_another_alias_survives_a_start(other):
    other.cursor().execute("CREATE TEMPORARY TABLE kept (n integer)")
    with transaction.atomic(using="other"):
        other.cursor().execute("INSERT INTO kept VALUES (1)")
        runs.start(flow("a"))

    with other.cursor() as cursor:
        cursor.execute("SELECT n FROM kept")
        assert cursor.fetchall() == [(1,)]
    assert OrmQ.objects.count() == 1


def test_an_open_iterator_survives_starts(monkeypatch):
    AccountFactory.create_batch(5)
    graph = flow("a")
    monkeypatch.setattr(connections["default"], "close_at", 0)  # as with CONN_MAX_AGE=0
    assert len([runs.start(graph) for _ in Account.objects.iterator(chunk_size=1)]) == OrmQ.objects.count() == 5


def test_a_start_returns_while_redis_is_still_silent(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(Conf, "ORM", None)
        monkeypatch.setattr(Conf, "REDIS", f"redis://127.0.0.1:{silent.getsockname()[1]}?socket_timeout=60")
        assert runs.start(flow("a")).status == "queued"

        silent.settimeout(30)
        with silent.accept()[0]:
            [courier] = [one for one in threading.enumerate() if one.name == "agentflow-broker"]
    courier.join(90)


@pytest.mark.parametrize(("serving", "queue"), [("main", ""), ("gpu", "gpu")])
def test_cluster_name_names_the_default_queue_in_every_process(settings, monkeypatch, serving, queue):
    settings.Q_CLUSTER = {**settings.Q_CLUSTER, "cluster_name": "main"}
    monkeypatch.setenv("Q_CLUSTER_NAME", serving)
    monkeypatch.setattr(Conf, "CLUSTER_NAME", serving)

    runs.start(flow("a"))
    assert (broker.own_queue(), OrmQ.objects.get().key) == (queue, "main")
