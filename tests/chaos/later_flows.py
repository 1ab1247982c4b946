"""The graphs that need messages, undo, limits, schedules or mail."""

import json
import time
from contextvars import ContextVar
from datetime import datetime
from importlib import import_module
from typing import Annotated, TypedDict

from django.conf import settings

from agentflow import END, START, Graph, Limit, Recover, Retry, Review, Wait, append, register
from tests.bank.models import Ledger
from tests.chaos import flows, gateway, hooks, sabotage

hooks.install_in_engine()
sabotage.install()
if hooks.CLUSTER:  # as a cluster's system checks would, or each new worker pays for it with its first mail
    import_module(settings.ROOT_URLCONF)

GATEWAY = Limit("chaos_gateway", rate=7, concurrency=3)
PAYEE = Limit("chaos_payee", rate=2, concurrency=1, key=lambda payee: payee)
APPROVERS = "approvers"
NOTES, TICK = 2, 1
DID, UNDID = "did ", "undid "
"""These begin the `Ledger` notes of an atomic visit that can be undone, and of its undo."""

_RETRY = Retry(20, delay=0.05, factor=1)
_about_to_start = ContextVar("about_to_start")


class State(TypedDict, total=False):
    amount: int
    payee: str
    takes: float
    is_garbled: bool
    parcels: list[int]
    parcel: int
    visits: Annotated[list[str], append]  # the idempotency keys of those that the run builds on
    codes: Annotated[list[str], append]
    notes: Annotated[list[str], append]
    log: Annotated[list[str], append]


def note_the_time(ctx, call):
    """The engine starts an attempt after its hooks and before its first line, so the two times enclose that."""
    _about_to_start.set(time.time())
    return call()


def call_gateway(ctx, kind, key, limits, **details):
    start = [_about_to_start.get(), time.time()]
    gateway.call(ctx, kind, key, limits=limits, start=start, **details)


def keep(ctx):
    Ledger.objects.create(key=ctx.run_id, note=DID + json.dumps([ctx.idempotency_key, ctx.node]))
    return {**flows.book(ctx), "visits": [ctx.idempotency_key]}


def give_back(ctx):
    Ledger.objects.create(key=ctx.run_id, note=UNDID + json.dumps([ctx.undoing.idempotency_key, time.time()]))
    hooks.reach("in-undo")


def charge(ctx, amount, takes, is_garbled):
    details = {"amount": amount, "takes": takes, "loses_reply": (amount + ctx.attempt) % 4 == 0}
    call_gateway(ctx, "charge", ctx.idempotency_key, {GATEWAY.name: ""}, **details)
    if is_garbled:
        raise ValueError("The money has moved, but the reply is garbled.")
    return {"visits": [ctx.idempotency_key]}


def refund(ctx, amount):
    details = {"takes": 0.05, "loses_reply": (amount + ctx.attempt) % 4 == 1}
    call_gateway(ctx, "refund", ctx.undoing.idempotency_key, {GATEWAY.name: ""}, **details)


def give_up(failure):
    return Recover.give_up() if isinstance(failure.error, ValueError) else None


booking = Graph("chaos_booking", State, hooks=[note_the_time])
flows.add(booking, "hold", keep, undo=give_back)
booking.add("charge", charge, undo=refund, atomic=False, retry=_RETRY, on_error=give_up, limits=[GATEWAY])
flows.add(booking, "pack", keep, undo=give_back)
booking.add("shipped", Wait("codes", match=lambda parcel: parcel))
booking.add("note", Wait("notes", deadline=1.5, on_deadline="confirm"))
booking.add("confirm", Review("Confirm the booking?", assign=APPROVERS))
flows.add(booking, "close", flows.plain)
booking.edge(START, "hold", "charge")
booking.map("charge", "pack", over="parcels", item="parcel", join="note")
booking.edge("pack", "shipped", "note")
booking.route("note", lambda notes: "note" if len(notes) < NOTES else "confirm", ["note", "confirm"])
booking.edge("confirm", "close", END)
register(booking)


def pay(ctx, amount, payee, takes):
    details = {"amount": amount, "takes": takes, "loses_reply": (amount + ctx.attempt) % 10 == 0}
    call_gateway(ctx, "charge", ctx.idempotency_key, {GATEWAY.name: "", PAYEE.name: payee}, **details)
    return {"visits": [ctx.idempotency_key]}


payout = Graph("chaos_payout", State, hooks=[note_the_time])
payout.add("pay", pay, atomic=False, retry=_RETRY, limits=[GATEWAY, PAYEE])
payout.edge(START, "pay", END)
register(payout)


class Tick(TypedDict, total=False):
    scheduled_at: datetime
    log: Annotated[list[str], append]


clock = Graph("chaos_clock", Tick, schedule=TICK)
flows.add(clock, "tick", flows.plain)
clock.edge(START, "tick", END)
register(clock)
