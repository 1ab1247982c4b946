"""Agents for real workers to run. Their model is the test's server, named by OPENAI_BASE_URL."""

from decimal import Decimal
from pathlib import Path

from agentflow import register
from agentflow.agents import Agent
from tests.bank.models import Ledger
from tests.support.waiting import wait_until


def pay(account: int, amount: Decimal, ctx) -> str:
    Ledger.objects.create(account_id=account, key=ctx.idempotency_key, amount=amount)
    return f"Paid {amount}."


def meet(other: str, me: str, folder: str) -> str:
    """Returns only if the other call runs at the same time."""
    Path(folder, me).touch()
    wait_until(Path(folder, other).exists)
    return f"{me} met {other}"


cashier = register(Agent("agents_cashier", "openai-chat:local", tools=[pay, meet], price=(1, 10)))
