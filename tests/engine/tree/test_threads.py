"""Starting runs: input, threads, tags, idempotency and memory."""

from contextlib import suppress
from decimal import Decimal

import pytest
from django.db import transaction

from agentflow import AgentflowError, Conflict, InvalidState, ThreadBusy, runs
from agentflow.models import Checkpoint, Run, Tag
from agentflow.testing import drain
from tests.support.factories import AccountFactory, UserFactory
from tests.support.kit import after, ask, boom, decide, fan, flow, fresh, node

pytestmark = pytest.mark.django_db


def hear(text):
    return boom() if text == "boom" else {"log": [text], "total": 1}


def say(text, **options):
    return runs.invoke("flow", {"text": text}, **{"thread": "t", **options})


def test_start_queues_a_run_on_a_thread_of_its_own():
    flow("a")
    user = UserFactory()
    run = runs.start("flow", {"n": 1}, by=user)
    assert (run.status, run.graph, run.thread, run.fork_label) == ("queued", "flow", str(run.id), "a")
    assert (run.started_by, run.next, run.state, run.parent, run.spent) == (user, ["a"], {"n": 1, "log": []}, None, 0)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"input": {"n": "x"}}, "'n'"),
        ({"input": {"text": "x"}}, "'text'"),
        ({"input": {"nope": 1}}, "'nope'"),
        ({"input": [1]}, "list"),
        ({"thread": "x" * 5000}, "thread"),
        ({"thread": "a\x00b"}, "thread"),
        ({"thread": ""}, "thread"),
        ({"idempotency_key": ""}, "idempotency_key"),
        ({"if_busy": "enque"}, "'enqueue'"),
        ({"budget": -1}, "budget"),
        ({"pause_before": ["drfat"]}, "'draft'"),
        ({"by": "alice"}, "by"),
    ],
)
def test_a_bad_start_names_the_cause_and_writes_nothing(arguments, named):
    with pytest.raises(AgentflowError, match=named):
        runs.start(flow("draft", inputs=["n"]), **arguments)
    assert not Run.objects.exists() and not Checkpoint.objects.exists()


def test_a_bad_start_replaces_nothing():
    run = runs.start(flow("a"), thread="t")
    with pytest.raises(InvalidState):
        runs.start("flow", {"n": "x"}, thread="t", if_busy="replace")
    assert fresh(run).status == "queued"


def test_verbs_roll_back_with_the_callers_transaction():
    waiting = runs.invoke(flow(ask()))
    with suppress(ValueError), transaction.atomic():
        runs.start("flow", thread="t")
        runs.edit(waiting, {"n": 1})
        runs.cancel(waiting)
        boom()
    assert (Run.objects.get().status, Tag.objects.count()) == ("waiting", 0)
    assert decide(waiting).state == {"log": []}


def test_each_ending_leaves_the_next_tag_and_an_empty_thread():
    flow(hear, ask())
    assert runs.tag("flow", "t") is None
    ended = [decide(say("a")), decide(say("b"), "reject"), runs.cancel(say("c"))]
    tags = [runs.tag("flow", "t", version) for version in (1, 2, 3)]
    assert [tag.outcome for tag in tags] == ["completed", "rejected", "cancelled"]
    assert [(tag.run, tag.checkpoint, tag.history()) for tag in tags] == [(r, r.head, r.history()) for r in ended]
    assert [tag.checkpoint.state["log"] for tag in tags] == [["a"], ["b"], ["c"]]
    assert (runs.tag("flow", "t"), runs.tag("flow", "t", 4), list(runs.incomplete())) == (tags[2], None, [])


def test_a_thread_is_a_graph_plus_a_key():
    one, two = flow(ask(), name="one"), flow(ask(), name="two")
    held = [runs.start(one, thread="t"), runs.start(two, thread="t"), runs.start(one, thread="T")]
    assert (list(runs.incomplete()), list(runs.incomplete(two))) == (held, [held[1]])
    with pytest.raises(ThreadBusy):
        runs.start(one, thread=" t\r\n")


@pytest.mark.parametrize("text", ["waits", "boom"])
def test_a_waiting_or_failed_run_holds_its_thread(text):
    flow(hear, ask())
    first = say(text)
    with pytest.raises(ThreadBusy) as caught:
        say("next")
    assert caught.value.run == say("next", if_busy="join") == first
    second = say("next", if_busy="replace")
    assert (fresh(first).status, first.pending.count(), second.state["log"]) == ("cancelled", 0, ["next"])
    assert runs.tag("flow", "t").outcome == "cancelled"


def test_enqueued_runs_take_their_turns_in_order():
    flow(hear, ask())
    line = [say(text, if_busy="enqueue") for text in "abcd"]
    assert [run.status for run in line] == ["waiting", "queued", "queued", "queued"]
    assert line[1].reason and line[1].history() == []
    runs.cancel(line[1])
    for run, text in zip([line[0], *line[2:]], "acd", strict=True):
        drain()
        assert [one for one in line if one.pending.exists()] == [run]
        assert decide(run).state["log"] == [text]
    assert [runs.tag("flow", "t", version).run for version in (1, 2, 3)] == [line[0], *line[2:]]


def test_replace_cancels_the_whole_line():
    flow(hear, ask())
    line = [say(text, if_busy="enqueue") for text in "abc"]
    last = say("d", if_busy="replace")
    drain()
    assert [fresh(run).status for run in (*line, last)] == ["cancelled"] * 3 + ["waiting"]


def test_releasing_a_failed_run_tags_its_error_and_lets_the_next_begin():
    flow(hear)
    failed, waiting = say("boom"), say("b", if_busy="enqueue")
    assert (waiting.status, runs.tag("flow", "t")) == ("queued", None)
    runs.release(failed)
    tag = runs.tag("flow", "t")
    assert (tag.outcome, tag.error) == ("failed", "ValueError: boom")
    assert runs.advance(waiting).status == "completed"
    for verb in (runs.retry, runs.release, runs.cancel):
        with pytest.raises(Conflict):
            verb(failed)


def test_release_on_error_frees_the_thread_at_once():
    fan([hear], ["b"], release_on_error=True)
    assert (say("boom").status, say("fine").status) == ("failed", "completed")
    assert [runs.tag("flow", "t", version).outcome for version in (1, 2)] == ["failed", "completed"]


def test_forks_hold_the_thread_until_all_have_ended():
    flow(hear, ask())
    first = say("a")
    second, third = (runs.advance(runs.fork(after(first, "hear"))) for _ in range(2))
    assert say("x", if_busy="join") == third
    waiting = say("x", if_busy="enqueue")
    for run in (second, first, third):
        assert runs.advance(waiting).status == "queued"
        decide(run)
    assert runs.advance(waiting).status == "waiting"
    assert [runs.tag("flow", "t", version).run.fork_label for version in (1, 2, 3)] == ["b", "a", "c"]


def test_the_newest_holder_may_be_a_fork_of_an_older_run():
    flow(hear, ask())
    first, second = say("a"), say("b", if_busy="enqueue")
    decide(first)
    fork = runs.fork(after(first, "hear"))
    assert runs.start("flow", thread="t", if_busy="join") == fork
    say("x", if_busy="replace")
    assert [fresh(run).status for run in (second, fork)] == ["cancelled"] * 2


def test_an_idempotency_key_returns_the_first_run_even_a_finished_one():
    flow("a")
    first = runs.start("flow", {"n": 1, "amount": Decimal(2)}, thread="t", idempotency_key="k")
    for _ in range(2):
        again = runs.start("flow", {"amount": "2", "n": 1}, thread="t", idempotency_key="k", if_busy="replace")
        assert (again, Run.objects.count()) == (first, 1)
        drain()
    assert again.status == "completed"
    with pytest.raises(Conflict):
        runs.start("flow", {"n": 2, "amount": Decimal(2)}, thread="t", idempotency_key="k")


def test_an_idempotency_key_belongs_to_one_graph_and_user():
    graphs, users = [flow("a"), flow("a", name="two")], [None, UserFactory(), UserFactory()]
    assert len({runs.start(graph, by=user, idempotency_key="k") for graph in graphs for user in users * 2}) == 6


def test_a_refused_start_does_not_use_up_its_key():
    holder = runs.start(flow("a"), thread="t")
    with pytest.raises(ThreadBusy):
        runs.start("flow", thread="t", idempotency_key="k")
    runs.advance(holder)
    assert runs.start("flow", thread="t", idempotency_key="k") != holder


def test_an_unreleased_thread_remembers_until_it_is_released():
    flow(hear, release=False)
    say("a")
    second = say("b")
    assert (second.state["log"], second.state["total"], runs.tag("flow", "t")) == (["a", "b"], 2, None)
    assert say("elsewhere", thread="u").state["log"] == ["elsewhere"]
    runs.release(second)
    assert runs.tag("flow", "t").checkpoint.state["log"] == ["a", "b"]
    assert say("c").state["log"] == ["c"]


def test_memory_is_the_last_completed_run_and_input_goes_through_reducers():
    flow(hear, ask(), release=False)
    decide(say("a"))
    decide(say("rejected"), "reject")
    runs.cancel(say("cancelled"))
    runs.cancel(say("boom"))
    assert runs.invoke("flow", {"text": "b", "log": ["in"]}, thread="t").state["log"] == ["a", "in", "b"]


def test_an_enqueued_run_remembers_the_one_ahead_of_it():
    flow(hear, release=False)
    line = [runs.start("flow", {"text": text}, thread="t", if_busy="enqueue") for text in "abc"]
    drain()
    assert fresh(line[-1]).state["log"] == ["a", "b", "c"]


def test_release_on_error_does_not_make_a_conversation_forget():
    flow(hear, release=False, release_on_error=True)
    assert [say(text).status for text in ("a", "boom")] == ["completed", "failed"]
    assert say("b").state["log"] == ["a", "b"]


def test_memory_follows_an_edit_and_a_fork():
    flow(hear, node("end", lambda: None), release=False)
    runs.edit(say("a"), {"log": ["edited"]})
    second = say("b")
    assert second.state["log"] == ["edited", "b"]
    runs.advance(runs.fork(after(second, "hear"), {"log": ["forked"]}))
    assert say("c").state["log"] == ["forked", "c"]


@pytest.mark.parametrize(
    ("status", "verbs"),
    [
        ("queued", [runs.retry, runs.release, runs.resume]),
        ("waiting", [runs.retry, runs.release, runs.resume]),
        ("failed", [runs.pause, runs.resume]),
        ("completed", [runs.pause, runs.retry, runs.release, runs.cancel]),
        ("cancelled", [runs.pause, runs.resume, runs.retry, runs.release, runs.cancel]),
    ],
)
def test_a_verb_that_the_status_forbids_is_a_conflict(status, verbs):
    flow(hear, ask())
    run = runs.start("flow", {"text": "boom" if status == "failed" else "hi"})
    run = run if status == "queued" else runs.advance(run)
    run = {"completed": decide, "cancelled": runs.cancel}.get(status, fresh)(run)
    for verb in verbs:
        with pytest.raises(Conflict):
            verb(run)
    assert fresh(run).status == status


def test_a_key_whose_start_joined_a_run_keeps_returning_that_run():
    holder = runs.start(flow("a"), thread="t")
    for _ in range(2):
        assert runs.start("flow", thread="t", if_busy="join", idempotency_key="k") == holder
        drain()


def test_a_repeated_key_returns_its_run_even_if_the_run_deleted_its_input():
    account = AccountFactory()
    graph = flow(node("close", lambda account: account.delete() and None))
    first = runs.invoke(graph, {"account": account.pk}, idempotency_key="k")
    assert runs.start(graph, {"account": account.pk}, idempotency_key="k") == first


def test_a_released_failure_on_a_remembering_thread_is_tagged_with_its_error():
    flow(hear, release=False)
    say("a")
    runs.release(say("boom"))
    assert (runs.tag("flow", "t").error, say("b").status) == ("ValueError: boom", "completed")


def test_join_gives_the_newest_holder_whether_it_is_in_line_or_a_fork():
    graph = flow(ask())
    first = runs.invoke(graph, thread="t")
    runs.start(graph, thread="t", if_busy="enqueue")
    fork = runs.fork(first.head)
    assert runs.start(graph, thread="t", if_busy="join") == fork
    last = runs.start(graph, thread="t", if_busy="enqueue")
    assert runs.start(graph, thread="t", if_busy="join") == last
