"""Waits last real time under USE_TZ=False, where the stored times are naive."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from django.utils import timezone

from agentflow import Escalate, Sleep, reviews, runs, upkeep
from agentflow.testing import drain
from tests.support.factories import StaffFactory
from tests.support.kit import ask, flow, fresh, node

pytestmark = pytest.mark.django_db
HALF_HOUR = 1800
# In New York: 01:10 and 01:45 in each pass of the hour that repeats, and 01:45 before the one that is lost.
TIMES = ["11-01T05:10", "11-01T05:45", "11-01T06:10", "11-01T06:45", "03-08T06:45"]


@pytest.fixture(params=TIMES)
def now(request, settings, monkeypatch):
    settings.TIME_ZONE, settings.USE_TZ = "America/New_York", False
    now = datetime.fromisoformat(f"2020-{request.param}").replace(tzinfo=UTC).timestamp()
    monkeypatch.setattr(time, "time", lambda: now)
    monkeypatch.setattr(timezone, "now", lambda: datetime.fromtimestamp(now))
    return now


def left(run):
    run = fresh(run)
    assert run.due == run.pending.get().due_at.timestamp()
    return run.due - time.time()


def test_a_deadline_and_its_escalation(now):
    run = runs.invoke(flow(ask(deadline=HALF_HOUR, on_deadline=Escalate("bosses", deadline=HALF_HOUR))))
    assert left(run) == HALF_HOUR
    drain(advance=HALF_HOUR - 60)
    assert left(run) == 60
    drain(advance=60)
    assert (run.pending.get()._terms.handed, left(run)) == ("escalated", HALF_HOUR)


def test_a_question_that_is_reassigned_or_asked_again(now):
    user = StaffFactory(groups=["managers"])
    run = runs.invoke(flow(ask(deadline=HALF_HOUR, edit=["n"], quorum=2)), {"n": 1})
    reviews.reassign(run.pending.get(), "managers", by=None)
    assert left(run) == HALF_HOUR
    reviews.answer(run.pending.get(), by=user, changes={"n": 2})
    assert (run.responses.count(), left(run)) == (2, HALF_HOUR)


def test_a_blocked_run_that_is_freed(now):
    run = runs.invoke(flow(ask(deadline=HALF_HOUR)))
    flow("other")
    upkeep.sweep()
    assert fresh(run).status == "blocked"
    flow(ask(deadline=HALF_HOUR))
    upkeep.sweep()
    assert left(run) == HALF_HOUR


def test_a_sleep_or_a_start_at_a_naive_time(now):
    def soon():
        return timezone.now() + timedelta(minutes=10)

    graph = flow(node("nap", Sleep(soon)))
    assert runs.invoke(graph).due == runs.start(graph, at=soon()).due == now + 600
