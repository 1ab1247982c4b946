"""The operators' pages say what was committed, and who did it."""

from decimal import Decimal
from io import StringIO
from typing import TypedDict

import pytest
from django.core.management import call_command
from pydantic_ai import Tool

from agentflow import END, START, Graph, Limit, Retry, Review, Wait, register, reviews, runs, testing
from agentflow.models import Run
from tests.admin.flows import RUNS, State, confirm, one_step, page_of, routing
from tests.admin.test_run_page import nodes
from tests.agents.scripts import Script, call
from tests.agents.wrapped.helpers import invoke, pay
from tests.inbox.flows import asking, refunds
from tests.inbox.reading import Page, read, typed
from tests.support.factories import StaffFactory, SuperuserFactory, UserFactory


def fail():
    raise TimeoutError("The bank is slow")


def line(name, **steps):
    graph = Graph(name, State)
    for step, action in steps.items():
        graph.add(step, action)
    graph.edge(START, *steps, END)
    return register(graph)


def fanned(action, **options):
    graph = Graph("fanned", State)
    graph.add("plan", lambda: None)
    graph.add("each", action, **options)
    graph.add("report", fail)
    graph.edge(START, "plan")
    graph.map("plan", "each", over="items", item="item", join="report")
    graph.edge("each", "report", END)
    return register(graph)


def activity(client, run, **query):
    """Oldest first, without the times."""
    page = client.get(page_of(run), query)
    return [(one.text, one.by) for one in reversed(page.context["activity"])]


def test_every_act_on_a_review_names_its_people(client, operator):
    ann, bob, cy = (StaffFactory(username=name, groups=["managers"]) for name in ("ann", "bob", "cy"))
    run = runs.invoke(refunds(quorum=2, delegate=True), {"amount": 5})
    pending = run.pending.get()
    for _renewal in range(2):
        reviews.claim(pending, by=cy)
    reviews.unclaim(pending, by=None)
    reviews.reassign(pending, [ann, "managers"], by=cy)
    for user in (ann, bob):
        reviews.answer(pending, by=user)
    runs.advance(run)
    fork = runs.fork(run.history()[0], by=operator)
    assert activity(client, run) == [
        ("Asked: Refund $5?", ""),
        ("Claimed", "cy"),
        ("Ended the claim of cy", "the application"),
        ("Reassigned to ann, the group “managers”: Refund $5?", "cy"),
        ("Approved", "ann"),
        ("Approved", "bob"),
        ("Completed", ""),
        ("Fork b was started from this run", "olga"),
    ]
    assert "pay Approved by ann, bob" in read(client, page_of(run)).text("af-timeline")
    page = read(client, page_of(fork))
    assert "by olga" in page.text("af-title") and "Forked by olga" in page.text("af-timeline")
    assert "Fork b from Input by olga" in page.text("af-forks")
    runs.cancel(fork)
    runs.erase(run, by=ann)
    assert activity(client, fork) == [("Forked", ""), ("Cancelled", ""), ("Erased", "ann")]


def test_every_act_on_a_run_names_its_person(client, operator):
    run = runs.invoke(line("listening", listen=Wait(), work=lambda: None, pay=fail), thread="one")
    for verb in (runs.pause, runs.pause, runs.resume, runs.pause):
        verb(run, by=operator)
    runs.send("listening", "one", "listen", by=UserFactory(username="sam"))
    runs.advance(runs.resume(runs.advance(run), {"size": 2}, step=True, by=operator))
    runs.advance(runs.resume(run))
    runs.advance(runs.retry(run, by=operator))
    runs.release(run, by=operator)
    assert [one for one in activity(client, run) if one[1]] == [
        ("Asked to pause", "olga"),
        ("Resumed before it had paused", "olga"),
        ("Asked to pause", "olga"),
        ("Message sent", "sam"),
        ("Edited size", "olga"),
        ("Resumed for one step", "olga"),
        ("Resumed", "the application"),
        ("Retried", "olga"),
        ("Released", "olga"),
    ]
    assert "Failed Released" in read(client, page_of(run)).text("af-title")
    assert "Failed Released" in read(client, RUNS).text("result_list")


def test_no_flood_of_events_puts_an_act_out_of_reach(client, operator):
    def chatter(ctx):
        for number in range(310):
            ctx.emit({"number": number})

    run = runs.invoke(one_step(chatter), pause_before=["work"])
    page = read(client, page_of(runs.advance(runs.resume(run, by=operator))))
    assert "?log=1#af-events" in page.links()
    assert ("Resumed", "olga") in activity(client, run, log=1)
    assert "It left the state as it was" in page.text("af-changes")


def test_going_on_from_a_later_step_shows_what_was_skipped_and_by_whom(client, operator):
    run = runs.invoke(line("paying", pay=fail, report=lambda: None))
    assert nodes(read(client, page_of(run)), "af-failed") == {"pay"}
    runs.edit(run, None, goto="report", by=operator)
    page = read(client, page_of(runs.edit(run, {"size": 1})))
    assert (nodes(page, "af-failed"), nodes(page, "af-waiting")) == (set(), {"report"})
    assert "The bank is slow. An edit has moved it on to report" in page.text("af-status")
    page = read(client, page_of(runs.advance(runs.retry(run))))
    assert "by olga Skipped pay, and moved on to report" in page.text("af-timeline")
    assert ("Edited. Skipped pay, and moved on to report", "olga") in activity(client, run)


def test_a_pause_follows_an_edit_that_changes_the_route(db):
    run = runs.invoke(routing(), {"size": 1}, pause_before=["small"])
    pause = run.pending.get()
    assert runs.edit(run, {"size": 2}).pending.get() == pause
    run = runs.edit(run, {"size": 500})
    assert (run.status, run.reason, run.pending.get().title) == ("waiting", *["Paused before large"] * 2)
    assert runs.advance(runs.resume(run)).history()[-1].node == "large"


def test_every_failed_branch_can_be_reached(client, operator):
    run = runs.invoke(fanned(fail), {"items": list(range(33))})
    page, edits = read(client, page_of(run)), []
    for following in ("?branches=6", "?branches=31", None):
        edits += [link for link in page.links() if link.endswith("/edit/")]
        assert [link for link in page.links() if link.startswith("?branches=") and "&" not in link] == [
            following
        ] * bool(following)
        page = read(client, page_of(run) + (following or "?branches=99999999999999999999"))
    assert edits == [f"{RUNS}{child.pk}/edit/" for child in run.children.order_by("position")]


def test_branches_that_disagree_are_linked_with_the_way_to_mend_them(client, operator):
    graph = Graph("disagreeing", State)
    graph.add("plan", lambda: None)
    graph.add("left", lambda: {"size": 1})
    graph.add("right", lambda: {"size": 2})
    graph.add("report", lambda: None)
    graph.edge(START, "plan")
    graph.parallel("plan", ["left", "right"], join="report")
    graph.edge("left", "report")
    graph.edge("right", "report", END)
    run = runs.invoke(register(graph))
    page = read(client, page_of(run))
    assert "and then retry. left · Edit this branch's state right · Edit" in page.text("af-status")
    edit = next(link for link in page.links() if link.endswith("/edit/"))
    preview = Page(client.post(edit, typed(read(client, edit), {"size": "2"})))
    client.post(edit, typed(preview, confirm=preview.button("confirm")))
    run = runs.advance(runs.retry(run))
    assert (run.status, run.state["size"]) == ("completed", 2)


def select(client, action, *chosen):
    return Page(client.post(RUNS, {"action": action, "_selected_action": [run.pk for run in chosen]}, follow=True))


def test_a_bulk_cancel_asks_first_acts_once_and_names_what_it_leaves(client, operator):
    graph = refunds()
    first, second, ended = (runs.invoke(graph, {"amount": 1}, thread=name) for name in ("one", "two", "ended"))
    page = select(client, "cancel", first, second, runs.cancel(ended))
    assert page.text("af-left") == "“Refund · ended” is left alone. Its status is now: Cancelled."
    assert Run.objects.filter(status="waiting").count() == 2
    runs.cancel(second, by=UserFactory(username="sam"))
    left = "“Refund · {}” is left alone. Its status is now: Cancelled. {} has cancelled it."
    assert confirm(client, page) == [left.format("two", "sam"), "Cancelled 1 run."]
    assert confirm(client, page) == [left.format("two", "sam"), left.format("one", "olga")]


def test_a_bulk_retry_passes_only_the_failures_that_it_listed(client, operator):
    graph = one_step(fail)
    first, second = (runs.invoke(graph, thread=name) for name in ("one", "two"))
    page = select(client, "retry", first, second)
    assert page.text("af-chosen").count("The bank is slow") == 2
    runs.advance(runs.retry(second, by=UserFactory(username="sam")))
    left = "“Single · two” is left alone. Its status is now: Failed. sam has retried it."
    assert confirm(client, page) == [left, "Retrying 1 run."]
    testing.drain()
    assert len(confirm(client, page)) == 2
    assert [run.attempt for run in Run.objects.all()] == [2, 2]


@pytest.mark.parametrize(
    ("path", "found"),
    [
        ("run/", ["3720", "3,720.50", "SAM", "rejected", "ann oakline"]),
        ("pendingresponse/", ["3720", "3720.50", "ann", "Rejected", "warranty"]),
        ("tag/", ["rejected", "ours"]),
    ],
)
def test_what_a_list_shows_can_be_found(client, operator, path, found):
    graph = asking(Review("Pay {reply} ${amount:,}?", assign="managers"))
    given = {"amount": Decimal("3720.50"), "reply": "Oakline"}
    ours = runs.invoke(graph, given, thread="ours", by=UserFactory(username="sam"))
    reviews.answer(
        ours.pending.get(), "reject", comment="No warranty.", by=UserFactory(username="ann", groups=["managers"])
    )
    other = runs.invoke(graph, {"amount": 1, "reply": "Elm"}, thread="other")
    reviews.answer(other.pending.get(), by=None)
    runs.advance(other)

    def listed(text):
        rows = client.get(f"/admin/agentflow/{path}", {"q": text}).context["cl"].result_list
        return [getattr(row, "run_id", row.pk) for row in rows]

    assert {text: listed(text) for text in found} == {text: [ours.pk] for text in found}
    assert (listed("refund"), listed("elm oakline")) == ([other.pk, ours.pk], [])


def test_the_overview_keeps_failures_and_cost_whatever_became_of_the_run(client, operator):
    graph = one_step(fail, cost=1, retry=Retry(2, delay=0))
    retried, running, skipped = (runs.invoke(graph) for _ in range(3))
    runs.cancel(runs.retry(retried))
    Run.objects.filter(pk=runs.retry(running).pk).update(status="running", leased=True)
    runs.cancel(running)
    runs.advance(runs.retry(runs.edit(skipped, None, goto=END)))
    page = read(client, f"{RUNS}overview/", graph="single")
    assert sum(run.spent for run in Run.objects.all()) == 6
    assert page.text("af-nodes").endswith("work 0 — — 6 6.00")
    assert "those runs have spent 6.00" in page.text()


def test_a_map_that_is_partly_undone_says_how_far(client, operator):
    stuck = {1}

    def refund(item):
        if item in stuck:
            fail()

    run = runs.advance(runs.cancel(runs.invoke(fanned(lambda: None, undo=refund), {"items": [1, 2, 3]}), by=operator))
    page = read(client, page_of(run))
    assert (nodes(page, "af-undone"), nodes(page, "af-part-undone")) == (set(), {"each"})
    assert "2 of 3 undone" in page.text("af-drawing")
    assert ("Cancelled, and to be undone", "olga") in activity(client, run)
    stuck.clear()
    assert nodes(read(client, page_of(runs.advance(runs.retry(run)))), "af-undone") == {"each"}


def test_a_maps_parent_says_which_limit_its_branches_wait_for(client, operator):
    run = runs.invoke(fanned(lambda: None, limits=[Limit("bank", rate=1, per=3600)]), {"items": [1, 2, 3]})
    reason = "Waiting for the limit bank (1 in 3600 s). Branches in line: 2"
    assert reason in read(client, RUNS).text("result_list")
    for arguments in (["list"], ["show", str(run.pk)]):
        call_command("agentflow", *arguments, stdout=(out := StringIO()))
        assert reason in out.getvalue()


def test_a_wrapped_agents_timeline_names_its_tools(client, operator):
    run = invoke(Script(call("pay", amount=20), "Paid."), Tool(pay, requires_approval=True))
    reviews.answer(run.pending.get(), by=SuperuserFactory(username="ann"))
    text = read(client, page_of(runs.advance(run))).text("af-timeline")
    assert "pay Approved by ann" in text and "ask again not needed" in text and "tool pay messages" in text
    assert "skipped" not in text


def test_a_conversations_total_has_what_its_replies_leave_out(client, operator):
    class Talk(TypedDict):
        messages: list[dict]

    def delegate(ctx):
        ctx.spend(Decimal("0.5"))
        return {"messages": [{"role": "assistant", "content": "Done.", "cost": "0.2"}]}

    graph = Graph("talking", Talk)
    graph.add("delegate", delegate)
    graph.edge(START, "delegate", END)
    text = read(client, page_of(runs.invoke(register(graph)))).text("af-conversation")
    assert "these replies cost 0.20 In all, this run has spent 0.50" in text


def test_a_lowered_payment_is_not_listed_or_logged_as_approved_in_full(client, operator):
    run = runs.invoke(refunds(), {"amount": Decimal("840.00")})
    reviews.answer(run.pending.get(), by=UserFactory(username="ann", groups=["managers"]), changes={"amount": 500})
    for query in ({}, {"q": "500"}):
        listed = read(client, "/admin/agentflow/pendingresponse/", **query).text("result_list")
        assert "Amount 500.00 (was 840.00), asked as “Refund $840.00?” Refund Approved" in listed
    assert ("Approved, having changed amount", "ann") in activity(client, run)


def test_a_run_that_is_left_alone_is_told_by_its_last_act(client, operator):
    run = runs.advance(runs.retry(runs.invoke(one_step(fail), thread="one"), by=operator))
    runs.release(run, by=UserFactory(username="sam"))
    page = select(client, "retry", run, runs.invoke(run.graph))
    assert page.text("af-left").endswith("Failed and released. sam has released it.")


def test_an_error_that_ends_a_sentence_keeps_one_full_stop_when_an_edit_moves_on(db):
    def refuse():
        raise ValueError("It is paid.")

    run = runs.edit(runs.invoke(line("paying", pay=refuse, report=lambda: None)), None, goto="report")
    assert run.reason.endswith("It is paid. An edit has moved it on to report")


def test_the_edit_page_names_its_branch_and_speaks_of_a_question_only_if_one_is_open(client, operator):
    def lede(run):
        return read(client, f"{RUNS}{run.pk}/edit/").text()

    assert "asked afresh" in lede(runs.invoke(refunds(), {"amount": 1}))
    failed = runs.invoke(fanned(fail), {"items": [1]})
    said = lede(Run.objects.get(parent=failed))
    assert "to one branch of the run" in said and "asked afresh" not in said


@pytest.mark.parametrize(("goto", "skipped"), [("report", "pay tell"), (END, "pay tell report"), ("check", "pay")])
def test_every_skipped_step_is_named_in_the_preview_and_the_history(client, operator, goto, skipped):
    run = runs.invoke(line("paying", check=lambda: None, pay=fail, tell=lambda: None, report=lambda: None))
    url = f"{RUNS}{run.pk}/edit/"
    assert Page(client.post(url, read(client, url).fields | {"goto": goto})).text("af-skipped") == skipped
    runs.edit(run, None, goto=goto)
    assert f"Skipped {skipped.replace(' ', ', ')}, and moved on" in read(client, page_of(run)).text("af-timeline")


def test_only_a_list_that_hides_something_offers_to_show_all(client, operator):
    runs.invoke(line("paying", pay=fail))
    assert ["Show all" in read(client, RUNS, **query).text() for query in ({}, {"q": "x"})] == [False, True]
