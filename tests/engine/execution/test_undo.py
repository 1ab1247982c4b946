"""`undo=`: when it runs, in what order, and how it gets on with failures and forks."""

import re
import time
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from agentflow import END, START, Budget, Conflict, InvalidGraph, Recover, Retry, Review, Wait, runs, signals, upkeep
from agentflow.models import Checkpoint
from agentflow.models.effect import Effect, to_undo
from agentflow.testing import drain
from tests.bank.models import Ledger
from tests.support.factories import UserFactory
from tests.support.kit import (
    after,
    ask,
    boom,
    build,
    chain,
    decide,
    deploy,
    each,
    events,
    fan,
    flow,
    fresh,
    node,
    sets,
    state_of,
)

pytestmark = pytest.mark.django_db


def reverse(ctx, item=None):
    doubt = "?" if ctx.undoing.in_doubt else ""
    Ledger.objects.create(note=f"{ctx.path}{'' if item is None else item}{doubt}", key=ctx.undoing.idempotency_key)


def undoable(name, action=None, undo=reverse, **options):
    return node(name, action, undo=undo, **options)


def undone():
    drain()
    return list(Ledger.objects.order_by("pk").values_list("note", flat=True))


def test_a_cancelled_run_holds_its_thread_while_it_is_undone_and_then_ends_once(django_capture_on_commit_callbacks):
    run, heard = runs.invoke(flow(undoable("a"), "b", undoable("c"), ask(), undoable("d")), thread="t"), []
    assert [effect.path for effect in to_undo(run)] == ["c", "a"]

    def receiver(run, **_):
        heard.append(run.status)

    signals.run_finished.connect(receiver)
    with django_capture_on_commit_callbacks(execute=True):
        run = runs.cancel(run)
        assert (run.status, run.reason, run.next, run.pending.count()) == ("queued", "Undoing c", [], 0)
        assert list(runs.incomplete()) == [run] and runs.tag("flow", "t") is None
        assert undone() == ["c", "a"]
    run = fresh(run)
    assert (run.status, heard, runs.tag("flow", "t").outcome) == ("cancelled", ["cancelled"], "cancelled")
    assert run.reason.startswith("Cancelled") and run.state == {"log": ["a", "b", "c"]}
    assert [(event.kind, event.path) for event in events(run)][-3:-1] == [("undone", "c"), ("undone", "a")]
    assert [event.kind for event in events(run)].count("cancelled") == 1


def test_an_undo_gets_the_state_and_the_key_of_its_own_visit():
    keys, seen = [], []

    def count(ctx, n):
        assert ctx.undoing is None
        keys.append(ctx.idempotency_key)
        return {"n": n + 1}

    graph = build(undoable("count", count, lambda ctx, n: seen.append((n, ctx.undoing, ctx.idempotency_key))), ask())
    graph.edge(START, "count")
    graph.route("count", lambda n: n < 3, {True: "count", False: "review"})
    graph.edge("review", END)
    assert decide(runs.invoke(deploy(graph), {"n": 0}), "reject").status == "rejected"
    assert [(n, visit.idempotency_key) for n, visit, _ in seen] == list(zip([3, 2, 1], reversed(keys), strict=True))
    assert len({*keys, *(own for _, _, own in seen)}) == 6


def test_branches_and_subgraphs_are_undone_newest_first():
    run = runs.invoke(each(undoable("a"), node("sub", chain(undoable("b"))), ask()), {"items": [1, 2]})
    done = Checkpoint.objects.filter(node__in=["a", "b"]).order_by("-seq")
    expected = [f"{one.path}{one.state['item']}" for one in done]
    runs.cancel(run)
    assert undone() == expected and len(expected) == 4


def test_a_missed_deadline_is_undone():
    run = runs.invoke(flow(undoable("a"), node("news", Wait(deadline=5))))
    drain(advance=5)
    assert (undone(), fresh(run).status) == (["a"], "rejected")


def test_a_failed_run_is_undone_only_when_it_is_released():
    run = runs.invoke(flow(undoable("a"), undoable("boom", boom)))
    assert (run.status, undone()) == ("failed", [])
    runs.release(run)
    assert undone() == ["a"]
    run = fresh(run)
    assert (run.status, run.released, run.error, run.node) == ("failed", True, "ValueError: boom", "boom")


@pytest.mark.parametrize("options", [{"release_on_error": True}, {"on_error": lambda failure: Recover.give_up()}])
def test_a_run_that_gives_up_is_undone_and_fails_once(options):
    run = runs.invoke(flow(undoable("a"), boom, **options))
    assert (undone(), run.status, run.released, len(events(run, "failed"))) == (["a"], "failed", True, 1)


def test_giving_up_stops_the_other_branches():
    run = runs.invoke(fan([undoable("a"), ask()], [node("boom", boom, on_error=lambda failure: Recover.give_up())]))
    assert (undone(), run.status, run.pending.count()) == (["a"], "failed", 0)
    assert [child.status for child in run.children.order_by("position")] == ["cancelled", "failed"]


@pytest.mark.parametrize("verb", [runs.cancel, runs.release])
def test_undo_false_leaves_everything(verb):
    assert verb(runs.invoke(flow(undoable("a"), boom)), undo=False).released
    assert undone() == []


@pytest.mark.parametrize("on_error", [None, lambda failure: Recover.result({})])
def test_a_call_that_never_committed_is_undone_in_doubt_once(on_error):
    def call():
        raise TimeoutError

    run = runs.invoke(flow(undoable("call", call, atomic=False, retry=Retry(3, 0), on_error=on_error), ask()))
    runs.cancel(run)
    assert undone() == ["call?"]


def test_a_call_that_committed_on_its_second_attempt_is_not_in_doubt():
    def call(ctx):
        if ctx.attempt == 1:
            raise TimeoutError

    runs.cancel(runs.invoke(flow(undoable("call", call, atomic=False, retry=Retry(3, 0)), ask())))
    assert undone() == ["call"]


def test_an_undo_waits_until_an_attempt_in_flight_is_taken_for_dead():
    run = runs.invoke(flow(undoable("a"), undoable("call", boom, atomic=False)))
    Effect.objects.filter(in_doubt=True).update(busy_until=time.time() + 30)
    runs.cancel(run)
    assert undone() == [] and "Waiting for its last attempt" in fresh(run).reason
    drain(advance=30)
    assert undone() == ["call?", "a"]


def failing_once():
    attempts = []

    def undo(ctx):
        reverse(ctx)
        attempts.append(ctx.idempotency_key)
        if len(attempts) == 1:
            raise ValueError("no")

    steps = undoable("a"), undoable("b", undo=undo), undoable("c"), ask()
    run = runs.cancel(runs.invoke(flow(*steps, release_on_error=True, on_error=lambda failure: Recover.result({}))))
    assert undone() == ["c"]
    return fresh(run), attempts


@pytest.mark.parametrize("verb", [runs.retry, runs.cancel, runs.release])
def test_a_failed_undo_rolls_back_and_goes_on_backwards(verb):
    run, attempts = failing_once()
    assert (run.status, run.reason, run.released) == ("failed", "Failed to undo b: ValueError: no", False)
    for refused in (runs.pause, lambda run: runs.edit(run, {}, goto="a")):
        with pytest.raises(Conflict, match="undone"):
            refused(run)
    verb(run)
    assert (undone(), fresh(run).status, len(set(attempts))) == (["c", "b", "a"], "cancelled", 1)


def test_what_remains_of_a_failed_undo_can_be_left():
    run = runs.release(failing_once()[0], undo=False)
    assert (undone(), run.status, run.released) == (["c"], "cancelled", True)


def test_a_failed_branch_cannot_go_forwards_while_its_run_is_undone():
    run = runs.release(runs.invoke(fan([undoable("a")], [boom])))
    with pytest.raises(Conflict, match="undone"):
        runs.retry(run.children.get(status="failed"))


def test_no_budget_blocks_an_undo():
    run = runs.invoke(flow(undoable("a", cost=5), node("b", cost=5), budget=Budget(5), release_on_error=True))
    assert (undone(), run.spent) == (["a"], 5)


def test_an_undo_may_be_async_and_may_not_pause():
    async def undo(ctx):
        await Ledger.objects.acreate(note="async")

    steps = undoable("a", undo=lambda ctx: ctx.ask("sure", Review("Sure?"))), undoable("b", undo=undo), ask()
    run = runs.cancel(runs.invoke(flow(*steps)))
    assert undone() == ["async"] and "cannot ask or pause" in fresh(run).error


def test_a_replacement_waits_for_the_undo_and_never_gets_the_old_runs_message():
    old = runs.invoke(flow(undoable("a"), node("news", Wait())), thread="t")
    new = runs.start("flow", thread="t", if_busy="replace")
    with pytest.raises(Conflict, match="being undone"):
        runs.send("flow", "t", "news")
    assert new.head is None
    assert (undone(), fresh(old).status, fresh(new).status) == (["a"], "cancelled", "waiting")


def test_the_last_fork_to_give_up_undoes_what_they_share():
    run = runs.invoke(flow(undoable("a"), undoable("b"), ask()))
    fork = runs.advance(runs.fork(after(run, "a")))
    assert [effect.path for effect in to_undo(run)] == ["b"]
    runs.cancel(run)
    assert undone() == ["b"]
    runs.cancel(fork)
    assert undone() == ["b", "b", "a"]


def test_what_a_completed_fork_built_on_stays_even_once_that_is_deleted():
    run = runs.invoke(flow(undoable("a"), ask()))
    assert decide(runs.advance(runs.fork(after(run, "a")))).delete()[1]["agentflow.Run"] == 1
    assert (runs.cancel(run).status, undone()) == ("cancelled", [])


def test_what_a_pruned_fork_built_on_is_kept_for_good():
    run = runs.invoke(flow(undoable("a"), ask()))
    decide(runs.advance(runs.fork(after(run, "a"))))
    runs.cancel(run)  # its tag is the thread's newest, so it outlasts the fork
    assert sum(upkeep.prune(timedelta(0), keep_tags=1)) == 1
    again = runs.advance(runs.fork(after(run, "a")))
    assert (runs.advance(runs.cancel(again)).status, undone()) == ("cancelled", [])


def test_a_fork_from_after_an_undone_visit_says_where_to_fork_from():
    run = runs.cancel(runs.invoke(fan([undoable("a"), ask()], ["b"])))
    drain()
    for checkpoint in (fresh(run).head, after(run.children.get(position=1), "b")):
        with pytest.raises(Conflict, match=r"'a'.* has been undone") as refusal:
            runs.fork(checkpoint)
    start = Checkpoint.objects.get(pk=re.search(r"checkpoint ([0-9a-f-]{36})", str(refusal.value))[1])
    assert decide(runs.advance(runs.fork(start))).status == "completed"


def test_check_lists_a_run_whose_undo_is_gone_and_undoing_waits_for_it():
    run = runs.invoke(flow(undoable("a"), ask()))
    flow("a", ask())
    assert ["no longer has an undo" in reason for _, reason in upkeep.misfits()] == [True]
    runs.cancel(run)
    assert (undone(), fresh(run).status) == ([], "blocked")
    flow(node("new", undo=reverse, aliases=["a"]), ask())
    assert (undone(), fresh(run).status) == (["a"], "cancelled")


def test_an_undo_that_needs_what_the_state_lacks_is_refused_as_early_as_it_is_known():
    with pytest.raises(InvalidGraph, match="its undo takes 'txt'"):
        flow(undoable("a", undo=lambda txt: None))
    run = runs.invoke(flow(undoable("a", lambda: Ledger.objects.create() and None, lambda text: None)))
    assert "needs 'text'" in run.error and not Ledger.objects.exists()
    run = runs.invoke(
        flow(undoable("a", lambda: Ledger.objects.create() and {"text": "x"}, lambda text: None, atomic=False))
    )
    assert "lacks before the step" in run.error and not Ledger.objects.exists()


def test_undoing_is_linear():
    def queries(count):
        run = runs.invoke(each(undoable("a"), ask()), {"items": list(range(count))})
        with CaptureQueriesContext(connection) as captured:
            assert runs.advance(runs.cancel(run)).status == "cancelled"
        return len(captured)

    few, some, many = map(queries, (2, 12, 22))
    assert many - some == some - few


def test_a_graph_without_any_of_this_never_reads_its_tables():
    with CaptureQueriesContext(connection) as captured:
        run = runs.invoke(flow("a", node("b", atomic=False), ask()))
        runs.fork(run.head)
        runs.cancel(run)
    assert not [one for one in captured if re.search("agentflow_(effect|message|delivery)", one["sql"])]


def test_the_last_event_names_who_cancelled_the_run():
    run = runs.advance(runs.cancel(runs.invoke(flow(undoable("a"), ask())), by=UserFactory(username="ana")))
    assert events(run, "cancelled")[0].data["by"] == "ana"


@pytest.mark.parametrize(("goto", "expected"), [(None, ["call?"]), ("review", [])])
def test_a_fork_builds_on_a_call_in_doubt_only_if_it_will_not_make_it_again(goto, expected):
    run = runs.invoke(flow(undoable("call", lambda text=None: {"text": text + "!"}, atomic=False), ask()))
    run = runs.edit(run, {"text": "x"}, keep_key=True, goto=goto)
    decide(runs.advance(runs.fork(run.head)))
    runs.cancel(run)
    assert undone() == expected


def test_a_call_in_doubt_is_undone_on_the_state_in_which_its_key_was_first_used():
    seen = []
    run = runs.invoke(flow(undoable("call", boom, lambda n: seen.append(n), atomic=False)), {"n": 840})
    runs.advance(runs.cancel(runs.advance(runs.retry(runs.edit(run, {"n": 500}, keep_key=True)))))
    assert seen == [840]


def test_a_start_does_not_join_a_run_that_is_being_undone():
    old = runs.cancel(runs.invoke(flow(undoable("a"), ask()), thread="t"))
    new = runs.start("flow", thread="t", if_busy="join")
    assert (undone(), new != old, fresh(new).status) == (["a"], True, "waiting")


def test_a_run_whose_later_state_no_longer_fits_can_still_be_undone():
    run = runs.invoke(flow(undoable("a"), sets("b", old=1), ask(), state=state_of(old=int)))
    flow(undoable("a"), "b", ask(), state=state_of())
    runs.cancel(run)
    assert (undone(), fresh(run).status) == (["a"], "cancelled")


def test_a_visit_whose_undo_never_began_can_be_built_on():
    run = runs.cancel(runs.cancel(runs.invoke(flow(undoable("a"), ask()))), undo=False)
    assert run.reason.startswith("Not fully undone: stopped at a.")
    runs.cancel(runs.fork(run.head))
    assert undone() == ["a"]


def test_format_1_takes_every_run_that_can_be_undone_for_a_later_version():
    run = runs.invoke(fan([ask()], [undoable("a")]))
    assert all(one.version > 1 for one in run.tree.all())
