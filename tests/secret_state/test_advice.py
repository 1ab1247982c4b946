"""A refusal over a secret names its true cause, and does not blame the sender or the code."""

import io

import pytest
from django.core.management import CommandError, call_command
from django.urls import reverse

from agentflow import END, START, Conflict, Graph, Review, Wait, register, reviews, runs
from agentflow.engine.state import loading
from agentflow.graph.codec import dumps, loads
from agentflow.graph.secret import ENVELOPE
from agentflow.models import Checkpoint, Run
from agentflow.models.message import Message
from tests.secret_state.helpers import IBAN, NEW, OLD, OTHER, Private
from tests.support.factories import SuperuserFactory


@pytest.fixture
def graph():
    graph = Graph("lab", Private, inputs=["iban"])
    graph.add("result", Wait("iban"))
    graph.edge(START, "result", END)
    register(graph)
    return graph


@pytest.fixture
def post(client):
    client.force_login(SuperuserFactory())
    api = reverse("agentflow:inbox").removesuffix("inbox/") + "api/"
    return lambda route, **body: client.post(api + route, body, "application/json")


def test_a_message_that_meets_a_missing_key_is_to_be_sent_again(graph, keys, post):
    run = runs.invoke(graph, thread="t")
    message = {"graph": "lab", "thread": "t", "name": "result", "value": IBAN}
    keys(NEW)
    refused = post("messages/", **message)
    assert (refused.status_code, refused.json()["code"]) == (503, "unreadable_secret")
    assert not Message.objects.exists()
    keys(NEW, OLD)
    assert post("messages/", **message).status_code == 200
    assert runs.advance(run).state["iban"] == IBAN


def test_so_is_a_start_with_no_key(graph, keys, post):
    keys()
    refused = post("runs/", graph="lab", input={"iban": IBAN})
    assert (refused.status_code, refused.json()["code"]) == (503, "unreadable_secret")
    assert not Run.objects.exists()


def test_a_missing_key_is_not_blamed_on_the_code(graph, keys):
    run = runs.invoke(graph, {"iban": IBAN})
    keys(NEW)
    with pytest.raises(Conflict, match=r"^The run cannot go on as it stands\..*Put its key back\.$"):
        runs.edit(run, {"n": 1})
    with pytest.raises(CommandError, match="For a secret, do as its line says"):
        call_command("agentflow", "check", stdout=(out := io.StringIO()))
    assert "Put its key back" in out.getvalue()


def test_a_run_whose_key_is_lost_for_good_can_be_cleared_away(keys):
    graph = Graph("held", Private)
    graph.add("hold", lambda: None, undo=lambda iban: None)
    graph.add("result", Wait())
    graph.edge(START, "hold", "result", END)
    register(graph)
    run = runs.invoke(graph, {"iban": IBAN})
    keys(NEW)
    with pytest.raises(CommandError, match="None of KEYS opens 1"):
        call_command("agentflow", "rekey", stdout=io.StringIO(), stderr=io.StringIO())
    assert runs.erase(runs.cancel(run, undo=False)).erased_at
    call_command("agentflow", "rekey", stdout=io.StringIO(), stderr=io.StringIO())


def test_a_waiting_run_whose_secret_was_altered_takes_the_edit_that_its_refusal_advises():
    got = []
    graph = Graph("payout", Private)
    graph.add("pay", lambda iban: got.append(iban), approval=Review("Pay?"))
    graph.edge(START, "pay", END)
    register(graph)
    run = runs.invoke(graph, {"iban": IBAN})
    delta = loads(run.head.delta)
    delta["set"]["iban"][ENVELOPE] = delta["set"]["iban"][ENVELOPE][:-8]
    Checkpoint.objects.update(delta=dumps(delta))
    loading.cache.clear()
    with pytest.raises(Conflict, match="or edit the run"):
        reviews.answer(run.pending.get(), by=None)
    question = runs.advance(runs.edit(run, {"iban": OTHER})).pending.get()
    assert question.values == {"iban": OTHER}
    reviews.answer(question, by=None)
    assert (runs.advance(run).status, got) == ("completed", [OTHER])
