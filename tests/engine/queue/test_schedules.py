"""Schedules, under a clock that the tests move. worker/test_schedules.py has real workers."""

import threading
from datetime import UTC, date, datetime, timedelta
from typing import Annotated

import pytest
from django.db import OperationalError, connections
from pydantic import AfterValidator

from agentflow import END, START, InvalidGraph, Transient, upkeep
from agentflow.agents import Agent
from agentflow.engine.commands import starting
from agentflow.engine.worker import scheduler
from agentflow.models import Run
from agentflow.models.schedule import Schedule
from agentflow.testing import drain
from tests.support.factories import StaffFactory
from tests.support.kit import ask, build, deploy, flow, node, state_of
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db
Timed = state_of(scheduled_at=datetime, n=int)
HOURLY = "0 * * * *"


@pytest.fixture
def look(monkeypatch):
    """Has a worker look at the schedules at each of these times, in UTC. A bare time is on 1 June 2020."""

    def look(*times, work=True):
        for one in times:
            now = datetime.fromisoformat(one if "T" in one else f"2020-06-01T{one}").replace(tzinfo=UTC).timestamp()
            monkeypatch.setattr(scheduler, "_now", lambda now=now: now)
            scheduler.make_round()
            if work:
                drain()

    return look


def every(schedule, *nodes, state=Timed, **options):
    return flow(*nodes or ["a"], state=state, schedule=schedule, **options)


def fired(form="%H:%M"):
    return [f"{run.state['scheduled_at']:{form}}" for run in Run.objects.filter(graph="flow").order_by("id")]


def outcomes():
    return [tick.outcome for tick in reversed(Schedule.objects.get(pk="flow")._ticks)]


@pytest.mark.parametrize("schedule", [HOURLY, 3600, timedelta(hours=1)])
def test_each_tick_starts_one_run_and_none_from_before_the_first_look(look, schedule):
    every(schedule, inputs=["n"])
    look("09:00:01", "09:59:59", "10:00", "10:00", "10:30", "11:00:05")
    assert fired() == ["10:00", "11:00"]


def test_drain_fires_none(look):
    every(HOURLY)
    look("09:30")
    drain(advance=timedelta(days=1))
    assert fired() == []


@pytest.mark.parametrize("schedule", ["* * * * *", 60])
def test_after_an_outage_only_the_latest_tick_runs(look, schedule):
    every(schedule)
    look("09:30", "2025-03-01T12:34:56", "2025-03-01T12:34:59")
    assert (fired("%Y %H:%M"), outcomes()) == (["2025 12:34"], ["missed", "started"])


def test_a_clock_that_is_set_back_repeats_no_tick(look):
    every(HOURLY)
    look("09:30", "10:00", "11:00", "09:45", "10:00")
    every("0 */1 * * *")
    look("10:30", "11:00", "12:00")
    assert fired() == ["10:00", "11:00", "12:00"]


@pytest.mark.parametrize(
    ("schedule", "day", "expected"),
    [
        ("30 2 * * *", "03-08", ["03:00 -0400"]),
        ("30 1 * * *", "11-01", ["01:30 -0400"]),
        ("30 * * * *", "03-08", ["00:30 -0500", "01:30 -0500", "03:30 -0400"]),
        ("30 * * * *", "11-01", ["01:30 -0400", "01:30 -0500", "02:30 -0500"]),
    ],
)
@pytest.mark.parametrize("use_tz", [True, False])
def test_the_clocks_change(look, settings, schedule, day, expected, use_tz):
    settings.TIME_ZONE, settings.USE_TZ = "America/New_York", use_tz
    every(schedule)
    look(*(f"2020-{day}T{hour:02}:{minute}" for hour in (5, 6, 7) for minute in ("10", "40")))
    assert fired("%H:%M %z") == [one if use_tz else one[:6] for one in expected]


@pytest.mark.parametrize(
    ("schedule", "times", "expected"),
    [
        ("30 2 * * *", ["2020-03-01T00:00", "2020-03-08T12:00"], ["08 03:00"]),  # an outage over the lost hour
        ("30 1 * * *", ["2020-11-01T06:10", "2020-11-01T06:40"], []),  # first seen in the hour's second pass
    ],
)
def test_a_worker_starts_up_around_a_change_of_the_clocks(look, settings, schedule, times, expected):
    settings.TIME_ZONE = "America/New_York"
    every(schedule)
    look(*times)
    assert fired("%d %H:%M") == expected


def test_a_tick_is_skipped_while_the_last_run_moves_but_not_while_it_waits(look):
    every(HOURLY, ask())
    look("09:30", "10:00", "11:00", work=False)
    look("11:30", "12:00")
    assert (fired(), outcomes()) == (["10:00", "12:00"], ["started", "skipped", "started"])


def test_a_changed_schedule_takes_over_when_the_old_workers_are_gone(look):
    def workers(time, *schedules):
        for schedule in schedules:
            every(schedule)
            look(time)

    old, new = "0,2 * * * *", "0,1,3 * * * *"
    workers("09:59:50", old, new)
    for time in ("10:00:10", "10:00:30", "10:00:50", "10:01:10", "10:01:30", "10:01:50", "10:02:10", "10:02:35"):
        workers(time, new, old, new)
    workers("10:03:01", new)
    assert fired() == ["10:00", "10:02"]
    workers("10:03:10", new, old)
    assert fired() == ["10:00", "10:02", "10:03"]


def test_a_schedule_that_was_removed_and_swept_comes_back_as_new(look):
    every(HOURLY)
    look("09:30")
    every(None)
    upkeep.sweep()
    assert Schedule.objects.exists()  # an old worker may still have it
    look("10:00")
    upkeep.sweep()
    every(HOURLY)
    look("12:30", "12:31", "13:00")
    assert fired() == ["13:00"]


def not_at_ten(moment):
    if moment.hour == 10:
        raise ValueError("Not at ten")
    return moment


Picky = state_of(scheduled_at=Annotated[datetime, AfterValidator(not_at_ten)])


def test_a_start_that_raises_costs_only_its_own_tick(look):
    every(HOURLY, state=Picky)
    flow("a", name="other", schedule=HOURLY)
    look("09:30", "10:00", "10:01", "11:00")
    assert (fired(), outcomes(), Run.objects.filter(graph="other").count()) == (["11:00"], ["failed", "started"], 2)


def test_a_tick_outlasts_the_databases_absence(look, monkeypatch):
    def away(*args, real=starting.start, **kwargs):
        real(*args, **kwargs)
        raise OperationalError

    every(HOURLY)
    with monkeypatch.context() as patch:
        patch.setattr(starting, "start", away)
        look("09:30", "10:00")
    look("10:01")
    assert (fired(), outcomes()) == (["10:00"], ["started"])


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_a_worker_that_freezes_in_a_tick_loses_it_to_another(look, settings):
    frozen, thawed = threading.Event(), threading.Event()

    def freeze(moment):
        if threading.current_thread() is worker:
            frozen.set()
            thawed.wait()
        return moment

    def work():
        look("10:00", work=False)
        connections.close_all()

    settings.AGENTFLOW, worker = {"LEASE": 0.5}, threading.Thread(target=work, daemon=True)
    every(HOURLY, state=state_of(scheduled_at=Annotated[datetime, AfterValidator(freeze)]))
    look("09:30")
    worker.start()
    try:
        wait_until(frozen.is_set)
        wait_until(lambda: look("10:00") or fired())
    finally:
        thawed.set()
        worker.join()
    assert (fired(), outcomes()) == (["10:00"], ["started"])


def test_pruning_its_runs_repeats_no_tick_and_the_record_is_bounded(look):
    every(HOURLY)
    look(*(f"{hour:02}:00" for hour in range(23)))
    assert sum(upkeep.prune(timedelta(0))) == 22
    look("22:30", "23:00")
    assert (fired(), len(outcomes())) == (["23:00"], scheduler.KEPT_TICKS)


def test_a_run_of_a_scheduled_subgraph_is_no_tick(look):
    flow(node("sub", every(HOURLY)), name="outer", state=Timed)
    look("09:30", "10:00")
    assert [run.graph for run in Run.objects.all()] == ["flow"]


def test_a_schedule_is_no_part_of_the_digest():
    assert every(HOURLY)._plan.digest == every(None)._plan.digest


BAD = ["", "@daily", "* * * * * *", "61 * * * *", "0 0 31 2 *", "0 0 */31 2 1#2", 0, -1, True, float("inf"), [HOURLY]]


@pytest.mark.parametrize("schedule", BAD)
def test_a_bad_schedule_is_refused_by_name(schedule):
    with pytest.raises(InvalidGraph, match=r"(?s)'flow'.*schedule cannot be"):
        every(schedule)


@pytest.mark.parametrize("kind", [str, date, Transient[datetime], list[datetime]])
def test_scheduled_at_must_hold_a_datetime(kind):
    with pytest.raises(InvalidGraph, match="'scheduled_at' receives"):
        every(HOURLY, state=state_of(scheduled_at=kind))


def test_a_graph_that_needs_an_input_cannot_be_scheduled():
    with pytest.raises(InvalidGraph, match="step 'prompt' needs 'prompt'"):
        deploy(Agent("helper", "test", schedule=HOURLY))
    graph = build(state=Timed, schedule=HOURLY)
    graph.route(START, lambda n: END, [END])
    with pytest.raises(InvalidGraph, match="the route after START needs 'n'"):
        deploy(graph)


def test_the_overview_shows_the_ticks_and_links_only_to_visible_runs(look, client, settings):
    def page():
        return client.get("/admin/agentflow/run/overview/?graph=flow").content.decode()

    client.force_login(StaffFactory(permissions=["view_run"]))
    every(HOURLY, state=Picky)
    assert "No worker is keeping" in page()
    look("06:30", "08:00", "09:00", work=False)
    look("09:30", "10:00")
    run = Run.objects.get()
    for words in ("Next tick: <strong>2020-06-01 11:00:00", "Missed", "Skipped", "Not at ten", str(run.pk)):
        assert words in page()
    settings.AGENTFLOW = {"VISIBLE_RUNS": f"{__name__}.nothing"}
    assert str(run.pk) not in page()


def nothing(user, found):
    return found.none()
