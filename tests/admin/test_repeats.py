"""What a preview, and the reviewer's warning, say will happen again."""

from datetime import timedelta

import pytest

from agentflow import END, START, Interrupt, Review, reviews, runs, testing, upkeep
from agentflow.models import Checkpoint, Run
from tests.admin.flows import RUNS, looping, mapping
from tests.admin.test_travel import confirm, fork_url, preview
from tests.inbox.flows import refunds
from tests.inbox.reading import read
from tests.support.kit import after, boom, build, decide, deploy, each, fan, flow, node


def edit_url(run):
    return f"{RUNS}{run.pk}/edit/"


def repeats(page, id="af-repeats"):
    return page.text(id).partition(" Each acts again")[0] if page.has("af-repeats") or id != "af-repeats" else ""


def warning(client, pending):
    page = read(client, f"/agentflow/inbox/{pending.pk}/")
    return page.text("af-repeat") if page.has("af-repeat") else ""


def fails_for(*failing):
    return node("pay", lambda item: boom() if item in failing else None)


def test_a_fork_of_a_fork_from_its_own_checkpoint_lists_what_the_original_did(client, operator):
    original = decide(runs.invoke(refunds(), {"amount": 5}))
    fork = runs.advance(runs.fork(original.history()[0]))
    assert repeats(preview(client, fork_url(fork, fork.head))) == "pay: has run once (fork a)"
    assert repeats(preview(client, edit_url(fork))) == "pay: has run once (fork a)"
    assert "Pay: has run once (fork a)" in warning(client, fork.pending.get())


@pytest.mark.parametrize("graph", [lambda step: flow(step), lambda step: fan([step], ["other"])], ids=["run", "branch"])
def test_a_second_edit_of_a_failed_run_still_lists_its_attempt(client, operator, graph):
    runs.invoke(graph(node("pay", boom, atomic=False)))
    url = edit_url(Run.objects.filter(status="failed").latest("depth"))
    confirm(client, url, preview(client, url, afresh="on"))
    assert Run.objects.get(node="pay").attempt == 0
    assert repeats(preview(client, url)) == "pay: was attempted, and may have taken effect"


def test_an_attempt_is_remembered_after_an_edit_has_gone_past_it(client, operator):
    run = runs.invoke(flow(node("pay", boom), "notify"))
    runs.advance(runs.retry(runs.edit(run, {}, goto=END)))
    assert repeats(preview(client, fork_url(run, run.head))) == "pay: was attempted, and may have taken effect (fork a)"


def interrupt():
    raise Interrupt("Check the bank")


@pytest.mark.parametrize("step", [interrupt, lambda ctx: ctx.ask("sure", Review("Sure?"))], ids=["Interrupt", "ask"])
def test_a_step_that_stopped_halfway_was_attempted(client, operator, step):
    run = runs.invoke(flow(node("pay", step, atomic=False)))
    assert repeats(preview(client, fork_url(run, run.head))).startswith("pay: was attempted")


def test_a_step_that_was_only_paused_before_or_gated_was_not(client, operator):
    run = runs.invoke(flow(node("pay", approval=Review("OK?"), undo=lambda: None)), pause_before=["pay"])
    run = runs.advance(runs.resume(run))
    assert repeats(preview(client, fork_url(run, run.head))) == ""
    page = preview(client, edit_url(run))
    assert (repeats(page), page.has("af-kept")) == ("", False)


def test_the_edit_of_one_item_lists_nothing_of_the_others(client, operator):
    runs.invoke(each(fails_for(2), "ship"), {"items": [1, 2, 3]})
    url = edit_url(Run.objects.get(role="map", status="failed"))
    assert repeats(preview(client, url)) == ""
    assert repeats(preview(client, url, afresh="on")) == "pay: was attempted, and may have taken effect"


def test_a_fork_inside_one_items_subgraph_counts_that_item_and_one_before_the_map_counts_all(client, operator):
    run = runs.invoke(mapping(), {"items": [1, 2, 3]})
    inside = Checkpoint.objects.get(node="weigh", run__parent__position=0)
    assert (
        repeats(preview(client, fork_url(run, inside)))
        == "each/ship: has run once (fork a) report: has run once (fork a)"
    )
    assert "each/ship: has run 3 times" in repeats(preview(client, fork_url(run, after(run, "plan"))))


@pytest.mark.parametrize(
    ("items", "warned"),
    [([1, 2], ["Pay 1?"]), ([2, 1], ["Pay 1?"]), ([9, 2], ["Pay 9?"]), ([2], [])],
    ids=["same", "reordered", "corrected", "dropped"],
)
def test_a_reviewer_is_warned_of_their_own_item_wherever_a_fork_has_moved_it(client, operator, items, warned):
    run = runs.invoke(each(node("pay", approval=Review("Pay {item}?", assign="managers"))), {"items": [1, 2]})
    reviews.answer(run.pending.get(title="Pay 1?"), by=operator)
    testing.drain()
    fork = runs.advance(runs.fork(run.history()[0], {"items": items}))
    notes = {pending.title: warning(client, pending) for pending in fork.pending}
    assert [title for title, note in notes.items() if "Pay: has run once" in note] == warned
    assert [title for title, note in notes.items() if "was approved" in note] == warned


def test_a_loops_visits_are_counted_over_all_forks(client, operator):
    run = runs.invoke(looping(), {"size": 3})
    runs.advance(runs.fork(run.history()[1]))
    assert repeats(preview(client, fork_url(run, run.history()[0]))) == "turn: has run 5 times (forks a, b)"


def test_an_undone_visit_says_so_and_an_attempt_shows_while_its_run_is_being_undone(client, operator):
    run = runs.invoke(flow(node("reserve", undo=lambda: None), node("pay", boom)))
    url, attempt = fork_url(run, run.history()[0]), "pay: was attempted, and may have taken effect (fork a)"
    assert repeats(preview(client, url)) == f"reserve: has run once (fork a) {attempt}"
    runs.advance(runs.cancel(run))
    assert repeats(preview(client, url)) == f"reserve: has run once, undone once (fork a) {attempt}"


def test_a_renamed_step_is_listed_by_its_new_name(client, operator):
    run = runs.invoke(flow("pay"))
    flow(node("transfer", aliases=["pay"]))
    assert repeats(preview(client, fork_url(run, run.history()[0]))) == "transfer: has run once (fork a)"


def test_another_run_on_the_thread_is_no_relative(client, operator):
    graph = refunds()
    decide(runs.invoke(graph, {"amount": 5}, thread="t"))
    run = runs.invoke(graph, {"amount": 6}, thread="t")
    assert repeats(preview(client, fork_url(run, run.head))) == ""


def test_a_reviewer_is_warned_when_an_edit_leads_back_to_a_payment(client, operator):
    run = decide(runs.invoke(flow(node("pay", approval=Review("OK?", assign="managers")), node("notify", boom))))
    run = runs.advance(runs.retry(runs.edit(run, {}, goto="pay", by=operator)))
    note = warning(client, run.pending.get())
    assert note.startswith("This work has been edited.")
    assert note.endswith("Pay: has run once Notify: was attempted, and may have taken effect")


def test_an_edit_raises_no_warning_about_steps_that_only_another_decision_leads_to(client, operator):
    graph = build("draft", node("review", Review("OK?", assign="managers", routes={"revise": "draft"})), "publish")
    graph.edge(START, "draft", "review", "publish", END)
    run = runs.advance(runs.edit(runs.invoke(deploy(graph)), {"n": 1}, by=operator))
    assert warning(client, run.pending.get()) == ""


def test_branching_from_a_fork_names_the_run_that_is_cancelled_and_those_that_go_on(client, operator):
    original = runs.invoke(refunds(), {"amount": 5})
    fork = runs.advance(runs.fork(original.head))
    url = fork_url(fork, fork.head)
    page = preview(client, url)
    assert "Cancel fork b" in page.text() and "Cancel the original" not in page.text()
    assert page.text("af-cancels") == "Fork b will be cancelled."
    assert page.text("af-going-on").startswith("The original goes on too. So")
    assert "Fork b has been cancelled." in read(client, confirm(client, url, page).url).text("main")
    assert list(Run.objects.order_by("pk").values_list("status", flat=True)) == ["waiting", "cancelled", "queued"]


def test_prune_keeps_a_fork_that_has_paid_until_its_original_is_old_too(client, operator):
    original = runs.invoke(refunds(), {"amount": 5})
    decide(runs.advance(runs.fork(original.history()[0])))
    assert sum(upkeep.prune(timedelta(0))) == 0
    assert "Pay: has run once (fork b)" in warning(client, original.pending.get())
    runs.cancel(original)
    assert sum(upkeep.prune(timedelta(0))) == 2
