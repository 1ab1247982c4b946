"""The graphs that are measured."""

import time
from datetime import timedelta
from typing import Annotated, TypedDict

from agentflow import END, START, Graph, Limit, Review, append, register
from tests.bank.models import Ledger
from tests.benchmarks.workloads import MESSAGES, NAP, RATE, WORK, message, now

ticks = []
"""When each step of `chat` began."""


class Counter(TypedDict, total=False):
    n: int
    stop: int


class Chat(Counter, total=False):
    messages: Annotated[list[dict[str, str]], append]


class Fan(TypedDict, total=False):
    numbers: list[int]
    number: int
    parts: Annotated[list[int], append]
    total: int


class Clock(TypedDict, total=False):
    seconds: float
    at: float


def count(n):
    return {"n": n + 1}


def count_and_insert(n):
    Ledger.objects.create(amount=n)
    return {"n": n + 1}


def talk(n):
    ticks.append(now())
    return {"n": n + 1, "messages": [message(n)]}


def emit(ctx, n):
    for number in range(n):
        ctx.emit(f"{number} ")


def keep(number):
    return {"parts": [number]}


def nap(number):
    time.sleep(NAP)
    return {"parts": [number]}


def insert_and_nap(number):
    Ledger.objects.create(amount=number)
    return nap(number)


def work_on_item(number):
    time.sleep(WORK)
    return {"parts": [number]}


def work_on_order(n):
    time.sleep(WORK)
    return {"n": n + 1}


def wait(seconds):
    time.sleep(seconds)
    return {"at": now()}


def _single(name, state, step, **options):
    graph = Graph(name, state)
    graph.add("step", step, **options)
    graph.edge(START, "step", END)
    return register(graph)


def _loop(name, state, step):
    graph = Graph(name, state, max_steps=2 * MESSAGES)
    graph.add("step", step)
    graph.edge(START, "step")
    graph.route("step", lambda n, stop: "step" if n < stop else END, ["step", END])
    return register(graph)


def _map(name, branch, **options):
    graph = Graph(name, Fan)
    graph.add("branch", branch, **options)
    graph.add("join", lambda parts: {"total": sum(parts)})
    graph.map(START, "branch", over="numbers", item="number", join="join")
    graph.edge("branch", "join", END)
    return register(graph)


counter = _loop("counter", Counter, count)
inserter = _loop("inserter", Counter, count_and_insert)
chat = _loop("chat", Chat, talk)
emitter = _single("emitter", Counter, emit)
sleeper = _single("sleeper", Clock, wait, atomic=False)
gated = _single("gated", Clock, lambda: {"at": now()}, approval=Review("Go on?", deadline=timedelta(days=30)))
mapper = _map("mapper", keep)
fan = _map("fan", nap, atomic=False)
atomic_fan = _map("atomic_fan", nap)
inserting_fan = _map("inserting_fan", insert_and_nap)
wide = _map("wide", work_on_item, atomic=False)
order = _single("order", Counter, work_on_order, atomic=False, approval=Review("Go on?", when=lambda n: n > 0))
rated = _single("rated", Clock, lambda: {"at": now()}, atomic=False, limits=[Limit("gateway", rate=RATE)])
daily = _single("daily", Counter, count, limits=[Limit("daily", rate=1, per=timedelta(days=1))])
