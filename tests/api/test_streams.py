"""Server-sent events, in this process. test_servers.py has them over real sockets."""

from itertools import islice

import pytest
from asgiref.sync import async_to_sync
from django.db import OperationalError, connection
from django.test import AsyncClient

from agentflow import reviews, runs
from agentflow.api import streams
from agentflow.models import Run
from agentflow.models.event import read_events
from agentflow.streaming import poller
from agentflow.testing import drain
from tests.api import flows
from tests.api.helpers import ROOT, waiting_payment
from tests.api.servers import events, frames
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db
with_poller = pytest.mark.django_db(transaction=True)


def log(run):
    return f"runs/{run.pk}/events/"


def seqs(chunks):
    return [event["seq"] for event in events(chunks)]


def test_a_stream_has_the_same_events_as_the_pages(api):
    run = runs.invoke(flows.countdown, {"n": 120})
    assert list(events(api.stream(log(run)))) == api.all(log(run))


def test_one_poll_serves_many_streams_each_from_its_own_place(api, django_assert_num_queries):
    long, fan = runs.invoke(flows.countdown, {"n": 120}), runs.invoke(flows.fan, {"items": [1, 2]})
    places = [*((long, after) for after in range(long.seq + 3)), (fan, 0), (fan, 3), (waiting_payment(), 1)]
    watches = [poller.Watch(run, after) for run, after in places]
    with django_assert_num_queries(3):
        poller.poll(watches)
    for watch in watches:
        wanted, position, at_rest = read_events(watch.run, watch.after, poller.BATCH)
        batch = watch.batch.result(0)
        assert [event.seq for event in batch.events] == [event.seq for event in wanted]
        assert batch[1:] == (position, at_rest)


def test_a_childs_stream_leaves_out_its_siblings(api):
    child = runs.invoke(flows.fan, {"items": [1, 2]}).children.get(position=1)
    assert {event["run"] for event in events(api.stream(log(child)))} == {str(child.pk)}


def test_last_event_id_overrides_after(api):
    run = runs.invoke(flows.countdown, {"n": 5})
    assert seqs(api.stream(f"{log(run)}?after=2")) == list(range(3, run.seq + 1))
    assert seqs(api.stream(f"{log(run)}?after=2", **{"Last-Event-ID": " 5 "})) == list(range(6, run.seq + 1))


def test_a_client_that_has_all_of_an_ended_run_is_told_to_stop(api):
    run = runs.invoke(flows.countdown, {"n": 1})
    assert api.stream(f"{log(run)}?after={run.seq}").status_code == 204


def test_a_stream_follows_a_run_inside_a_tests_transaction(api):
    run = runs.start(flows.countdown, {"n": 2})
    followed = events(api.stream(log(run)))
    first = next(followed)
    drain()
    assert [first, *followed] == api.all(log(run))


def test_an_asgi_stream_follows_a_run_inside_a_tests_transaction(api):
    run, client = runs.start(flows.countdown, {"n": 2}), AsyncClient()
    client.force_login(api.user)
    response = async_to_sync(client.get)(ROOT + log(run), headers={"Accept": "text/event-stream"})
    drain()

    async def read():
        return [chunk async for chunk in response.streaming_content]

    assert list(events(async_to_sync(read)())) == api.all(log(run))


@with_poller
def test_a_stream_on_a_waiting_run_stays_open_for_the_answer(api, monkeypatch):
    monkeypatch.setattr("agentflow.streaming.stream.KEEP_ALIVE", 0.15)
    run = waiting_payment()
    followed = frames(api.stream(f"{log(run)}?after={run.seq}"))
    assert list(islice(followed, 3)) == [{"retry": "500"}, {"": "keep-alive"}, {"": "keep-alive"}]
    assert connection.connection is None
    reviews.answer(run.pending.get(), by=None)
    drain()
    kinds = [frame["event"] for frame in followed if "event" in frame]
    assert (kinds[0], kinds[-1]) == ("answered", "completed")


@with_poller
def test_a_quiet_stream_ends_and_leaves_no_thread(api, monkeypatch):
    monkeypatch.setattr(streams, "WSGI_DURATION", 0.2)
    assert seqs(api.stream(log(runs.start(flows.chat)))) == [1]
    wait_until(lambda: poller.poller._thread is None)


@with_poller
def test_a_stream_ends_when_its_run_is_pruned(api, monkeypatch):
    monkeypatch.setattr("agentflow.streaming.stream.KEEP_ALIVE", 10)
    stream = api.stream(log(runs.start(flows.chat)))
    Run.objects.all().delete()
    assert len(list(stream)) == 2


@with_poller
def test_a_failed_poll_ends_its_streams_and_later_ones_work(api, monkeypatch, caplog):
    def lose_connection(watches):
        raise OperationalError

    run = runs.start(flows.countdown, {"n": 1})
    stream = api.stream(log(run))
    with monkeypatch.context() as patch:
        patch.setattr(poller, "poll", lose_connection)
        assert len(list(stream)) == 2
    assert "Could not poll" in caplog.text
    again = api.stream(log(run), **{"Last-Event-ID": "1"})
    drain()
    assert seqs(again) == [2, 3]
