"""What the start form requires, and warns of."""

import time
from typing import TypedDict

import pytest

from agentflow import END, START, Graph, Review, register, runs
from agentflow.models import Run
from tests.admin.flows import RUNS, one_step, page_of, routing
from tests.inbox.reading import Page, read


class Letter(TypedDict, total=False):
    to: str
    tone: str
    note: str | None


def letters(first, second, **options):
    graph = Graph("letters", Letter, inputs=["to", "tone", "note"], **options)
    graph.add("first", first)
    graph.add("second", second)
    graph.edge(START, "first", "second", END)
    return register(graph)


@pytest.mark.parametrize(
    ("first", "second", "required"),
    [
        (lambda to: None, lambda tone="plain": None, ["to"]),
        (lambda to: None, lambda tone: None, ["to", "tone"]),
        (lambda tone="plain": {"tone": tone}, lambda to, tone: None, ["to"]),
        (Review("Which tone?", edit=["tone"]), lambda to, tone, note: None, ["to"]),
        (Review("Which tone?", edit=["tone"], when=lambda tone: True), lambda to: None, ["to", "tone"]),
        (Review("Which tone?", edit=["tone"], quorum=lambda tone: 1), lambda to: None, ["to", "tone"]),
    ],
)
def test_inputs_that_the_run_must_have_are_required(client, operator, first, second, required):
    letters(first, second)
    url = f"{RUNS}add/?graph=letters"
    drawn = read(client, url)
    assert drawn.text().count("Required.") == len(required)
    page = Page(client.post(url, drawn.fields))
    assert [attrs["name"] for _tag, attrs in page.elements if "autofocus" in attrs] == [f"value-{n}" for n in required]
    assert page.text().count("This cannot be left empty. Required.") == len(required) and not Run.objects.exists()
    client.post(url, page.fields | {f"value-{name}": "x" for name in required})
    assert runs.advance(Run.objects.get()).status in ("completed", "waiting")


def test_a_thread_that_remembers_supplies_an_input(client, operator):
    runs.invoke(letters(lambda to: None, lambda: None, release=False), {"to": "Ann"}, thread="ann", by=operator)
    assert "cannot be left empty" in Page(client.post(f"{RUNS}add/?graph=letters", {"thread": "bob"})).text()
    client.post(f"{RUNS}add/?graph=letters", {"thread": "ann"})
    assert runs.advance(runs.incomplete().get()).state["to"] == "Ann"


def test_a_value_corrected_between_two_clicks_starts_no_second_run(client, operator):
    one_step(lambda size: None)
    url = f"{RUNS}add/?graph=single"
    fields = read(client, url).fields
    client.post(url, fields | {"value-size": "1"})
    page = Page(client.post(url, fields | {"value-size": "2"}))
    assert "This form has already started a run" in page.text() and Run.objects.count() == 1
    client.post(url, page.fields)
    assert Run.objects.count() == 2


def test_a_run_started_paused_can_be_let_go(client, operator):
    routing()._plan.inputs = ["size"]
    client.post(f"{RUNS}add/?graph=routing", {"value-size": "1", "stepwise": "on"})
    run = runs.advance(Run.objects.get())
    assert (run.status, run.steps) == ("waiting", 0)
    client.post(f"{RUNS}{run.pk}/act/resume/", read(client, page_of(run)).fields)
    assert runs.advance(run).status == "completed"


def test_the_start_form_warns_when_no_worker_takes_work(client, operator):
    runs.start(one_step(lambda: None))
    assert "Work is not being taken" not in read(client, f"{RUNS}add/", graph="single").text()
    Run.objects.update(due=time.time() - 3600)
    assert "Work is not being taken" in read(client, f"{RUNS}add/", graph="single").text()
