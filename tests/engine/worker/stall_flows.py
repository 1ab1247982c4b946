"""Graphs in which each kind of the host's code hangs at a probe."""

import asyncio
import threading
from contextlib import suppress
from typing import Annotated, TypedDict

from django.db import transaction
from django.dispatch import receiver
from django_q.tasks import async_task

from agentflow import END, START, Graph, Review, Sleep, register, signals
from tests.bank.models import Ledger
from tests.engine.worker.flows import State, after, before, deposit, fan, line
from tests.engine.worker.probe import Probe, write
from tests.support.waiting import wait_until


def hang(probe):
    probe.hold("hung")
    return True


def hang_reducing(old, new):
    return hang(new) and new


def hang_after_commit(ctx, probe):
    write(ctx)
    transaction.on_commit(lambda: hang(probe))
    transaction.on_commit(lambda: probe.note("next hook", rows=Ledger.objects.filter(key=ctx.thread).count()))


def fail():
    raise ValueError


def hang_outside(ctx, probe, account):
    with transaction.atomic():
        deposit(ctx, account)
        hang(probe)


@receiver(signals.run_finished)
def slow_receiver(run, **_):
    if run.graph == "workers_received":
        hang(run.state["probe"])


QUICKLY = {"graph_options": {"timeout": 1}}
deciding = line("deciding", ("ask", Review("Sure?", when=hang)))
received = line("received", before)
mailing = line("mailing", ("ask", Review("Sure?", assign="managers")))
napping = line("napping", ("nap", Sleep(1)), after)
hooked = line("hooked", hang_after_commit, after, **QUICKLY)
outside = line("outside", hang_outside, atomic=False, timeout=1)

routing = Graph("workers_routing", State, timeout=1)
routing.add("nap", Sleep(0))
routing.edge(START, "nap")
routing.route("nap", hang, {True: END})


class Reduced(TypedDict):
    probe: Annotated[Probe, hang_reducing]


reducing = Graph("workers_reducing", Reduced, timeout=1)
reducing.add("again", lambda probe: {"probe": probe}, atomic=False)
reducing.edge(START, "again", END)

timing_out = {
    "'hang'": line("when", ("ask", Review("Sure?", when=hang)), **QUICKLY),
    "'hang' ": register(routing),
    "reducers": register(reducing),
    "<lambda>": line("recovering", fail, on_error=lambda failure: hang(failure.state["probe"]), **QUICKLY),
}


def pass_by(probe):
    probe.hold("branch")


def read_then_once(ctx):
    write(ctx)
    ctx.once("call", lambda: "done")


def pay_and_tell(ctx, probe):
    probe.hold("paid")
    ctx.emit("paid")


async def write_then_await(ctx, probe):
    await Ledger.objects.acreate(key=ctx.thread)
    await probe.ahold("wrote")


async def spend(ctx, probe):
    await probe.ahold("started")
    probe.note("spending")
    ctx.spend(1)


def counted(probe):
    probe.hold("counted")


async def quick_async(ctx):
    return {"log": ["async"]}


async def block(probe):
    probe.hold("blocking")


bound = asyncio.Event()


async def use_a_client(probe):
    """Like a client, an event belongs to the loop that first waited on it."""
    probe.note("client")
    with suppress(TimeoutError):
        await asyncio.wait_for(bound.wait(), 0.01)


def send_sync_tasks(folder):
    for _ in range(3):
        async_task("math.floor", 1.5, sync=True, save=False)
    Probe(folder).note("threads", sweepers=sum(one.name == "agentflow-sweeper" for one in threading.enumerate()))


def outlast_a_stop(probe):
    probe.note("step")
    wait_until(lambda: probe.is_open("stop"))


passing = fan("passing", pass_by, atomic=False)
once_after_a_write = line("once_after_a_write", read_then_once, after)
slow_to_start = line("slow_to_start", ("gate", Review("Sure?", when=lambda probe: not hang(probe))), counted)
blocking, awaiting = line("blocking", block), line("awaiting", quick_async)
with_a_client = line("with_a_client", use_a_client)
paying_outside = line("paying_outside", pay_and_tell, atomic=False)
writing_async, spending_async = line("writing_async", write_then_await), line("spending_async", spend)
twice = line("twice", outlast_a_stop, ("again", outlast_a_stop))
