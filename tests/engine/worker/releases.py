"""The same graphs in two releases of a host's code. A cluster registers the one that RELEASE names."""

import os
from typing import Annotated, TypedDict

from agentflow import END, START, Graph, Review, append, register
from tests.engine.worker.probe import write


class Old(TypedDict, total=False):
    dollars: int
    log: Annotated[list[str], append]


class New(TypedDict, total=False):
    cents: int
    log: Annotated[list[str], append]


def to_cents(version, stored):
    return {"cents": stored["dollars"] * 100, "log": stored.get("log", [])}


def pay_dollars(ctx, dollars):
    write(ctx, amount=dollars * 100)
    return {"log": ["old"]}


def pay_cents(ctx, cents):
    write(ctx, amount=cents)
    return {"log": ["new"]}


def sign(ctx):
    write(ctx)


def register_release(release):
    if release == "old":
        invoice, pay = Graph("workers_invoice", Old), pay_dollars
    else:
        invoice, pay = Graph("workers_invoice", New, version=2, upgrade=to_cents), pay_cents
    invoice.add("first", pay)
    invoice.add("check", Review("Pay the rest?"))
    invoice.add("second", pay)
    invoice.edge(START, "first", "check", "second", END)
    register(invoice)

    # The new release renames the review, and forgets the alias.
    review = "approve" if release == "old" else "sign_off"
    contract = Graph("workers_contract", Old)
    contract.add(review, Review("Sign?"))
    contract.add("sign", sign)
    contract.edge(START, review, "sign", END)
    register(contract)


if "RELEASE" in os.environ:
    register_release(os.environ["RELEASE"])
