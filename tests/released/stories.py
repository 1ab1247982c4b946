"""One story for each thread: how released code leaves it, what people then do, and its business rows in the end."""

import os
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

from django.contrib.auth.models import User
from django.db import connections

from agentflow import Budget, register, reviews, runs
from agentflow.graph.registry import GRAPHS
from agentflow.models import PendingResponse, Run
from tests.bank.models import Account
from tests.released import flows

AMOUNT = {"amount": Decimal("7.50")}
BEFORE, MIDDLE, AFTER = "before 7.50", "middle 7.50", "after 7.50"


@dataclass(frozen=True)
class Story:
    begin: Callable
    """Called with the thread, by the released code."""
    left: str
    """The statuses of the thread's runs, oldest first, as the fixture holds them."""
    rests: str
    """The same, once a worker has done all that it can without people, and without waking anything early."""
    rows: list[str]
    """The thread's business rows in the end, in any order."""
    act: Callable = lambda run: None
    """Called with the thread's first run. After it, whatever question is open gets approved."""
    ends: str = "completed"
    asks: int = 0
    """How many new questions it takes. Asking one again would mean that an approval was lost."""


def user(name):
    return User.objects.get(username=name)


def invoke(graph, *then, given=AMOUNT, **options):
    """Runs the graph until it stops, and again after each function of `then`."""

    def begin(thread):
        run = runs.invoke(graph, given, thread=thread, by=user("clerk"), **options)
        for action in then:
            action(run)
            run = runs.advance(run)
        return run

    return begin


def then(begin, action):
    """Acts on the run, and lets no worker see it."""
    return lambda thread: action(begin(thread))


def answer(name, decision="approve", **options):
    return lambda run: reviews.answer(run.pending.first(), decision, by=user(name), **options)


def queue(thread):
    return runs.start(flows.plain, AMOUNT, thread=thread, by=user("clerk"), idempotency_key="order-1")


def repeat_the_start(run):
    assert queue(run.thread) == run, "An idempotency key was forgotten."


def die_in(graph, given):
    def begin(thread):
        run = runs.start(graph, given, thread=thread)
        connections.close_all()
        if not (worker := os.fork()):
            try:
                runs.advance(run)
            finally:
                os._exit(1)
        assert os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) == 9

    return begin


def review_every_type(thread):
    given = {
        **AMOUNT,
        "account": Account.objects.get(),
        "at": datetime(2024, 2, 29, 12, tzinfo=UTC),
        "blob": b"\x00\xff",
        "extra": {"z": "nul \x00, é, 😀", "a": [2**70, 0.1, None]},
    }
    invoke(flows.reviewed, given=given)(thread)


def fork(run):
    runs.advance(runs.fork(run.history()[1], {"amount": Decimal(9)}, by=user("ana")))


def fork_an_ended_run(run):
    runs.fork(run.history()[1], {"amount": Decimal(9)}, by=user("ana"))


def enqueue(run):
    runs.start(run.graph, {"amount": Decimal(9)}, thread=run.thread, if_busy="enqueue")


def take_a_turn(run):
    runs.start(run.graph, thread=run.thread)


@contextmanager
def deployed(graph):
    usual = GRAPHS.pop(graph.name)
    register(graph)
    yield
    GRAPHS[graph.name] = usual


def block_by_a_bad_deploy(thread):
    run = invoke(flows.restored)(thread)
    answer("ana")(run)
    with deployed(flows.line("restored", "before")):
        runs.advance(run)


def block_for_good(thread):
    with deployed(flows.line("rewritten", "before", ("middle", flows.review(), {}), "gone")):
        run = invoke(flows.rewritten.name)(thread)
        answer("ana")(run)
    runs.advance(run)


def pause_before_it_starts(thread):
    runs.advance(runs.pause(runs.start(flows.plain, AMOUNT, thread=thread), by=user("ana")))


def approve_one_item(run):
    reviews.answer(run.pending.get(title="Count 1?"), by=user("ana"))


def in_its_second_turn(agent):
    """The first turn is in the thread's history, and the second has made one call and waits to make another."""

    def begin(thread):
        invoke(agent, answer("ana"), given={"prompt": "Pay."})(thread)
        invoke(agent, given={"prompt": "Again."})(thread)

    rows = ["look", "pay 1.00", "look", "pay 4.00"]
    return Story(begin, "completed waiting", "completed waiting", rows, ends="completed completed")


def approve_what_is_open():
    """Says whether anything was. Ben gives the second approval of a quorum, so Ana's first must still count."""
    found = PendingResponse.objects.filter(status="open", due_at=None).exclude(kind="interrupt").order_by("id").first()
    if found:
        reviews.answer(found, by=user("cfo" if found.run.thread == "deadline passed" else "ben"))
    return bool(found)


def first_run(thread):
    return Run.objects.filter(thread=thread, parent=None).earliest("created_at")


ITEMS = {**AMOUNT, "items": [1, 2, 3, 4]}
COUNTED = [BEFORE, "item 1", "item 2", "item 3", "item 4", "10 from before, item 1, item 2, item 3, item 4"]
PLAIN, WHOLE = [BEFORE, AFTER], [BEFORE, MIDDLE, AFTER]

STORIES = {
    # First, because they fork the process, which must have no other thread yet.
    "dead worker": Story(die_in(flows.dying, AMOUNT), "running", "completed", [*PLAIN, "R-1 attempt 2"]),
    "dead worker in a map": Story(die_in(flows.dying_in_a_map, ITEMS), "running", "completed", COUNTED),
    "queued": Story(queue, "queued", "completed", PLAIN, repeat_the_start),
    "review": Story(
        review_every_type, "waiting", "waiting", [BEFORE, "after 5.00"], answer("ana", changes={"amount": Decimal(5)})
    ),
    "gate": Story(invoke(flows.gated), "waiting", "waiting", WHOLE),
    "reassigned and edited": Story(
        invoke(
            flows.gated,
            lambda run: runs.edit(run, {"amount": Decimal(8)}, by=user("ana")),
            lambda run: reviews.reassign(run.pending.get(), [user("cfo")], by=user("ana")),
        ),
        "waiting",
        "waiting",
        [BEFORE, "middle 8.00", "after 8.00"],
        answer("cfo"),
    ),
    "second ask": Story(invoke(flows.asking, answer("ana")), "waiting", "waiting", [*PLAIN, "R-1 ana ben"]),
    "half a quorum": Story(invoke(flows.quorum, answer("ana", comment="Fine by me.")), "waiting", "waiting", WHOLE),
    "deadline passed": Story(invoke(flows.overdue), "waiting", "waiting", PLAIN),
    "deadline ahead": Story(invoke(flows.patient), "waiting", "waiting", PLAIN),
    "interrupt": Story(
        invoke(flows.interrupted), "waiting", "waiting", [*PLAIN, "item 3"], lambda run: runs.resume(run, {"item": 3})
    ),
    "pause": Story(pause_before_it_starts, "waiting", "waiting", PLAIN, runs.resume),
    "breakpoint": Story(invoke(flows.plain, pause_before=["after"]), "waiting", "waiting", PLAIN, runs.resume),
    "breakpoint after": Story(invoke(flows.plain, pause_after=["before"]), "waiting", "waiting", PLAIN, runs.resume),
    "stepping": Story(
        then(invoke(flows.plain, pause_before=["before"]), lambda run: runs.resume(run, step=True)),
        "queued",
        "waiting",
        PLAIN,
        runs.resume,
    ),
    "paused while it waits": Story(
        then(invoke(flows.gated, runs.pause), answer("ana")), "queued", "waiting", WHOLE, runs.resume
    ),
    "just approved": Story(then(invoke(flows.gated), answer("ana")), "queued", "completed", WHOLE),
    "own budget": Story(
        invoke(flows.budgeted, given=ITEMS, budget=Budget(5, ask=flows.review())), "waiting", "waiting", COUNTED, asks=2
    ),
    "shared budget": Story(invoke(flows.budgeted, given=ITEMS), "waiting", "waiting", COUNTED),
    "sleep over": Story(invoke(flows.sleeping, given={**AMOUNT, "wait": flows.HOUR}), "waiting", "completed", PLAIN),
    "sleep ahead": Story(invoke(flows.sleeping, given={**AMOUNT, "wait": flows.AGES}), "waiting", "waiting", PLAIN),
    "backoff over": Story(invoke(flows.retrying), "queued", "completed", [*PLAIN, "R-1 attempt 2"]),
    "backoff ahead": Story(invoke(flows.backing_off), "queued", "queued", [*PLAIN, "R-1 attempt 2"]),
    "failed": Story(invoke(flows.failing), "failed", "failed", [*PLAIN, "R-1 attempt 3"], runs.retry),
    "failed past a gate": Story(
        invoke(flows.gated_failing, answer("ana")), "failed", "failed", [*PLAIN, "R-1 attempt 2"], runs.retry
    ),
    "parallel": Story(
        invoke(flows.parallel), "waiting", "waiting", [BEFORE, "quick", "slow", "3 from before, quick, slow"]
    ),
    "limited map": Story(invoke(flows.limited, approve_one_item, given=ITEMS), "waiting", "waiting", COUNTED),
    "subgraph": Story(invoke(flows.nested), "waiting", "waiting", [*PLAIN, "first 7.50", "second 7.50"]),
    "enqueued": Story(
        invoke(flows.gated, enqueue),
        "waiting queued",
        "waiting queued",
        [*WHOLE, "before 9.00", "middle 9.00", "after 9.00"],
        ends="completed completed",
        asks=1,
    ),
    "memory": Story(
        invoke(flows.remembering), "completed", "completed", ["turn 1", "turn 2"], take_a_turn, "completed completed"
    ),
    "blocked, and fits again": Story(block_by_a_bad_deploy, "blocked", "completed", PLAIN),
    "blocked for good": Story(
        block_for_good, "blocked", "blocked", PLAIN, lambda run: runs.edit(run, {}, goto="after")
    ),
    "forked": Story(
        invoke(flows.gated, fork),
        "waiting waiting",
        "waiting waiting",
        [*WHOLE, "middle 9.00", "after 9.00"],
        ends="completed completed",
    ),
    "tagged": Story(
        invoke(flows.plain), "completed", "completed", [*PLAIN, "after 9.00"], fork_an_ended_run, "completed completed"
    ),
    "rejected": Story(
        invoke(flows.gated, answer("ana", "reject", comment="No.")), "rejected", "rejected", [BEFORE], ends="rejected"
    ),
    "cancelled": Story(invoke(flows.gated, runs.cancel), "cancelled", "cancelled", [BEFORE], ends="cancelled"),
    "agent": in_its_second_turn(flows.own_agent),
    "wrapped agent": in_its_second_turn(flows.wrapped_agent),
}
