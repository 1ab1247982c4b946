"""The graphs that real workers run in this folder. Each step that must be caught in the act stops at a probe."""

import asyncio
import os
import signal
import time
from typing import Annotated, TypedDict

from django.db import connection, transaction
from django.db.models import F

from agentflow import END, START, Budget, Escalate, Graph, Retry, Review, Sleep, append, register
from agentflow.models import Run
from tests.bank.models import Account, Ledger
from tests.engine.worker.probe import Probe, write
from tests.support.waiting import wait_until


class State(TypedDict, total=False):
    probe: Probe
    account: int
    items: list[int]
    item: int
    log: Annotated[list[str], append]


def line(name, *actions, graph_options=None, **options):
    """A registered graph of these functions, or (name, node) pairs, in a row. `options` are for every function."""
    graph = Graph(f"workers_{name}", State, **(graph_options or {}))
    names = []
    for action in actions:
        if isinstance(action, tuple):
            graph.add(*action)
            names.append(action[0])
        else:
            graph.add(action.__name__, action, **options)
            names.append(action.__name__)
    graph.edge(START, *names, END)
    return register(graph)


def fan(name, branch, *, limit=None, **options):
    """A registered map over `items`, with a join that writes."""
    graph = Graph(f"workers_{name}", State)
    graph.add("before", before)
    graph.add("branch", branch, **options)
    graph.add("after", after)
    graph.edge(START, "before")
    graph.map("before", "branch", over="items", item="item", join="after", limit=limit)
    graph.edge("branch", "after", END)
    return register(graph)


def before(ctx):
    write(ctx)


def after(ctx):
    write(ctx)


def pay(ctx, probe):
    write(ctx)
    probe.hold("wrote", attempt=ctx.attempt, key=ctx.idempotency_key)


async def pay_async(ctx, probe):
    await Ledger.objects.acreate(key=ctx.thread, note="pay")
    await probe.ahold("wrote", attempt=ctx.attempt, key=ctx.idempotency_key)


def think(ctx, probe):
    Ledger.objects.count()
    probe.hold("read", attempt=ctx.attempt)
    write(ctx)


quick = line("quick", before, after)
paying = line("paying", before, pay, after)
paying_async = line("paying_async", before, ("pay", pay_async), after)
paying_last = line("paying_last", before, pay)
thinking = line("thinking", before, think, after)


# Crashes


def sign(ctx, probe):
    probe.hold(f"attempt {ctx.attempt}")
    try:
        write(ctx, f"attempt {ctx.attempt}")
    finally:
        probe.note("woke")


def poison(probe):
    probe.hold("poison")
    os.kill(os.getpid(), signal.SIGKILL)


def neighbour(ctx, probe):
    """Stays in flight for as long as the poison has attempts left, unless it is the only step in its worker."""
    probe.note("neighbour")
    if ctx.attempt < 3:
        probe.hold("never")
    write(ctx)


def email_then_ask(ctx, probe):
    ctx.once("email", lambda: probe.note("email"))
    probe.note("asking")
    ctx.ask("sure", Review("Sure?"))
    write(ctx)


def call_then_pay(ctx, probe):
    receipt = ctx.once("call", lambda: probe.note("call") or f"receipt {ctx.attempt}")
    ctx.spend(4)
    ctx.emit("called", wait=True)
    write(ctx, receipt)
    probe.hold("wrote")


signing = line("signing", sign)
poisoned = line("poisoned", poison)
neighbouring = line("neighbouring", neighbour)
emailing = line("emailing", email_then_ask)
calling = line("calling", call_then_pay, cost=3, graph_options={"budget": Budget(10)})


def unpay(ctx, probe):
    write(ctx, f"undo {ctx.node}{' in doubt' if ctx.undoing.in_doubt else ''}")
    probe.hold(f"undoing {ctx.node}")


def call_outside(probe):
    probe.hold("calling")


undoable = Graph("workers_undoing", State)
undoable.add("before", before, undo=unpay)
undoable.add("call", call_outside, undo=unpay, atomic=False)
undoable.edge(START, "before", "call", END)
register(undoable)


# Locks and timeouts


def deposit(ctx, account):
    Account.objects.filter(pk=account).update(balance=F("balance") + 1)
    write(ctx)


def hang(ctx, probe, account):
    deposit(ctx, account)
    probe.hold("locked")
    try:
        Ledger.objects.create(key=ctx.thread, note="late")
    finally:
        probe.note("woke")


def hang_in_a_query(ctx, probe, account):
    deposit(ctx, account)
    probe.note("locked")
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n"
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT pg_sleep(600)" if connection.vendor == "postgresql" else endless)
    finally:
        probe.note("woke")


async def hang_async(ctx, probe, account):
    await Account.objects.filter(pk=account).aupdate(balance=F("balance") + 1)
    probe.note("locked")
    try:
        await asyncio.sleep(600)
    finally:
        probe.note("woke")


async def block_the_loop(ctx, probe, account):
    await Account.objects.filter(pk=account).aupdate(balance=F("balance") + 1)
    probe.hold("locked")
    try:
        await Ledger.objects.acreate(key=ctx.thread, note="late")
    finally:
        probe.note("woke")


def hang_once(ctx, probe):
    if ctx.attempt == 1:
        probe.hold("hung")
        probe.note("woke")
    return {"log": [f"attempt {ctx.attempt}"]}


def lock_then_wait(ctx, probe, account):
    deposit(ctx, account)
    probe.hold("locked")


def lock_the_run_too(ctx, probe, account):
    """As it would in the middle of its commit."""
    Run.objects.select_for_update().get(pk=ctx.run_id)
    lock_then_wait(ctx, probe, account)


def lock_then_emit(ctx, probe, account):
    lock_then_wait(ctx, probe, account)
    ctx.emit("nearly done")
    time.sleep(0.3)  # long enough for the event to be on its way


def lock_then_once(ctx, probe, account):
    lock_then_wait(ctx, probe, account)
    ctx.once("email", lambda: "sent")


def read_then_add(account):
    row = Account.objects.select_for_update().get(pk=account)
    time.sleep(0.01)
    row.balance += 1
    row.save()


def lock_in_turn(ctx, probe, items):
    deposit(ctx, items[0])
    probe.hold("first lock")
    deposit(ctx, items[1])


def write_while_iterating(ctx, probe):
    for _ in Account.objects.iterator(chunk_size=1):
        probe.hold("iterating")
        write(ctx)
        break


hanging = {
    action.__name__: line(action.__name__, action, timeout=1)
    for action in (hang, hang_in_a_query, hang_async, block_the_loop)
}
hanging_once = line("hanging_once", hang_once, after, timeout=1, atomic=False, retry=Retry(5, delay=0))
locking = {
    action.__name__: line(action.__name__, action)
    for action in (lock_then_wait, lock_the_run_too, lock_then_emit, lock_then_once)
}
adding = fan("adding", read_then_add)
deadlocking = line("deadlocking", lock_in_turn)
iterating = line("iterating", write_while_iterating)


# Events and cancelling


def report(ctx, probe):
    Ledger.objects.count()
    ctx.emit("before the write")
    probe.hold("emitted")
    write(ctx)
    ctx.emit("after the write")
    probe.hold("wrote")


def watch(ctx, probe):
    probe.note("watching")
    wait_until(lambda: ctx.cancelled)
    probe.note("noticed")
    write(ctx)


def last(ctx, probe):
    transaction.on_commit(lambda: probe.note("committed"))
    probe.hold("last")
    write(ctx)


reporting = line("reporting", report)
watching = line("watching", watch)

family = Graph("workers_family", State)
family.add("before", before)
family.add("ask", Review("Go on?"))
family.add("last", last)
family.edge(START, "before")
family.parallel("before", ["ask", "last"], join=END)
family.edge("ask", END)
family.edge("last", END)
register(family)


# Branches


def meet(probe, item):
    probe.hold(f"item {item}")
    return {"log": [str(item)]}


def count(item):
    Ledger.objects.exists()
    return {"log": [str(item)]}


meeting = fan("meeting", meet)
meeting_outside = fan("meeting_outside", meet, atomic=False)
meeting_in_threes = fan("meeting_in_threes", meet, limit=3)
counting = fan("counting", count)


# Timers


def flaky(ctx):
    write(ctx)
    if ctx.attempt < 3:
        raise ConnectionError("The gateway hung up.")


patient = Review("Anyone?", assign="clerks", deadline=0.2, on_deadline=Escalate("managers", 0.2, then="approve"))
timed = line("timed", ("nap", Sleep(0.3)), flaky, ("ask", patient), after, retry=Retry(3, delay=0.1))


# Fairness and queues


def spin(probe):
    probe.note("spin")
    time.sleep(0.01)


def until_opened(probe):
    return END if probe.is_open("spin") else "spin"


spinning = Graph("workers_spinning", State, max_steps=1_000_000)
spinning.add("spin", spin)
spinning.edge(START, "spin")
spinning.route("spin", until_opened, ["spin", END])
register(spinning)


def host_task(folder):
    Probe(folder).note("host task")


def where(ctx):
    write(ctx)
    return {"log": [f"{ctx.node} on {os.environ.get('Q_CLUSTER_NAME', 'default')}"]}


routed = Graph("workers_routed", State)
routed.add("fetch", where)
routed.add("render", where, queue="heavy")
routed.add("send", where)
routed.edge(START, "fetch", "render", "send", END)
register(routed)
