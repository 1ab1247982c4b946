"""Limits, priorities and lanes on the pages, and in `health`."""

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from agentflow import Limit, runs
from agentflow.engine.queue import lines
from agentflow.health import health
from agentflow.testing import drain
from tests.admin.flows import RUNS, page_of
from tests.engine.queue.test_limits import occupy
from tests.inbox.reading import read
from tests.support.factories import StaffFactory
from tests.support.kit import boom, each, flow, node

pytestmark = pytest.mark.usefixtures("operator")
OVERVIEW = f"{RUNS}overview/"
GATEWAY = Limit("<b>gateway", rate=2, per=5400)
PAYEE = Limit("payee", concurrency=1, key=lambda text: text)


def own_lane(user, found):
    return found if user.is_superuser else found.filter(lane=user.username)


def paying(*limits, **options):
    return flow(node("pay", limits=limits), **options)


def test_the_overview_sums_each_limits_keys_in_as_many_queries_as_for_one(client):
    graph, queries = paying(GATEWAY, PAYEE), []
    for payees in (["ann"], ["bob", "cat"]):
        for payee in payees:
            occupy(PAYEE, text=f"secret {payee}")
            runs.invoke(graph, {"text": f"secret {payee}"})
            runs.invoke(graph, {"text": "other"})
        with CaptureQueriesContext(connection) as seen:
            page = read(client, OVERVIEW)
        queries.append(len(seen))
    assert "<b>gateway 2 in 90 min 2 started in the last 90 min 1 longest" in page.text("af-limits")
    assert "payee 1 at once for each key 3 running 3 longest" in page.text("af-limits")
    assert "secret" not in page.text() and queries[0] == queries[1]

    lines.move_clocks(5400)
    assert "0 started in the last 90 min" in read(client, OVERVIEW).text("af-limits")


def test_a_graphs_page_shows_only_its_own_limits_with_their_steps(client):
    paying(GATEWAY)
    paying(PAYEE, name="other")
    flow("a", name="free")
    page = read(client, OVERVIEW, graph="flow")
    assert "<b>gateway 2 in 90 min used by pay" in page.text("af-limits") and "payee" not in page.text()
    assert "pay, limit <b>gateway" in page.text()
    assert not read(client, OVERVIEW, graph="free").has("af-limits")


def test_a_user_with_a_scope_learns_nothing_of_other_runs(client, settings, operator):
    settings.AGENTFLOW = {"VISIBLE_RUNS": f"{__name__}.own_lane"}
    graph = paying(GATEWAY)
    for lane in ["other"] * 5 + ["olga"]:
        runs.invoke(graph, lane=lane)
    assert "<b>gateway 2 in 90 min 1 longest" in read(client, OVERVIEW).text("af-limits")
    client.force_login(StaffFactory(is_superuser=True))
    assert "2 started in the last 90 min 4 longest" in read(client, OVERVIEW).text("af-limits")


def test_the_run_page_says_what_it_waits_for_and_shows_priority_and_lane(client):
    graph = paying(PAYEE)
    plain = runs.invoke(graph, {"text": "ann"})
    occupy(PAYEE, text="ann")
    page = read(client, page_of(runs.invoke(graph, {"text": "ann"}, priority=-5, lane="<i>acme")))
    assert page.text("af-status").startswith("Waiting for the limit payee (1 at once for each key) in line for")
    assert "priority -5 lane <i>acme" in page.text("af-title")
    assert not {"priority", "lane"} & {*read(client, page_of(plain)).text("af-title").split()}


def test_a_parent_counts_the_branches_that_wait(client):
    run = runs.invoke(each(node("pay", limits=[GATEWAY])), {"items": list(range(10))})
    said = read(client, page_of(run)).text("af-status")
    assert "In all, 8 branches are in line for the limit <b>gateway" in said and "worker" not in said


def test_an_undo_that_waits_says_both(client):
    run = runs.invoke(flow(node("pay", limits=[Limit("bank", rate=1, per=90)], undo=lambda: None), boom))
    said = read(client, page_of(runs.advance(runs.cancel(run)))).text("af-status")
    assert said.startswith("Undoing pay. Waiting for the limit bank (1 in 90 s)")


def test_a_waiter_is_not_stuck_until_its_limit_has_room_and_no_worker_comes(client):
    graph = paying(GATEWAY)
    *_, run = (runs.invoke(graph) for _ in range(3))
    lines.move_clocks(5300)
    page = read(client, page_of(run))
    assert health().ok and "worker" not in page.text("af-alerts") + page.text("af-status")

    lines.move_clocks(200)
    page = read(client, page_of(run))
    assert not health().ok and "Work is not being taken" in page.text("af-alerts")
    assert page.text("af-status").startswith("Waiting for a worker. The limit <b>gateway has room")
    drain()
    assert health().ok


def test_a_line_that_everyone_has_left_needs_no_worker():
    graph = paying(GATEWAY)
    *_, run = (runs.invoke(graph) for _ in range(3))
    runs.cancel(run)
    lines.move_clocks(6000)
    assert health().ok
