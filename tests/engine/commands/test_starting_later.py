"""`start(at=)`, through each door."""

import time
from datetime import UTC, date, datetime, timedelta
from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from agentflow import END, START, InvalidState, Sleep, runs
from agentflow.health import health
from agentflow.models import Run
from agentflow.testing import drain
from tests.api.helpers import Api
from tests.support.factories import UserFactory
from tests.support.kit import ask, build, decide, deploy, flow, fresh, node

pytestmark = pytest.mark.django_db
HOUR = 3600
NOON = datetime(2100, 1, 1, 12, tzinfo=UTC)


def starts_in(run, seconds):
    drain(advance=seconds - 60)
    assert (fresh(run).status, fresh(run).state["log"]) == ("queued", [])
    assert fresh(run).reason.startswith("Starts at ")
    drain(advance=60)
    return fresh(run)


@pytest.mark.parametrize("at", [HOUR, timedelta(hours=1)])
def test_it_waits_for_its_time_and_is_not_overdue(at):
    run = runs.invoke(flow("a"), {"n": 1}, at=at)
    assert (run.state["n"], health().overdue) == (1, 0)
    assert starts_in(run, HOUR).state["log"] == ["a"]


@pytest.mark.parametrize("use_tz", [True, False])
@pytest.mark.parametrize("at", [NOON, datetime(2100, 1, 1, 7)])
def test_a_datetime_is_aware_or_in_the_sites_zone(settings, at, use_tz):
    settings.TIME_ZONE, settings.USE_TZ = "America/New_York", use_tz
    run = fresh(runs.start(flow("a"), at=at))
    assert (run.due, run.reason) == (NOON.timestamp(), "Starts at 2100-01-01 12:00:00 UTC")


def test_a_time_that_has_passed_is_now():
    assert runs.invoke(flow("a"), at=datetime(1999, 1, 1, tzinfo=UTC)).status == "completed"


@pytest.mark.parametrize("at", [-1, "soon", True, float("nan"), 1e300, date(2100, 1, 1), datetime.max, [1]])
def test_a_bad_time_is_refused_by_name(at):
    with pytest.raises(InvalidState, match="at cannot be") as refusal:
        runs.start(flow("a"), at=at)
    assert (refusal.value.key, Run.objects.count()) == ("at", 0)


def test_it_holds_its_thread_and_keeps_its_time():
    graph = flow("a")
    run = runs.start(graph, thread="t", at=HOUR, idempotency_key="k")
    assert runs.start(graph, thread="t", if_busy="join") == runs.start(graph, thread="t", idempotency_key="k") == run
    behind = runs.start(graph, thread="t", if_busy="enqueue")
    assert starts_in(run, HOUR).ended_at <= fresh(behind).ended_at


def test_replacing_it_changes_the_time():
    graph = flow("a")
    first = runs.start(graph, thread="t", at=HOUR)
    second = runs.start(graph, thread="t", at=2 * HOUR, if_busy="replace")
    assert (starts_in(second, 2 * HOUR).status, fresh(first).status) == ("completed", "cancelled")


@pytest.mark.parametrize("turn_comes_first", [True, False])
def test_in_line_it_begins_at_the_later_of_its_turn_and_its_time(turn_comes_first):
    graph = flow("a", ask())
    ahead = runs.invoke(graph, thread="t")
    run = runs.start(graph, thread="t", if_busy="enqueue", at=HOUR)
    assert run.version > 1  # a worker of format 1 would begin it at its turn, so it must not fit that code
    if turn_comes_first:
        decide(ahead)
        starts_in(run, HOUR)
    else:
        drain(advance=HOUR)
        assert fresh(run).head is None
        decide(ahead)
        drain()
    assert (fresh(run).state["log"], fresh(run).version) == (["a"], 1)


@pytest.mark.parametrize(
    "act",
    [
        lambda run: runs.resume(runs.pause(run)),
        lambda run: runs.edit(run, {"n": 2}),
        lambda run: runs.fork(run.head, {"n": 2}),
    ],
)
def test_no_verb_starts_it_early(act):
    run = act(runs.start(flow("a"), at=HOUR))
    assert run.version > 1
    assert starts_in(run, HOUR).status == "completed"


def test_paused_it_stops_at_its_time_and_cancelled_it_never_starts():
    graph = flow("a")
    paused, cancelled = runs.pause(runs.start(graph, at=HOUR)), runs.cancel(runs.start(graph, at=HOUR))
    assert starts_in(paused, HOUR).reason == "Paused before a"
    assert (fresh(cancelled).status, fresh(cancelled).state["log"]) == ("cancelled", [])


def test_its_router_and_its_first_sleep_count_from_its_time():
    way = ["a"]
    graph = build("a", node("nap", Sleep(HOUR)))
    graph.route(START, lambda: way[0], ["a", "nap"])
    graph.edge("nap", "a", END)
    run = runs.start(deploy(graph), at=HOUR)
    way[0] = "nap"
    assert starts_in(run, HOUR).reason.startswith("Sleeping")


def post(at, status):
    return Api(UserFactory(permissions=["add_run"])).post("runs/", {"graph": "flow", "at": at}, status)


def command(at):
    call_command("agentflow", "start", "flow", f"--at={at}", stdout=StringIO())


@pytest.mark.parametrize("at", ["2100-01-01T13:00+01:00", "PT1H", HOUR])
def test_the_api_and_the_command_take_it(at):
    flow("a", inputs=[])
    post(at, 201)
    command(at)
    due = NOON.timestamp() if ":" in str(at) else time.time() + HOUR
    assert [run.due for run in Run.objects.all()] == [pytest.approx(due, abs=60)] * 2


@pytest.mark.parametrize("at", ["", "soon", "2100-01-01", "2100-13-01T00:00", "P", "P1M", f"P{10**20}D", -1, True, {}])
def test_the_api_and_the_command_refuse_a_bad_one(at):
    flow("a", inputs=[])
    assert list(post(at, 400)["fields"]) == ["at"]
    with pytest.raises(CommandError, match="--at"):
        command(at)
    assert not Run.objects.exists()


def test_a_unix_time_is_not_taken_for_decades_from_now(db):
    with pytest.raises(InvalidState, match="Unix time"):
        runs.start(flow("a"), at=1_900_000_000)
