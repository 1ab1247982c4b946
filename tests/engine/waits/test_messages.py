"""`Wait` and `runs.send`."""

from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import transaction

from agentflow import END, START, Conflict, InvalidGraph, InvalidState, Wait, runs, upkeep
from agentflow.models import Run
from agentflow.models.message import Delivery, Message
from agentflow.testing import assert_path, drain
from tests.support.kit import after, ask, build, chain, decide, deploy, each, events, fan, flow, fresh, node

pytestmark = pytest.mark.django_db
DAY = timedelta(days=1)


def wait(name="news", into="text", **options):
    return node(name, Wait(into, **options))


def send(value="hello", name="news", **options):
    run = runs.send("flow", "t", name, value, **options)
    drain()
    return fresh(run)


def begin(graph, given=None, **options):
    return runs.invoke(graph, given, thread="t", **options)


def two_in_a_loop():
    graph = build(wait(into="log"))
    graph.edge(START, "news")
    graph.route("news", lambda log: len(log) < 2, {True: "news", False: END})
    return deploy(graph)


def test_a_run_waits_for_its_message():
    run = begin(flow(wait(into="amount"), "after"))
    assert (run.status, run.reason, run.due) == ("waiting", "Waiting for the message news", None)

    run = send("12.5")
    assert (run.status, run.state["amount"], after(run, "news").kind) == ("completed", Decimal("12.5"), "message")
    assert [event.kind for event in events(run)] == ["started", "waiting", "received", "step", "completed"]
    assert_path(run, ["news", "after"])


def test_early_messages_are_kept_and_taken_oldest_first():
    run = runs.start(two_in_a_loop(), thread="t")
    for text in "abc":
        runs.send("flow", " t ", "news", [text])
    drain()
    assert (fresh(run).state["log"], fresh(run).unread) == (["a", "b"], 1)


def test_a_repeated_key_does_nothing_even_after_the_end_and_under_a_later_run():
    first = begin(two_in_a_loop())
    for text in "aab":
        send([text], idempotency_key=text)
    assert fresh(first).state["log"] == ["a", "b"]

    later = begin("flow")
    assert send(["a"], idempotency_key="a") == first
    assert fresh(later).state["log"] == []


def test_each_branch_of_a_map_gets_its_own():
    run = begin(each(wait(into="log", match=lambda item: item)), {"items": [1, 2, 3]})
    for match in (3, " 1 ", 9):
        send([f"for {match}"], match=match)
    assert fresh(run).reason == "Waiting for the message news (2)"
    assert send(["for 2"], match="2").state["log"][1:-1] == ["for  1 ", "for 2", "for 3"]


def test_branches_with_no_match_take_one_each():
    begin(each(wait(into="log")), {"items": [1, 2]})
    for text in "ab":
        run = runs.send("flow", "t", "news", [text])
    drain()
    assert sorted(fresh(run).state["log"][1:-1]) == ["a", "b"]


def test_a_wait_is_named_at_any_depth_or_by_its_path():
    inner = chain(wait())
    begin(flow(node("one", inner), node("two", inner), node("three", chain(wait("other")))))
    with pytest.raises(InvalidState, match="one/news, two/news"):
        send()
    for name in ("other", "two/news", "one/news"):
        run = send(name, name)
    assert (run.status, run.state["text"]) == ("completed", "other")


def test_a_renamed_wait_takes_what_was_sent_before_and_after():
    run = begin(flow(wait("old"), wait("early")))
    send("second", "early")
    flow(node("new", Wait("text"), aliases=["old"]), node("late", Wait("other"), aliases=["early"]))
    send("first", "new")
    assert (fresh(run).state["text"], fresh(run).state["other"]) == ("first", "second")


def test_a_deadline_rejects_or_goes_to_its_node():
    run = begin(flow(wait(deadline=DAY)))
    drain(advance=DAY)
    assert (fresh(run).status, fresh(run).reason) == ("rejected", "The message news did not come in time")
    with pytest.raises(Conflict, match="rejected"):
        send()

    graph = build(wait(deadline=DAY, on_deadline="chase"), "chase")
    graph.edge(START, "news", END)
    graph.edge("chase", "news")
    run = begin(deploy(graph))
    drain(advance=DAY)
    drain(advance=DAY)
    assert send().state == {"log": ["chase", "chase"], "text": "hello"}


def test_a_message_counts_until_a_worker_has_processed_the_deadline():
    run = begin(flow(wait(deadline=DAY)))
    Run.objects.update(due=1)
    assert (send(), fresh(run).status) == (run, "completed")


def test_a_fork_from_before_the_wait_gets_the_message_again_and_one_from_after_does_not():
    run = begin(two_in_a_loop())
    send(["a"])
    before, behind = (runs.fork(checkpoint) for checkpoint in fresh(run).history())
    runs.cancel(run)
    send(["b"])
    assert fresh(before).state["log"] == fresh(behind).state["log"] == ["a", "b"]

    late = runs.advance(runs.fork(fresh(run).head))
    assert late.state["log"] == ["a", "b"]


def test_a_fork_inside_a_branch_keeps_what_its_sibling_took():
    run = begin(fan([wait(into="log")], ["a", ask()]))
    send(["once"])
    fork = runs.advance(runs.fork(after(run.children.get(position=1), "a")))
    assert (decide(fork).state["log"].count("once"), fresh(fork).unread) == (1, 0)


def test_a_later_run_never_sees_an_earlier_ones_message():
    first = begin(flow(ask(), wait()))
    second = runs.start("flow", thread="t", if_busy="enqueue")
    assert send() == first
    runs.cancel(first)
    drain()
    assert decide(fresh(second)).status == "waiting"


def test_a_message_is_stored_with_the_callers_transaction():
    run = begin(flow(wait()))
    with transaction.atomic():
        runs.send("flow", "t", "news", "x")
        transaction.set_rollback(True)
    drain()
    assert (fresh(run).status, Message.objects.count()) == ("waiting", 0)


def test_an_edit_mends_a_message_that_the_route_refuses():
    graph = build(wait())
    graph.edge(START, "news")
    graph.route("news", lambda text: int(text) and END, [END])
    begin(deploy(graph))
    run = send()
    assert (run.status, run.state["text"]) == ("failed", "hello")
    assert runs.advance(runs.retry(runs.edit(run, {"text": "1"}))).status == "completed"


@pytest.mark.parametrize(
    ("arguments", "options", "error", "words"),
    [
        (("t", "new", 1), {"match": 1}, InvalidState, "no Wait named 'new'. Did you mean 'news'"),
        (("t", "news", "many"), {"match": 1}, InvalidState, "Invalid value for 'n'"),
        (("t", "news", 1), {}, InvalidState, "match"),
        (("", "news", 1), {"match": 1}, InvalidState, "thread"),
        (("other", "news", 1), {"match": 1}, Run.DoesNotExist, "has no run"),
    ],
)
def test_a_bad_message_is_refused_by_name_and_stores_nothing(arguments, options, error, words):
    begin(flow(wait(into="n", match=lambda: 1)))
    with pytest.raises(error, match=words):
        runs.send("flow", *arguments, **options)
    assert not Message.objects.exists()


def test_max_messages(settings):
    settings.AGENTFLOW = {"MAX_MESSAGES": 2}
    begin(flow(ask(), wait()))
    send(), send()
    with pytest.raises(Conflict, match="MAX_MESSAGES"):
        send()
    assert Message.objects.count() == 2


@pytest.mark.parametrize(
    "options",
    [{"into": "txt"}, {"match": lambda nothing: 1}, {"deadline": 1, "on_deadline": "x"}, {"on_deadline": "x"}],
)
def test_a_bad_wait_is_refused_before_it_runs(options):
    with pytest.raises(InvalidGraph, match=r"txt|nothing|'x'|needs a deadline"):
        flow(wait(**options))


def test_prune_takes_the_messages():
    begin(flow(wait()))
    send()
    assert sum(upkeep.prune(timedelta(0))) == 1
    assert not Message.objects.exists() and not Delivery.objects.exists()


def test_a_paused_branch_keeps_no_message_from_its_sibling():
    run = begin(each(wait(into="log")), {"items": [1, 2]})
    first, second = run.children.order_by("id")
    runs.pause(first)
    send(["a"])
    assert [fresh(child).status for child in (first, second)] == ["waiting", "completed"]


def test_a_fork_from_an_upgrade_during_a_split_gets_its_branches_messages_again():
    run = begin(fan([wait()], ["b"]))
    fan([wait()], ["b"], version=2, upgrade=lambda old, stored: stored)
    [upgrade] = [one for one in send().history() if one.kind == "edit"]
    assert fresh(run).status == runs.advance(runs.fork(upgrade)).status == "completed"


def test_a_key_is_remembered_when_the_fork_that_got_it_has_been_deleted():
    run = runs.cancel(begin(flow(wait(), ask())))
    fork = runs.fork(run.head)
    send(idempotency_key="event")
    runs.cancel(fork), runs.fork(run.head)
    assert fork.delete()[1]["agentflow.Run"] == 1
    assert (send(idempotency_key="event"), Message.objects.count()) == (run, 1)
