"""Graphs for the API's tests. Servers and workers import this module too."""

import operator
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, TypedDict

from agentflow import END, START, Budget, Context, Graph, Interrupt, Ref, Review, Transient, Wait, append, register
from tests.bank.models import Account, Ledger
from tests.support.waiting import wait_until


class Payment(TypedDict, total=False):
    account: Ref[Account]
    amount: Decimal
    due: date
    receipt: bytes
    ratio: float
    extra: Any
    secret: str
    client: Transient[Account]
    log: Annotated[list[str], append]


payment = Graph("api_payment", Payment, inputs=["account", "amount", "due", "receipt", "ratio", "extra"])


@payment.step
def draft() -> Payment:
    return {"secret": "only for staff", "log": ["drafted"]}


@payment.step(approval=Review("Pay {amount}?", edit=["amount"], assign="managers", labels={"approve": "Pay"}))
def pay(account: Account, amount: Decimal) -> Payment:
    Ledger.objects.create(account=account, amount=amount)
    return {"log": ["paid"]}


payment.edge(START, draft, pay, END)
register(payment)


class Count(TypedDict, total=False):
    n: int
    total: Annotated[int, operator.add]
    items: list[int]
    item: int
    blob: bytes
    said: Annotated[list[str], append]


def line(name, *nodes, state=Count, inputs=("n", "said", "items"), **options):
    graph = Graph(name, state, inputs=inputs, **options)
    for node, action in nodes:
        graph.add(node, action)
    graph.edge(START, *(node for node, _ in nodes), END)
    return graph


def invert(n: int = 0) -> Count:
    return {"total": 100 // n}


def wait_for_blob(blob: bytes = b"") -> None:
    if not blob:
        raise Interrupt("It needs a blob")


fragile = register(line("api_fragile", ("invert", invert), ("finish", lambda: None)))
private = register(line("api_private", ("finish", lambda: None), inputs=None))
chat = register(line("api_chat", ("listen", lambda: None), release=False))
survey = register(line("api_survey", ("ask", Review("How many?", edit=["n"], routes={"ask_later": END}))))
joint = register(line("api_joint", ("ask", Review("{n}?", edit=["n"], assign="managers", quorum=2))))
nested = register(
    line("api_nested", ("inner", line("inner", ("wait", wait_for_blob))), state=TypedDict("Outer", {}), inputs=())
)

costly = Graph("api_costly", Count, inputs=[], budget=Budget(1))
costly.add("spend", lambda: None, cost=2)
costly.edge(START, "spend", END)
register(costly)

countdown = Graph("api_countdown", Count, inputs=["n"])
countdown.add("tick", lambda n: {"n": n - 1})
countdown.edge(START, "tick")
countdown.route("tick", lambda n: "tick" if n > 0 else END, ["tick", END])
register(countdown)

touchy = Graph("api_touchy", Count, inputs=["n"])
touchy.add("finish", lambda: None)
touchy.route(START, lambda n: "finish" if 1 / n > 0 else END, ["finish", END])
touchy.edge("finish", END)
register(touchy)

fan = Graph("api_fan", Count, inputs=["items"])
fan.add("each", lambda item: {"total": item})
fan.map(START, "each", over="items", item="item", join=END)
fan.edge("each", END)
register(fan)


def misbehave(ctx: Context) -> Payment:
    ctx.emit({"ratio": float("nan"), "text": "a\x00b\r\n\r\nid: 999\u2028"})
    return {"ratio": float("nan"), "secret": "a\x00b", "extra": [float("-inf"), 10**30]}


odd_review = Review("{secret}?", show=["secret", "extra"], edit=["ratio"], assign="managers")
odd = register(line("api_odd", ("misbehave", misbehave), ("ask", odd_review), state=Payment, inputs=()))

talk = Graph("api_talk", Count, inputs=[])


@talk.step(atomic=False)
def speak(ctx: Context) -> None:
    """Says three numbers each time that the test lets it, so the test knows that it is still running."""
    for cue in range(3):
        wait_until(Account.objects.filter(name=f"{ctx.run_id} {cue}").exists)
        for number in range(3):
            ctx.emit({"number": 3 * cue + number}, wait=True)


talk.edge(START, speak, END)
register(talk)


listening = Graph("api_listening", Payment)
listening.add("news", Wait("extra"))
listening.edge(START, "news", END)
register(listening)
