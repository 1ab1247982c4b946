import pytest
from django.contrib.auth.models import Group
from django.db import connection
from django.test.utils import CaptureQueriesContext

from agentflow import Retry, reviews, runs, testing
from agentflow.models import Checkpoint, PendingResponse, Run, audience
from agentflow.models.unanswerable import unanswerable
from tests.admin.flows import RUNS, confirm, looping, mapping, one_step, page_of
from tests.inbox.flows import refunds
from tests.inbox.reading import Page, read, typed
from tests.support.factories import StaffFactory, SuperuserFactory


def test_the_list_holds_top_level_runs_and_finds_them_by_thread_status_or_id(client, operator):
    mapped = runs.invoke(mapping(), {"items": [1, 2]}, thread="alpha")
    runs.invoke(refunds(), {"amount": 1}, thread="beta")

    def threads(**query):
        return [word for word in read(client, RUNS, **query).text("result_list").split() if word in ("alpha", "beta")]

    assert threads() == ["beta", "alpha"]
    assert threads(status__exact="waiting") == threads(graph="refund") == threads(q=" BET ") == ["beta"]
    assert threads(q=str(mapped.pk)) == threads(q=str(mapped.pk)[-8:]) == ["alpha"]


@pytest.mark.parametrize("few", [1, 2, 3])
def test_a_search_finds_every_match_whether_they_are_few_or_many(client, operator, monkeypatch, few):
    monkeypatch.setattr("agentflow.admin.lists.base._MOST_MATCHES_KEPT", few)
    graph, threads = refunds(), ["lot-1", "lot-2", "other", "lot-3"]
    for thread in threads:
        runs.invoke(graph, {"amount": 1}, thread=thread)
    listed = read(client, RUNS, q="lot").text("result_list").split()
    assert [word for word in listed if word in threads] == ["lot-3", "lot-2", "lot-1"]


@pytest.mark.parametrize("path", ["run/", "pendingresponse/", "tag/", "run/overview/", "run/overview/?graph=refund"])
def test_more_rows_take_no_more_queries(client, operator, path):
    graph, counts = refunds(), []
    for batch in (1, 4):
        for _ in range(batch):
            runs.invoke(graph, {"amount": 1}, by=StaffFactory())
            runs.cancel(runs.invoke(graph, {"amount": 1}))
        with CaptureQueriesContext(connection) as queries:
            read(client, f"/admin/agentflow/{path}")
        counts.append(len(queries))
    assert counts[0] == counts[1]


def test_a_bulk_retry_reruns_failed_runs_but_not_past_the_cap(client, operator, monkeypatch):
    outcomes = iter([0, 0, 1, 1])
    graph = one_step(lambda: {"size": 1 // next(outcomes)})
    data = {"action": "retry", "select_across": 1, "_selected_action": runs.invoke(graph).pk, "index": 0}
    runs.invoke(graph)
    with monkeypatch.context() as patch:
        patch.setattr("agentflow.admin.bulk.MOST_AT_ONCE", 1)
        assert "Nothing was changed." in Page(client.post(RUNS, data, follow=True)).text("main")
    page = Page(client.post(RUNS, data))
    assert Run.objects.filter(status="failed").count() == 2
    confirm(client, page)
    testing.drain()
    assert Run.objects.filter(status="completed").count() == 2


def test_the_overview_gives_each_nodes_times_failures_and_cost(client, operator):
    def work(size, ctx):
        if size == 0 or (size == 1 and ctx.attempt == 1):
            raise TimeoutError

    graph = one_step(work, retry=Retry(2, delay=0), cost=0.5)
    for size in range(21):
        run = runs.invoke(graph, {"size": size})
        Checkpoint.objects.filter(run=run, kind="step").update(seconds=size)
    cut_short = runs.start(graph, {"size": 2})
    Run.objects.filter(pk=cut_short.pk).update(status="running", leased=True)
    runs.cancel(cut_short)
    page = read(client, f"{RUNS}overview/", graph="single")
    assert "Failed 1 Completed 20" in page.text()
    assert page.text("af-nodes").endswith("work 20 10 s 19 s 3 11.50")


def test_the_banners_query_agrees_with_who_can_answer(client, operator):
    lone, gone = StaffFactory(groups=["lone"]), StaffFactory(groups=["former"], is_active=False)
    Group.objects.create(name="empty")
    cases = {
        "group": {},
        "named": {"assign": lambda: lone},
        "starter": {"assign": "lone"},
        "webhook": {"assign": False},
        "x_empty": {"assign": "empty"},
        "x_typo": {"assign": "manager"},
        "x_inactive": {"assign": lambda: [gone, "former"]},
        "x_barred": {"assign": lambda: [lone, "lone"], "allow_starter": False},
        "x_quorum": {"assign": "lone", "quorum": 2},
        "x_permission": {"assign": None},
    }
    asked = {
        name: runs.invoke(refunds(name, **how), {"amount": 1}, by=lone).pending.get() for name, how in cases.items()
    }
    reviews.answer(asked["x_quorum"], by=lone)

    def stuck():
        return {PendingResponse.objects.get(pk=pk).run.graph for pk, _title in unanswerable(operator, 100)}

    assert stuck() == {name for name in cases if name.startswith("x_")}
    assert stuck() == {name for name, one in asked.items() if not audience.answerers(one)} - {"webhook"}
    assert "Nobody can answer: Refund $1?" in read(client, page_of(asked["x_typo"].run)).text()
    assert "Nobody can answer" not in read(client, page_of(asked["group"].run)).text()
    assert "6 responses" in read(client, "/admin/agentflow/pendingresponse/", answerers="nobody").text()
    SuperuserFactory()
    assert "x_permission" not in stuck()


def test_a_list_of_unanswerable_questions_says_when_it_is_cut_to_the_oldest(client, operator, monkeypatch):
    monkeypatch.setattr("agentflow.admin.lists.responses.MOST_LISTED_STUCK", 2)
    graph = refunds(assign="typo")
    for amount, is_cut in ((1, False), (2, False), (3, True)):
        runs.invoke(graph, {"amount": amount})
        page = read(client, "/admin/agentflow/pendingresponse/", answerers="nobody")
        assert ("Only the oldest 2" in page.text("main")) == is_cut
    assert [f"${amount}?" in page.text("result_list") for amount in (1, 2, 3)] == [True, True, False]


def test_the_start_form_starts_one_run_however_often_it_is_sent(client, operator):
    refunds()
    url = f"{RUNS}add/?graph=refund"
    data = typed(read(client, url), {"amount": "12.50"})
    assert client.post(url, data).url == client.post(url, data).url == page_of(Run.objects.get())
    run = Run.objects.get()
    assert (str(run.state["amount"]), list(run.state), run.started_by) == ("12.50", ["amount"], operator)


def test_only_a_graph_that_declares_its_inputs_can_be_started(client, operator):
    looping()
    assert "Looping" not in read(client, f"{RUNS}add/").text()
    assert client.post(f"{RUNS}add/?graph=looping", {}).status_code == 404


def test_someone_elses_thread_is_not_taken_or_continued(client, operator):
    runs.invoke(refunds(), {"amount": 1}, thread="theirs", by=operator)
    runs.invoke(one_step(lambda: None, graph_options={"release": False}), thread="theirs", by=operator)
    client.force_login(StaffFactory(permissions=["add_run"]))
    assert (
        "has not ended"
        in Page(client.post(f"{RUNS}add/?graph=refund", {"thread": "theirs", "value-amount": "5"})).text()
    )
    assert "someone else's run" in Page(client.post(f"{RUNS}add/?graph=single", {"thread": "theirs"})).text()
    assert Run.objects.count() == 2
