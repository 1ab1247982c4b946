"""What a step's code can and cannot do to its caller, to later steps, and to the engine's own hooks."""

import asyncio
import decimal
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connection, transaction
from django.utils import timezone, translation

from agentflow import runs, signals
from agentflow.testing import drain
from tests.support.kit import flow, fresh, node


def surroundings():
    return translation.get_language(), timezone.get_current_timezone_name(), decimal.getcontext().prec


def test_each_attempt_starts_from_the_defaults_and_leaves_its_callers_alone(db):
    seen, defaults = [], surroundings()

    def travel():
        seen.append(surroundings())
        translation.activate("fr")
        timezone.activate("Asia/Tokyo")
        decimal.getcontext().prec = 2

    with translation.override("de"), timezone.override("Europe/Berlin"):
        runs.invoke(flow(travel, node("again", travel)))
        assert surroundings() == ("de", "Europe/Berlin", defaults[2])
    assert seen == [defaults, defaults]


@pytest.mark.parametrize("error", [ValueError, SystemExit])
def test_run_finished_is_sent_though_the_last_steps_hook_raises(transactional_db, error):
    heard = []

    def fail():
        raise error

    def last():
        transaction.on_commit(fail)
        transaction.on_commit(lambda: heard.append("the next hook"))

    def receiver(run, **_):
        heard.append(run.status)

    signals.run_finished.connect(receiver)
    try:
        assert runs.invoke(flow(last)).status == "completed"
    finally:
        signals.run_finished.disconnect(receiver)
    assert heard == ["the next hook", "completed"]


class KeepAlive(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        body = str(self.client_address[1]).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def test_a_module_level_client_keeps_its_connection_across_async_steps(db):
    with ThreadingHTTPServer(("127.0.0.1", 0), KeepAlive) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        client = httpx.AsyncClient(base_url=f"http://127.0.0.1:{server.server_port}", trust_env=False)

        async def call():
            return {"text": (await client.get("/")).text}

        graph = flow(call)
        finished = [runs.invoke(graph) for _ in range(4)]
        runs.invoke(flow(node("close", lambda: client.aclose())))
        server.shutdown()
    assert [run.status for run in finished] == ["completed"] * 4
    assert len({run.state["text"] for run in finished}) == 1


def test_under_an_asgi_server_an_invoked_step_runs_on_that_servers_loop(db):
    loops = []

    async def step():
        loops.append(asyncio.get_running_loop())

    async def view():
        await step()
        await sync_to_async(runs.invoke)(flow(step))

    async_to_sync(view)()
    assert len(loops) == 2 and loops[0] is loops[1]


def test_the_tasks_of_a_failed_async_step_are_cancelled_before_it_is_recorded(db):
    outcomes = []

    async def pay():
        try:
            await asyncio.sleep(600)
        except asyncio.CancelledError:
            outcomes.append("cancelled")
            raise

    async def fail():
        raise ValueError

    async def both():
        await asyncio.gather(pay(), fail())

    assert (runs.invoke(flow(both)).status, outcomes) == ("failed", ["cancelled"])


@pytest.mark.postgres
@pytest.mark.parametrize(("atomic", "status"), [(True, "queued"), (False, "failed")])
def test_a_step_that_keeps_losing_is_repeated_freely_only_if_it_rolls_back(transactional_db, atomic, status):
    def lose():
        connection.cursor().execute("DO $$ BEGIN RAISE serialization_failure; END $$")

    run = runs.invoke(flow(node("lose", lose, atomic=atomic)))
    for _ in range(2):
        drain(advance=60)
    assert fresh(run).status == status
