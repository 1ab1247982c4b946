"""LangGraph's side of each workload."""

import operator
import time
import uuid
from typing import Annotated, TypedDict

from langgraph.channels import DeltaChannel
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph
from langgraph.types import Send

from tests.benchmarks import workloads
from tests.benchmarks.workloads import BRANCHES, FORK, MESSAGES, NAP, RUN_STEPS, RUNS, WARM_RUNS, expect, now, timed


class Counter(TypedDict):
    n: int
    stop: int


class ListChat(Counter):
    messages: Annotated[list, operator.add]


class DeltaChat(Counter):
    messages: Annotated[list, DeltaChannel(lambda old, writes: old + [one for write in writes for one in write])]


class Fan(TypedDict):
    parts: Annotated[list, operator.add]
    total: int


def _thread(**config):
    return {"configurable": {"thread_id": str(uuid.uuid4())}, **config}


def _loop(schema, node, saver):
    saver.setup()
    graph = StateGraph(schema).add_node("step", node).add_edge(START, "step")
    graph.add_conditional_edges("step", lambda state: "step" if state["n"] < state["stop"] else END)
    return graph.compile(checkpointer=saver)


def _counter(saver):
    app = _loop(Counter, lambda state: {"n": state["n"] + 1}, saver)
    return lambda n: app.invoke({"n": 0, "stop": n}, _thread(), durability="sync")["n"]


def steps(url):
    with PostgresSaver.from_conn_string(url) as saver:
        yield from workloads.step_trials(_counter(saver))


def sqlite_steps(url):
    with SqliteSaver.from_conn_string(url.removeprefix("sqlite:///")) as saver:
        run = _counter(saver)  # its set-up switches to WAL
        saver.conn.execute("PRAGMA synchronous=FULL")
        yield from workloads.step_trials(run)


def two_processes(url):
    def work(pipe):
        with PostgresSaver.from_conn_string(url) as saver:
            run = _counter(saver)
            while count := pipe.recv():
                pipe.send([run(RUN_STEPS) for _ in range(count)])

    def batch(count):
        for pipe in pipes:
            pipe.send(count // len(pipes))
        return [result for pipe in pipes for result in pipe.recv()]

    pipes = []
    for _ in range(2):
        near_end, far_end = FORK.Pipe()
        FORK.Process(target=work, args=(far_end,)).start()
        far_end.close()
        pipes.append(near_end)
        batch(2)  # so that the two do not race to make the tables
    while True:
        batch(WARM_RUNS)
        wall, results = timed(batch, RUNS)
        expect(results, [RUN_STEPS] * RUNS)
        yield {"rate": RUNS * 1000 / wall}


def fanout(url, **config):
    def branch(number):
        time.sleep(NAP)
        return {"parts": [number]}

    graph = StateGraph(Fan).add_node("branch", branch).add_node("join", lambda state: {"total": sum(state["parts"])})
    graph.add_conditional_edges(START, lambda state: [Send("branch", number) for number in range(BRANCHES)])
    with PostgresSaver.from_conn_string(url) as saver:
        saver.setup()
        app = graph.add_edge("branch", "join").compile(checkpointer=saver)
        yield from workloads.fanout_trials(
            lambda: app.invoke({"parts": []}, _thread(**config), durability="sync")["total"]
        )


def growth(url, delta):
    ticks = []

    def talk(state):
        ticks.append(now())
        return {"n": state["n"] + 1, "messages": [workloads.message(state["n"])]}

    def run(n):
        config = _thread()
        app.invoke({"n": 0, "stop": n}, config, durability="sync")
        return config

    def loaders(last):
        middle = list(saver.list(last, filter={"step": MESSAGES // 2}, limit=1)).pop().config
        return (lambda: app.get_state(last).values["messages"]), (lambda: app.get_state(middle).values["messages"])

    with PostgresSaver.from_conn_string(url) as saver:
        app = _loop(DeltaChat if delta else ListChat, talk, saver)
        yield from workloads.growth_trials(url, run, loaders, ticks)
