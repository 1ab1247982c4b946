"""The API under gunicorn and uvicorn, behind GZipMiddleware, with ATOMIC_REQUESTS and unfriendly DRF defaults."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import datetime

import pytest
import requests
from django.db import connection

from agentflow import runs
from agentflow.models import Run
from tests.api import flows
from tests.api.helpers import every_row, waiting_payment
from tests.api.servers import events
from tests.support.factories import PASSWORD, AccountFactory, UserFactory
from tests.support.waiting import wait_for_status, wait_until


def call(server, user, path, body=None, **options):
    auth = (user.username, PASSWORD) if user else None
    method = "GET" if body is None else "POST"
    return requests.request(method, f"{server.api}/{path}", json=body, auth=auth, timeout=60, **options)


def follow(server, user, run, last=0):
    headers = {"Accept": "text/event-stream", "Accept-Encoding": "gzip", "Last-Event-ID": str(last)}
    return call(server, user, f"runs/{run.pk}/events/", headers=headers, stream=True)


def up_to(response, number):
    for event in events(response.iter_content(None)):
        yield event
        if event["data"] == {"number": number}:
            return


def test_a_client_drops_a_live_stream_and_gets_each_event_once(server, qcluster):
    qcluster(flows=[flows])
    reader, run, seen = UserFactory(permissions=["view_run"]), runs.start(flows.talk), []
    # The step cannot end before its next cue, so whatever arrives here was not buffered.
    for cue, number in enumerate([1, 5]):
        with follow(server, reader, run, seen[-1]["seq"] if seen else 0) as response:
            AccountFactory(name=f"{run.pk} {cue}")
            seen += up_to(response, number)
        assert seen[-1]["data"] == {"number": number}
    AccountFactory(name=f"{run.pk} 2")
    wait_for_status(run, "completed")
    seen += events(follow(server, reader, run, seen[-1]["seq"]).iter_content(None))
    assert [event["seq"] for event in seen] == list(range(1, run.seq + 1))
    assert [event["data"]["number"] for event in seen if event["kind"] == "custom"] == list(range(9))
    assert follow(server, reader, run, run.seq).status_code == 204


@pytest.mark.postgres
def test_open_streams_hold_no_connections(server):
    def sessions():
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database() AND backend_start > %s",
                [run.created_at],
            )
            return cursor.fetchone()[0]

    reader, run = UserFactory(permissions=["view_run"]), runs.start(flows.chat)
    with ExitStack() as stack:
        streams = [events(stack.enter_context(follow(server, reader, run)).iter_content(None)) for _ in range(6)]
        assert [next(stream)["seq"] for stream in streams] == [1] * 6
        wait_until(lambda: sessions() == 0, timeout=15)
        runs.cancel(run)
        assert [list(stream)[-1]["kind"] for stream in streams] == ["cancelled"] * 6


def test_only_the_hosts_authentication_applies(server):
    run, _ = waiting_payment(), waiting_payment()
    anonymous = call(server, None, "runs/")
    assert (anonymous.status_code, anonymous.json()["code"]) == (401, "not_authenticated")
    assert anonymous.headers["WWW-Authenticate"].startswith("Basic")
    assert call(server, UserFactory(is_staff=True), "runs/").status_code == 403
    page = call(
        server, UserFactory(permissions=["view_run"]), "runs/?version=v1", headers={"Accept": "text/html"}
    ).json()
    assert set(page) == {"next", "previous", "results"}
    assert datetime.fromisoformat(page["results"][1]["created_at"]) == run.created_at


def test_a_refused_request_commits_nothing(server):
    clerk = UserFactory(permissions=["add_run", "fork_run"])
    run, before = waiting_payment(thread="t"), every_row()
    assert call(server, clerk, "runs/", {"graph": run.graph, "thread": "t", "if_busy": "enqueue"}).status_code == 403
    assert call(server, clerk, f"checkpoints/{run.head_id}/fork/", {"changes": {"account": 0}}).status_code == 400
    url, auth = f"{server.api}/checkpoints/{run.head_id}/fork/", (clerk.username, PASSWORD)
    chunks = iter([b'{"changes": {"amount": "1"}}'])
    assert requests.post(url, chunks, auth=auth, headers={"Content-Type": "application/json"}).status_code == 411
    assert every_row() == before


def test_of_strangers_who_race_for_a_thread_only_one_gets_it(server):
    clerks = UserFactory.create_batch(4, permissions=["add_run"])
    with ThreadPoolExecutor(4) as pool:
        for thread in "abcde":
            body = {"graph": "api_chat", "thread": thread, "if_busy": "enqueue"}
            calls = [pool.submit(call, server, clerk, "runs/", body) for clerk in clerks]
            assert sorted(one.result().status_code for one in calls) == [201, 403, 403, 403]
    assert Run.objects.count() == 5


def test_of_answers_that_race_only_one_wins(server):
    managers, pending = UserFactory.create_batch(4, groups=["managers"]), waiting_payment().pending.get()
    with ThreadPoolExecutor(4) as pool:
        path, body = f"pending/{pending.pk}/answer/", {"decision": "approve"}
        statuses = pool.map(lambda manager: call(server, manager, path, body).status_code, managers)
    assert sorted(statuses) == [200, 409, 409, 409]
