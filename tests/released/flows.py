"""The graphs of the stored runs. Released code and today's both load them, so add graphs, but change none."""

import operator
import os
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Annotated, Any, TypedDict

import pydantic_ai
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from agentflow import (
    END,
    START,
    Answer,
    Budget,
    Escalate,
    Graph,
    Interrupt,
    Recover,
    Ref,
    Retry,
    Review,
    Sleep,
    append,
    register,
)
from agentflow.agents import Agent, Tool, context, from_pydantic
from tests.bank.models import Account, Ledger

HOUR = timedelta(hours=1)  # has passed by the time that a fixture is opened
AGES = timedelta(days=365 * 70)  # has not


def is_being_written():
    """The outside world is broken while a fixture is written, and works when it is opened."""
    return "WRITING_A_RELEASE" in os.environ


class State(TypedDict, total=False):
    amount: Decimal
    account: Ref[Account]
    at: datetime
    blob: bytes
    extra: dict[str, Any]
    wait: timedelta
    items: list[int]
    item: int
    answer: Answer
    log: Annotated[list[str], append]
    total: Annotated[int, operator.add]


def write(ctx, what, amount=0):
    Ledger.objects.create(key=ctx.thread, note=what, amount=amount)
    return {"log": [what]}


def entry(ctx, amount=0):
    return write(ctx, ctx.node, amount)


def line(name, *nodes, **options):
    """A graph of these nodes in order. Each is a step's name, or `(name, action, options)`."""
    graph = Graph(f"released_{name}", State, **options)
    nodes = [(one, entry, {}) if isinstance(one, str) else one for one in nodes]
    for label, action, own in nodes:
        graph.add(label, action, **own)
    graph.edge(START, *(label for label, _, _ in nodes), END)
    return graph


def around(name, action, **options):
    return register(line(name, "before", ("middle", action, options), "after"))


def review(**options):
    return Review("Pay {amount}?", assign="managers", **options)


def receipt(ctx):
    """An outside call that only the released code may make. A later attempt must get its result, under the same key."""

    def call():
        assert is_being_written(), "A stored `once` result was forgotten."
        return {"number": "R-1", "key": ctx.idempotency_key}

    found = ctx.once("charge", call)
    assert found["key"] == ctx.idempotency_key, "The visit's idempotency key has changed."
    return found["number"]


def ask_twice(ctx):
    number = receipt(ctx)
    first, second = ctx.ask("first", review()), ctx.ask("second", review())
    return write(ctx, f"{number} {first.username} {second.username}")


def interrupt(ctx, item=0):
    if not item:
        raise Interrupt("Which item?")
    return write(ctx, f"item {item}")


def call_out(ctx):
    number = receipt(ctx)
    ctx.emit({"attempt": ctx.attempt})
    ctx.spend("0.25")
    update = write(ctx, f"{number} attempt {ctx.attempt}")
    if is_being_written():
        raise ConnectionError("The bank is down.")
    return update


def die(ctx):
    number = receipt(ctx)
    if is_being_written():
        os._exit(9)
    return write(ctx, f"{number} attempt {ctx.attempt}")


def recover_once(failure):
    return Recover.retry({"item": 1}) if "item" not in failure.state else None


def count(ctx, item):
    return {**write(ctx, f"item {item}"), "total": item}


def count_or_die(ctx, item):
    update = count(ctx, item)
    if item == 2 and is_being_written():
        os._exit(9)
    return update


def report(ctx, total, log):
    return write(ctx, f"{total} from {', '.join(log)}")


def mapping(name, step=count, *, limit=None, budget=None, **options):
    graph = Graph(f"released_{name}", State, budget=budget)
    graph.add("before", entry)
    graph.add("count", step, **options)
    graph.add("report", report)
    graph.edge(START, "before")
    graph.map("before", "count", over="items", item="item", join="report", limit=limit)
    graph.edge("count", "report", END)
    return register(graph)


plain = register(line("plain", "before", "after"))
reviewed = around("reviewed", review(edit=["amount"], show=["account"], into="answer"))
gated = around("gated", entry, approval=review(edit=["amount"]))
asking = around("asking", ask_twice)
quorum = around("quorum", entry, approval=review(quorum=2))
overdue = around("overdue", review(deadline=HOUR, on_deadline=Escalate("directors")))
patient = around("patient", review(deadline=AGES, on_deadline="approve"))
interrupted = around("interrupted", interrupt)
sleeping = around("sleeping", Sleep(lambda wait: wait))
retrying = around("retrying", call_out, retry=Retry(3, HOUR, max_delay=HOUR))
backing_off = around("backing_off", call_out, retry=Retry(3, AGES, max_delay=AGES))
failing = around("failing", call_out, on_error=recover_once)
dying = around("dying", die, atomic=False)
gated_failing = around("gated_failing", call_out, approval=review())
remembering = register(
    line("remembering", ("turn", lambda ctx, log: write(ctx, f"turn {len(log) + 1}"), {}), release=False)
)
limited = mapping("limited", limit=2, approval=Review("Count {item}?", assign="managers"))
dying_in_a_map = mapping("dying_in_a_map", count_or_die, limit=1)
budgeted = mapping("budgeted", budget=Budget(10, ask=Review("More?", assign="managers")), cost=4)
nested = around(
    "nested",
    line("inner", "first", ("second", entry, {"approval": review()})),
    takes={"amount": "amount"},
    gives={"log": "log"},
)
restored = around("restored", review())
rewritten = register(line("rewritten", "before", "after"))

parallel = Graph("released_parallel", State)
parallel.add("before", entry)
parallel.add("quick", lambda ctx: {**entry(ctx), "total": 1})
parallel.add("slow", lambda ctx: {**entry(ctx), "total": 2}, approval=review())
parallel.add("report", report)
parallel.edge(START, "before")
parallel.parallel("before", ["quick", "slow"], join="report")
parallel.edge("quick", "report")
parallel.edge("slow", "report", END)
register(parallel)


async def reply(messages, info):
    """In each turn it looks, pays and answers. It pays as much as it has made replies, so a lost one shows."""
    made = sum(isinstance(message, ModelResponse) for message in messages)
    parts = [ToolCallPart("look", {}, f"c{made}"), ToolCallPart("pay", {"amount": made}, f"c{made}"), TextPart("Paid.")]
    return ModelResponse([parts[made % 3]], usage=RequestUsage(input_tokens=100, output_tokens=10))


def look(ctx) -> str:
    return str(write(ctx, "look"))


def pay(ctx, amount: Decimal) -> str:
    return str(write(ctx, "pay", amount))


def wrapped_look() -> str:
    return look(context())


def wrapped_pay(amount: Decimal) -> str:
    return pay(context(), amount)


own_agent = register(
    Agent("released_own_agent", FunctionModel(reply), tools=[look, Tool(pay, approval=review())], release=False)
)
tools = [pydantic_ai.Tool(wrapped_look, name="look"), pydantic_ai.Tool(wrapped_pay, name="pay", requires_approval=True)]
wrapped_agent = register(
    from_pydantic(
        pydantic_ai.Agent(FunctionModel(reply), name="released_wrapped_agent", tools=tools),
        approval=review(),
        release=False,
    )
)
