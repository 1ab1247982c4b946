import pytest

from agentflow import END, START, Budget, Graph, Review, Wait, register, runs, testing
from agentflow.models import Run
from tests.admin.flows import RUNS, State, page_of
from tests.admin.orders import Shop
from tests.admin.test_run_page import act, nodes, offered
from tests.admin.test_travel import confirm, fork_url, preview
from tests.inbox.reading import Page, read, typed


def test_cancelling_says_what_it_undoes_and_the_page_then_shows_it(client, operator):
    shop = Shop()
    run = runs.invoke(shop.graph)
    page = read(client, page_of(run))
    assert "and no others: Charge Reserve stock Cancel and undo" in page.text("af-cancel")
    assert "charge, 1 visit, can be undone" in page.text("af-drawing")
    assert "The run is being undone" in act(client, run, "cancel").text("main")
    page = read(client, page_of(run))
    assert (run.status, shop.log[2:]) == ("cancelled", ["refund", "release"])
    assert nodes(page, "af-undone") == {"charge", "reserve_stock"}
    assert "charge, 1 visit, 1 undone" in page.text("af-drawing")
    assert "charge undone" in page.text("af-timeline")
    assert "charge Undone" in page.text("af-events")


@pytest.mark.parametrize(("verb", "said"), [("cancel", "Cancelled."), ("release", "Released.")])
def test_a_step_in_doubt_is_named_and_can_be_left(client, operator, verb, said):
    shop = Shop("charge")
    run = runs.invoke(shop.graph)
    assert "Charge (it may or may not have happened) Reserve stock" in read(client, page_of(run)).text(f"af-{verb}")
    assert said in act(client, run, verb, undo="no").text("main")
    assert (run.released, shop.log) == (True, ["reserve"])


def test_repeats_are_grouped_and_the_list_is_capped(client, operator):
    graph, names = Graph("long", State), [f"step_{number}" for number in range(12)]
    for name in names:
        graph.add(name, lambda item=0: {"item": item + 1}, undo=lambda: None)
    graph.add("news", Wait())
    graph.edge(START, *names)
    graph.route(names[-1], lambda item: names[0] if item < 24 else "news", [names[0], "news"])
    graph.edge("news", END)
    text = read(client, page_of(runs.invoke(register(graph)))).text("af-cancel")
    assert ": Step 11 (2 times) Step 10 (2 times)" in text
    assert "Step 2 (2 times) and 2 more steps" in text


def test_a_run_that_is_undoing_offers_only_what_works(client, operator):
    shop = Shop("refund")
    run = runs.cancel(runs.invoke(shop.graph))
    page = read(client, page_of(run))
    assert page.text("af-controls").startswith("Stop undoing…") and not page.has("af-edit")
    assert nodes(page, "af-queued") == {"charge"}
    assert "already being undone" in act(client, run, "cancel").text("main")
    assert (run.status, offered(client, run)) == ("failed", {"retry", "cancel"})
    assert "Failed Undoing" in read(client, RUNS).text("result_list")
    shop.broken = {"release"}
    act(client, run, "retry")
    assert "by hand: Reserve stock Stop" in read(client, page_of(run)).text("af-stop")
    assert "Undoing has stopped" in act(client, run, "cancel", undo="no").text("main")
    assert (run.status, shop.log[2:]) == ("cancelled", ["refund"])


def test_a_branch_that_failed_beside_a_waiting_one_is_shown_and_retried(client, operator):
    graph, divisors = Graph("halves", State), [1, 0]
    graph.add("news", Wait())
    graph.add("work", lambda: {"size": 1 // divisors.pop()})
    graph.add("report", lambda: None)
    graph.parallel(START, ["news", "work"], join="report")
    graph.edge("news", "report")
    graph.edge("work", "report", END)
    run = runs.invoke(register(graph))
    assert "Waiting A branch has failed" in read(client, RUNS).text("result_list")
    assert offered(client, run) == {"retry", "pause", "cancel"}
    act(client, run, "retry")
    assert (run.status, divisors, offered(client, run)) == ("waiting", [], {"pause", "cancel"})


@pytest.mark.parametrize(
    ("choice", "said", "undone"), [("yes", "1 run is being undone.", ["refund", "release"]), ("no", "Cancelled 2", [])]
)
def test_a_bulk_cancel_asks_first_if_it_would_undo(client, operator, choice, said, undone):
    shop = Shop()
    chosen = [runs.invoke(shop.graph, thread="paid").pk, runs.start(shop.graph, thread="new").pk]
    page = Page(client.post(RUNS, {"action": "cancel", "_selected_action": chosen, "index": 0}))
    assert page.text("af-chosen").endswith(
        "Charge Reserve stock Cancel and undo Cancel without undoing Back to the list"
    )
    assert Run.objects.get(thread="new").status == "queued"
    listed = [one["value"] for one in page.all("input") if one["name"] == "_selected_action"]
    assert said in Page(client.post(RUNS, typed(page, _selected_action=listed, undo=choice), follow=True)).text("main")
    testing.drain()
    assert ({run.status for run in Run.objects.all()}, shop.log[2:]) == ({"cancelled"}, undone)


def test_a_fork_lists_only_what_it_does_not_build_on_and_a_refusal_leads_further_back(client, operator):
    shop = Shop()
    run = runs.invoke(shop.graph)
    _, reserved, charged, _ = run.history()
    page = preview(client, fork_url(run, reserved))
    assert page.text("af-undoes").endswith("latest first: Charge")
    assert "The original is being undone" in read(client, confirm(client, fork_url(run, reserved), page).url).text(
        "main"
    )
    testing.drain()
    assert sorted(shop.log[2:]) == ["charge", "refund"]
    refused = preview(client, fork_url(run, charged))
    assert fork_url(run, reserved) in [link.get("href") for link in refused.all("a")]


@pytest.mark.parametrize(("ticked", "keys"), [({}, 1), ({"afresh": "on"}, 2)])
def test_an_edit_keeps_the_key_unless_told_otherwise(client, operator, ticked, keys):
    shop = Shop("charge")
    run = runs.invoke(shop.graph, {"amount": 5})
    url = f"{RUNS}{run.pk}/edit/"
    page = preview(client, url, {"amount": "6"}, **ticked)
    assert (page.has("af-kept"), "gets a new reference" in page.text("af-preview")) == (keys == 1, keys == 2)
    confirm(client, url, page)
    shop.broken.clear()
    act(client, run, "retry")
    assert (run.state["amount"], len(shop.keys), len(set(shop.keys))) == (6, 2, keys)
    assert not read(client, url).has("id_afresh")


def test_an_edit_that_goes_elsewhere_does_not_promise_the_key(client, operator):
    run = runs.invoke(Shop("charge").graph)
    page = preview(client, f"{RUNS}{run.pk}/edit/", goto="reserve_stock")
    assert not page.has("af-kept") and "gets a new reference" in page.text("af-attempts")


@pytest.mark.parametrize(
    ("options", "ends"),
    [
        ({"approval": Review("Pack?", assign="managers")}, True),
        ({"graph_options": {"budget": Budget(1, ask=Review("More?", assign="managers"))}}, True),
        ({"approval": Review("Pack?", assign="managers", routes={"reject": "chase"})}, False),
    ],
    ids=["gate", "budget", "routed"],
)
def test_a_reviewer_is_told_what_rejecting_undoes(client, operator, options, ends):
    url = f"/agentflow/inbox/{runs.invoke(Shop(**options).graph).pending.get().pk}/"
    assert ("latest first: Charge Reserve stock" in read(client, url).text()) == ends
    after = Page(client.post(url, {"decision": "reject", "comment": "No"}, follow=True))
    assert ("are being undone" in after.text("main")) == ends


def test_a_bulk_cancel_lists_what_the_selected_forks_share(client, operator):
    run = runs.invoke(Shop().graph, thread="paid")
    chosen = [run.pk, runs.fork(run.head).pk]
    page = Page(client.post(RUNS, {"action": "cancel", "_selected_action": chosen, "index": 0}))
    assert page.text("af-chosen").count("Charge Reserve stock") == 1
