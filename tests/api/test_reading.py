import time
from datetime import datetime

import jsonschema
import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from agentflow import runs
from agentflow.api import paging
from agentflow.models import Run
from tests.api import flows
from tests.api.helpers import waiting_payment
from tests.api.servers import events
from tests.support.factories import UserFactory

pytestmark = pytest.mark.django_db


def test_a_run_carries_the_models_public_names(api):
    run = waiting_payment(thread="t", by=api.user)
    body = api.get(f"runs/{run.pk}/")
    assert datetime.fromisoformat(body.pop("created_at")) == run.created_at
    assert [(one["id"], one["key"]) for one in body.pop("pending")] == [(str(run.pending.get().pk), "pay")]
    assert body == {
        "id": str(run.pk),
        "graph": "api_payment",
        "thread": "t",
        "fork_label": "a",
        "status": "waiting",
        "reason": "Waiting for a decision: Pay 750.00?",
        "error": "",
        "head": str(run.head_id),
        "parent": None,
        "children": [],
        "spent": "0",
        "started_by": "alice",
        "priority": 0,
        "lane": "",
        "about": str(run.state["account"]),
        "ended_at": None,
        "erased_at": None,
        "erased_by": "",
        "next": ["pay"],
        "state": {
            "account": run.state["account"].pk,
            "amount": "750.00",
            "secret": "only for staff",
            "log": ["drafted"],
        },
    }


def test_a_checkpoint_has_its_update_and_state(api):
    first, second = api.all(f"runs/{waiting_payment().pk}/checkpoints/")
    assert (second["parent"], second["node"], second["next"]) == (first["id"], "draft", ["pay"])
    assert second["update"] == {"secret": "only for staff", "log": ["drafted"]}
    assert api.get(f"checkpoints/{first['id']}/")["state"] == {**first["update"], "log": []}


def test_children_are_reached_from_their_parent(api):
    run = runs.invoke(flows.fan, {"items": [5, 6, 7]})
    [listed] = api.all("runs/")
    children = [api.get(f"runs/{pk}/") for pk in api.get(f"runs/{listed['id']}/")["children"]]
    assert [(child["parent"], child["state"]["item"]) for child in children] == [(str(run.pk), n) for n in (5, 6, 7)]
    assert {event["run"] for event in api.all(f"runs/{children[1]['id']}/events/")} == {children[1]["id"]}


def test_a_graph_has_its_structure_and_input_schema(api):
    assert {"name": "api_private", "version": 1, "inputs": None} in api.all("graphs/")
    body = api.get("graphs/api_payment/")
    assert flows.payment.to_json().items() <= body.items()
    validator = jsonschema.Draft202012Validator(body["input_schema"])
    assert validator.is_valid({"account": 1, "amount": "7.50"})
    assert not validator.is_valid({"secret": "x"}) and not validator.is_valid({"account": "x"})
    assert "Did you mean 'api_payment'" in api.get("graphs/api_paymen/", 404)["detail"]


def test_filters_narrow_a_list(api):
    first, second = (str(waiting_payment(thread=thread).pk) for thread in ("a b", "c"))
    failed = str(runs.invoke(flows.fragile, thread="c").pk)
    wanted = {
        "graph=&status=&thread=&cursor=": [failed, second, first],
        "graph=api_payment": [second, first],
        "thread=c&access_token=x": [failed, second],
        "thread=+a+b+": [first],
        "status=failed": [failed],
        "graph=unknown": [],
    }
    assert {query: [row["id"] for row in api.all(f"runs/?{query}")] for query in wanted} == wanted
    assert [row["run"] for row in api.all("pending/?graph=api_payment&thread=c&key=pay")] == [second]
    assert api.all("pending/?key=draft") == api.all("pending/?graph=api_fragile") == []


@pytest.mark.parametrize("path", ["runs/", "tags/", "pending/", "runs/{}/checkpoints/"])
def test_cursors_lead_both_ways_while_rows_are_added(api, monkeypatch, path):
    def grow():
        runs.invoke(flows.joint, {"n": 1})
        return runs.invoke(flows.countdown, {"n": 7})

    made = [grow() for _ in range(7)]
    path = path.format(made[0].pk)
    whole = api.get(path)["results"]
    monkeypatch.setattr(paging, "PAGE_SIZE", 3)
    first = api.get(path)
    grow()
    pages = [first, *api.pages(first["next"])]
    assert len(pages) > 2 and [row for page in pages for row in page["results"]][: len(whole)] == whole
    back = [page["results"] for page in api.pages(pages[-1]["previous"], "previous")]
    assert back[: len(pages) - 1] == [page["results"] for page in pages[-2::-1]]


def test_events_come_in_pages_after_a_number(api):
    run = runs.invoke(flows.countdown, {"n": 120})
    pages = list(api.pages(f"runs/{run.pk}/events/?after=3"))
    assert len(pages) == 2
    found = [(event["seq"], event["kind"], event["data"]) for page in pages for event in page["results"]]
    assert found == [(event.seq, event.kind, event.data) for event in runs.stream(run, after=3)]


@pytest.mark.parametrize(
    "path", ["runs/", "tags/", "pending/", "pending/?status=open", "runs/{}/checkpoints/", "runs/{}/events/"]
)
def test_a_list_takes_as_many_queries_for_many_rows_as_for_few(api, scoped, path):
    def queries(size):
        for _ in range(size):
            waiting_payment(by=UserFactory())
            run = runs.invoke(flows.countdown, {"n": size}, by=UserFactory())
        with CaptureQueriesContext(connection) as captured:
            assert len(api.get(path.format(run.pk))["results"]) >= size
        return len(captured)

    assert queries(1) == queries(6)


def test_stored_nan_and_nul_reach_every_route_as_strict_json(api):
    run = runs.invoke(flows.odd)
    stored = {"ratio": "NaN", "secret": "a\x00b", "extra": ["-Infinity", 10**30]}
    assert (
        api.get(f"runs/{run.pk}/")["state"] == api.get(f"checkpoints/{run.head_id}/")["state"] == {**stored, "log": []}
    )
    assert api.all(f"runs/{run.pk}/checkpoints/")[-1]["update"] == stored
    [question] = api.all("pending/")
    assert question["values"] == stored
    logged = api.all(f"runs/{run.pk}/events/")
    assert {"ratio": "NaN", "text": "a\x00b\r\n\r\nid: 999\u2028"} in [event["data"] for event in logged]
    assert list(events(api.stream(f"runs/{run.pk}/events/"))) == logged
    answered = api.post(f"pending/{question['id']}/answer/", {"decision": "approve", "changes": {"ratio": "NaN"}})
    assert answered["decisions"][0]["changes"] == {}


def test_times_have_an_offset_without_use_tz(api, settings):
    settings.USE_TZ, settings.TIME_ZONE = False, "America/Chicago"
    created_at = datetime.fromisoformat(api.post("runs/", {"graph": "api_chat"}, 201)["created_at"])
    assert created_at.utcoffset() and created_at.timestamp() == pytest.approx(time.time(), abs=600)


def test_health_fails_when_work_is_not_taken(api):
    assert api.get("health/") == {"ok": True, "overdue": 0}
    runs.start(flows.chat)
    Run.objects.filter(pk=runs.start(flows.chat).pk).update(queue="bulk", due=time.time() - 3600)
    body = api.get("health/", 503)
    assert (body["ok"], body["code"]) == (False, "work_not_taken") and body["overdue"] >= 3600
