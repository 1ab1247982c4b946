"""Short ways to wrap and run a pydantic-ai agent, and tools that write to the bank's ledger."""

from decimal import Decimal
from typing import Annotated

from pydantic import Field
from pydantic_ai import Agent

from agentflow import register, runs
from agentflow.agents import from_pydantic
from agentflow.graph.registry import GRAPHS
from tests.bank.models import Account, Ledger


def wrap(agent, **options):
    """Doing it again is a deploy."""
    GRAPHS.pop("clerk", None)
    return register(from_pydantic(agent, name="clerk", **options))


def invoke(model, *tools, by=None, graph=None, **options):
    return runs.invoke(wrap(Agent(model, tools=tools, **options), **graph or {}), {"prompt": "Go."}, by=by)


def answer(run):
    assert run.status == "completed", run.traceback or run.reason
    return run.state["answer"]


def book(amount, note=""):
    Ledger.objects.create(account=Account.objects.get_or_create(name="shop")[0], amount=amount, note=note)


def booked():
    return list(Ledger.objects.order_by("pk").values_list("amount", flat=True))


def pay(amount: Annotated[Decimal, Field(gt=0)], note: str = "refund") -> str:
    book(amount, note)
    return f"Paid {amount}."


def steps(run):
    return [one.node for one in run.history() if one.kind in ("step", "join")]


def results(run):
    return [(one["name"], one["status"]) for one in run.state["messages"] if one["role"] == "tool"]
