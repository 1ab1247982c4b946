import time
from typing import TypedDict

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from agentflow import END, START, Budget, Graph, Retry, register, runs, testing
from agentflow.admin import controls
from agentflow.graph.context import Reasoning
from agentflow.graph.registry import GRAPHS
from agentflow.models import Run
from tests.admin.flows import RUNS, looping, mapping, one_step, page_of, routing
from tests.inbox.flows import refunds
from tests.inbox.reading import Page, read


def nodes(page, css_class):
    drawn = (one for one in page.all("g") if "data-path" in one and css_class in one["class"].split())
    return {one["data-path"] for one in drawn if "__" not in one["data-path"]}


def offered(client, run):
    actions = (form.get("action", "") for form in read(client, page_of(run)).all("form"))
    return {action.split("/")[-2] for action in actions if "/act/" in action}


def seen(client, run):
    return read(client, page_of(run)).fields.get("position", "")


def act(client, run, verb, **data):
    data.setdefault("position", seen(client, run))
    page = Page(client.post(f"{RUNS}{run.pk}/act/{verb}/", data, follow=True))
    testing.drain()
    run.refresh_from_db()
    return page


def time_out():
    raise TimeoutError("The bank is slow")


def test_the_drawing_marks_visits_and_active_nodes_inside_branches_and_subgraphs(client, operator):
    page = read(client, page_of(runs.invoke(mapping("Ship {size}?"), {"items": [1, 2, 3]})))
    assert nodes(page, "af-visited") == {"plan", "each/weigh"}
    assert nodes(page, "af-waiting") == {"each", "each/ship"}
    assert "each/weigh, 3 visits" in page.text("af-drawing")
    assert page.text("af-status").count("Waiting for a decision: Ship") == 3
    assert page.text("af-timeline").count("weigh in each size") == 3


def test_a_fork_shows_what_it_inherited_and_only_the_way_that_it_took(client, operator):
    original = runs.invoke(routing(), {"size": 1})
    page = read(client, page_of(runs.advance(runs.fork(original.history()[1], {"size": 500}))))
    assert nodes(page, "af-visited") == {"measure", "large"}
    assert len([one for one in page.all("g") if "af-taken" in one.get("class", "")]) == 3
    assert "measure fork a" in page.text("af-timeline")
    assert "Fork a original Completed Fork b from measure Completed" in page.text("af-forks")
    assert "v2 fork b" in page.text("af-versions")


def test_choosing_a_checkpoint_shows_the_state_there_and_what_it_changed(client, operator):
    run = runs.invoke(looping(), {"size": 5})
    page = read(client, page_of(run), at=run.history()[2].pk)
    assert page.text("af-changes") == "What it changed Item 1 2"
    assert page.text("af-state") == "State here Size 5 Item 2 Done Empty"


def test_a_checkpoint_of_another_run_or_a_bad_id_is_not_found(client, operator):
    run, other = runs.invoke(looping(), {"size": 1}), runs.invoke("looping", {"size": 1})
    for url in (f"{page_of(run)}?at={other.head_id}", f"{page_of(run)}?at=x", f"{RUNS}x/change/", f"{RUNS}compare/"):
        assert client.get(url).status_code == 404


def test_a_childs_address_leads_to_its_place_in_the_whole_run(client, operator):
    run = runs.invoke(mapping(), {"items": [1]})
    child = run.children.get()
    assert client.get(page_of(child)).url == f"{page_of(run)}?at={child.head_id}"


def test_a_long_timeline_is_paged_and_takes_no_more_queries(client, operator):
    looping()
    counts = []
    for size in (2, 90):
        run = runs.invoke("looping", {"size": size})
        with CaptureQueriesContext(connection) as queries:
            page = read(client, page_of(run))
        counts.append(len(queries))
    assert counts[0] == counts[1]
    seen = []
    while ids := [link["id"][3:] for link in page.all("a") if link.get("id", "").startswith("at-")]:
        seen = ids + seen
        page = read(client, page_of(run), before=ids[0])
    assert seen == [str(checkpoint.pk) for checkpoint in run.history()]


def test_a_run_in_backoff_shows_its_error_attempts_left_next_retry_and_spend(client, operator):
    graph = one_step(time_out, retry=Retry(4, delay=200), cost=0.25, graph_options={"budget": Budget(2)})
    text = read(client, page_of(runs.invoke(graph))).text("af-status")
    for expected in ("The bank is slow", "3 attempts left", "next retry in", "in time_out", "Spent 0.25 of 2.00"):
        assert expected in text


def test_emitted_text_is_joined_and_other_progress_is_laid_out(client, operator):
    def talk(ctx):
        for piece in (Reasoning("Gree"), Reasoning("t them."), "Hel", "lo th", "ere", {"pages_read": 3}):
            ctx.emit(piece)

    text = read(client, page_of(runs.invoke(one_step(talk)))).text("af-activity")
    assert "Hello there" in text
    assert "Greet them." in text
    assert "Pages read 3" in text


def test_each_control_is_offered_only_when_it_works(client, operator):
    run = runs.start(looping(), {"size": 3})
    assert offered(client, run) == {"pause", "cancel"}
    act(client, run, "pause")
    assert offered(client, run) == {"resume", "step", "cancel"}
    act(client, run, "step")
    assert (run.status, run.state["item"]) == ("waiting", 1)
    act(client, run, "resume")
    assert (run.status, offered(client, run)) == ("completed", set())
    assert "cannot be cancelled" in act(client, run, "cancel").text("main")


def test_a_failed_run_is_retried_with_a_larger_budget_or_released(client, operator):
    graph = one_step(lambda: None, cost=5, graph_options={"budget": Budget(1)})
    run, other = runs.invoke(graph), runs.invoke(graph)
    assert offered(client, run) == {"retry", "cancel", "release"}
    assert "Budget: Enter a number such as" in act(client, run, "retry", budget="lots").text("main")
    act(client, run, "retry", budget="10")
    act(client, other, "release")
    assert (run.status, other.tags.get().outcome, offered(client, other)) == ("completed", "failed", set())


@pytest.mark.parametrize("verb", ["resume", "step"])
def test_a_stale_page_does_not_pass_a_pause_that_it_never_showed(client, operator, verb):
    run = runs.invoke(looping(), {"size": 3}, pause_before=["turn"])
    stale = seen(client, run)
    act(client, run, verb, position=stale)
    assert "The run has moved" in act(client, run, verb, position=stale).text("main")
    assert (run.status, run.state["item"]) == ("waiting", 1)


def test_a_stale_page_does_not_retry_a_failure_that_it_never_showed(client, operator):
    attempts = []
    run = runs.invoke(one_step(lambda ctx: attempts.append(ctx.attempt) or 1 / 0))
    stale = seen(client, run)
    act(client, run, "retry", position=stale)
    assert "The run has moved" in act(client, run, "retry", position=stale).text("main")
    assert attempts == [1, 2]


def test_a_pause_reached_just_before_the_verb_takes_its_lock_is_not_passed(client, operator, monkeypatch):
    run = runs.invoke(looping(), {"size": 3}, pause_before=["turn"])
    position, read_stops = seen(client, run), controls._stops

    def overtaken(run):
        stops = read_stops(run)
        monkeypatch.undo()
        runs.advance(runs.resume(run))
        return stops

    monkeypatch.setattr(controls, "_stops", overtaken)
    page = Page(client.post(f"{RUNS}{run.pk}/act/resume/", {"position": position}, follow=True))
    assert "The run has moved" in page.text("main")
    assert runs.advance(run).state["item"] == 1


def test_a_poll_gets_nothing_until_the_run_changes(client, operator, monkeypatch):
    now = time.time()
    monkeypatch.setattr("agentflow.admin.run_page._PULSE_SECONDS", 10 * now)
    run = runs.start(looping(), {"size": 1})
    [marker] = [one for one in read(client, page_of(run)).all("div") if one.get("id") == "af-pulse"]
    headers = {"X-Agentflow-Pulse": marker["data-pulse"]}
    assert client.get(page_of(run), headers=headers).status_code == 204
    testing.drain()
    assert "Completed" in Page(client.get(page_of(run), headers=headers)).text("af-title")


def test_a_run_whose_graph_is_gone_is_drawn_as_it_was(client, operator):
    run = runs.invoke(refunds(), {"amount": "7.50"})
    del GRAPHS["refund"]
    page = read(client, page_of(run))
    assert nodes(page, "af-node") == {"draft", "pay"}
    assert "Amount 7.50" in page.text("af-state")
    assert not page.has("af-fork-here")
    assert "no longer has this workflow" in Page(client.get(f"{RUNS}{run.pk}/edit/", follow=True)).text("main")
    assert "No longer in the code" in read(client, f"{RUNS}overview/", graph="refund").text()


def test_a_run_that_waits_its_turn_on_a_thread_opens(client, operator):
    runs.invoke(refunds(), {"amount": 1}, thread="t")
    queued = runs.start("refund", {"amount": 2}, thread="t", if_busy="enqueue")
    assert queued.reason in read(client, page_of(queued)).text("af-status")


@pytest.mark.parametrize(("late", "warned"), [(0, False), (600, True)])
def test_a_banner_says_when_work_is_not_being_taken(client, operator, late, warned):
    run = runs.start(looping(), {"size": 1})
    Run.objects.update(due=time.time() - late)
    for url in (page_of(run), RUNS, f"{RUNS}overview/"):
        assert ("Work is not being taken." in read(client, url).text()) == warned


def test_the_banner_names_a_queue_that_no_cluster_serves(client, operator):
    runs.start(looping(), {"size": 1})
    Run.objects.update(due=time.time() - 600, queue="gpu")
    assert "Check that a cluster serves the queue gpu" in read(client, RUNS).text()


def test_a_fork_of_a_forks_first_checkpoint_is_said_to_start_there(client, operator):
    second = runs.fork(runs.invoke(looping(), {"size": 1}).history()[0])
    assert "Fork c from the start of fork b" in read(client, page_of(runs.fork(second.head))).text("af-forks")


def test_messages_are_shown_as_a_conversation_without_private_parts(client, operator):
    graph = Graph("chat", TypedDict("Chat", {"messages": list[dict], "_calls": str}))
    graph.add("idle", lambda: None)
    graph.edge(START, "idle", END)
    call = {"id": "c1", "name": "refund", "arguments": '{"order": 7}'}
    counted = {"model": "small", "input_tokens": 1200, "output_tokens": 18, "cost": "0.000695"}
    messages = [
        {"role": "user", "content": "Refund order 7."},
        {"role": "assistant", "content": "", "tool_calls": [call], "replay": {"thought": "PRIVATE"}, **counted},
        {"role": "tool", "call_id": "c1", "name": "refund", "content": "Too late.", "status": "rejected"},
        {"role": "assistant", "content": "Sorry.", **counted},
    ]
    run = runs.invoke(register(graph), {"messages": messages, "_calls": "PRIVATE"})
    text = read(client, page_of(run)).text("af-conversation")
    assert 'small 1,200 in, 18 out cost 0.000695 refund {"order": 7} Result of refund Rejected Too late.' in text
    assert text.endswith("Tokens: 2,400 in, 36 out these replies cost 0.00139")
    first = run.history()[0].pk
    for url in (f"{page_of(run)}?at={first}", f"{RUNS}{run.pk}/fork/{first}/"):
        assert b"PRIVATE" not in client.get(url).content


@pytest.mark.parametrize("breakpoints", ["pause_before", "pause_after"])
def test_a_run_with_breakpoints_can_be_let_go(client, operator, breakpoints):
    run = runs.invoke(mapping(), {"items": [1, 2]}, **{breakpoints: ["*"]})
    stale = seen(client, run)
    while not run.children.exists():
        act(client, run, "resume")
    assert "The run has moved" in act(client, run, "free", position=stale).text("main")
    assert run.status == "waiting" and "free" in offered(client, run)
    assert "no longer stops at its breakpoints" in act(client, run, "free").text("main")
    assert run.status == "completed"


def test_a_run_with_no_breakpoints_is_not_offered_that(client, operator):
    assert offered(client, runs.pause(runs.start(looping(), {"size": 1}))) == {"resume", "step", "cancel"}


@pytest.mark.parametrize(("text", "budget"), [("2.500", 2500), ("7,50", 7.5), ("2,500", 1)])
def test_a_new_budget_is_read_in_the_operators_language(client, operator, settings, text, budget):
    settings.LANGUAGE_CODE = "de"
    run = runs.invoke(one_step(lambda: None, cost=5, graph_options={"budget": Budget(1)}))
    act(client, run, "retry", budget=text)
    assert run.budget == budget
