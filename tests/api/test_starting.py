from datetime import date
from decimal import Decimal

import pytest

from agentflow import runs
from agentflow.models import Run
from agentflow.testing import drain
from tests.api import flows
from tests.api.helpers import EVERY_PERMISSION, Api, every_row
from tests.support.factories import AccountFactory, UserFactory

pytestmark = pytest.mark.django_db
STRATEGIES = ["reject", "join", "enqueue", "replace"]


def chat(**more):
    return {"graph": "api_chat", "thread": "t", **more}


@pytest.fixture
def clerk():
    return Api(UserFactory(permissions=["add_run", "view_run"]))


def test_input_is_the_codecs_json(api):
    account = AccountFactory()
    given = {"account": account.pk, "amount": "750.10", "due": "2030-01-31", "receipt": "AAE=", "ratio": "Infinity"}
    body = api.post("runs/", {"graph": "api_payment", "input": given}, 201)
    assert (body["status"], body["started_by"], body["state"]) == ("queued", "alice", {**given, "log": []})
    typed = {"account": account, "amount": Decimal("750.10"), "due": date(2030, 1, 31), "receipt": b"\0\1"}
    assert Run.objects.get(pk=body["id"]).state == {**typed, "ratio": float("inf"), "log": []}


def test_the_body_cannot_name_another_starter(api):
    assert api.post("runs/", chat(started_by=UserFactory().pk), 201)["started_by"] == "alice"


def test_a_graph_that_declares_no_inputs_cannot_be_started(api):
    assert "does not declare its inputs" in api.post("runs/", {"graph": "api_private"}, 400)["fields"]["graph"][0]


def test_a_repeated_idempotency_key_returns_the_first_run(api, clerk):
    key = {"headers": {"Idempotency-Key": "k"}}
    first = clerk.post("runs/", chat(input={"n": 1}), 201, **key)
    drain()
    runs.start(flows.chat, thread="t")
    assert clerk.post("runs/", chat(input={"n": 1}), 200, **key)["id"] == first["id"]
    assert clerk.post("runs/", chat(input={"n": 2}), 409, **key)["code"] == "conflict"
    assert api.post("runs/", chat(thread="u"), 201, **key)["id"] != first["id"]


def test_ones_own_busy_thread_follows_if_busy(clerk):
    first = clerk.post("runs/", chat(), 201)["id"]
    busy = clerk.post("runs/", chat(), 409)
    assert (busy["code"], busy["run"]) == ("thread_busy", first)
    assert clerk.post("runs/", chat(if_busy="join"), 200)["id"] == first
    assert clerk.post("runs/", chat(if_busy="enqueue"), 201)["id"] != first
    assert "change_run" in clerk.post("runs/", chat(if_busy="replace"), 403)["detail"]


def test_ones_own_conversation_is_remembered(clerk):
    clerk.post("runs/", chat(input={"said": ["a"]}), 201)
    drain()
    assert clerk.post("runs/", chat(input={"said": ["b"]}), 201)["state"]["said"] == ["a", "b"]


@pytest.mark.parametrize("if_busy", STRATEGIES)
@pytest.mark.parametrize("begin", [runs.start, runs.invoke], ids=["holds", "remembers"])
@pytest.mark.parametrize("owner", [UserFactory, lambda: None], ids=["a user", "the application"])
def test_someone_elses_thread_needs_change_run(clerk, owner, begin, if_busy):
    theirs, before = begin(flows.chat, {"said": ["private"]}, thread="t", by=owner()), every_row()
    refusal = clerk.post("runs/", chat(thread=" t ", if_busy=if_busy), 403)
    assert str(theirs.pk) not in str(refusal) and every_row() == before


@pytest.mark.parametrize(("if_busy", "status"), [("reject", 409), ("join", 200), ("enqueue", 201), ("replace", 201)])
def test_change_run_may_use_someone_elses_thread(api, if_busy, status):
    theirs = runs.start(flows.chat, thread="t", by=UserFactory())
    api.post("runs/", chat(if_busy=if_busy), status)
    assert Run.objects.get(pk=theirs.pk).status == ("cancelled" if if_busy == "replace" else "queued")


def test_a_released_thread_is_anyones(clerk):
    runs.release(runs.invoke(flows.chat, {"said": ["private"]}, thread="t", by=UserFactory()))
    assert clerk.post("runs/", chat(), 201)["state"] == {"said": []}


@pytest.mark.parametrize("if_busy", STRATEGIES)
@pytest.mark.parametrize(
    "begin",
    [
        lambda: runs.start(flows.chat, thread="t"),
        lambda: runs.invoke(flows.chat, thread="t"),
        lambda: runs.invoke(flows.fragile, thread="t"),
    ],
    ids=["holds", "remembers", "failed"],
)
def test_a_run_outside_the_scope_is_neither_touched_nor_revealed(scoped, begin, if_busy):
    outsider = Api(UserFactory(username="outsider", permissions=EVERY_PERMISSION))
    theirs, before = begin(), every_row()
    refusal = outsider.post("runs/", chat(graph=theirs.graph, if_busy=if_busy), 409)
    assert refusal == {"code": "thread_busy", "detail": "This thread is in use. Choose another."}
    assert every_row() == before


@pytest.mark.parametrize(
    "who", [{"permissions": ["add_run"]}, {"username": "outsider", "permissions": EVERY_PERMISSION}]
)
def test_a_starter_who_may_not_read_the_run_gets_a_receipt(scoped, who):
    assert set(Api(UserFactory(**who)).post("runs/", chat(), 201)) == {"id", "graph", "thread", "fork_label", "status"}
