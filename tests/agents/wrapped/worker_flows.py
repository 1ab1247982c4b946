"""An agent as pydantic-ai's documentation writes one, wrapped in one line. Its model is the test's server."""

import os
import signal
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import TypedDict

from pydantic import BaseModel
from pydantic_ai import Agent, RunContext

from agentflow import Ref, Review, register
from agentflow.agents import from_pydantic
from tests.bank.models import Account, Ledger


@dataclass
class Deps:
    account: Account


class Outcome(BaseModel):
    advice: str


agent = Agent("openai-chat:local", name="wrapped_bank", deps_type=Deps, output_type=Outcome, defer_model_check=True)


@agent.instructions
def whose(ctx: RunContext[Deps]) -> str:
    return f"The customer is {ctx.deps.account.name}."


@agent.tool
def waive_fee(ctx: RunContext[Deps], amount: Decimal) -> str:
    Ledger.objects.create(account=ctx.deps.account, amount=amount, note="fee")
    return "Waived."


@agent.tool(requires_approval=True)
async def refund(ctx: RunContext[Deps], amount: Decimal) -> str:
    await Ledger.objects.acreate(account=ctx.deps.account, amount=amount, note="refund")
    return "Refunded."


class Case(TypedDict):
    account: Ref[Account]


def die_once(ctx, step):
    """Kills the worker once in each visit: after a tool has written, and before the model is asked."""
    marker = Path(os.environ["DEATHS"], f"{ctx.node} {ctx.idempotency_key}")
    update = step() if ctx.node == "tool" else None
    if ctx.node != "prompt" and not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    return update or step()


review = Review("Refund ${amount}?", edit=["amount"], assign="managers")
bank = register(from_pydantic(agent, state=Case, deps=Deps, approval=review, hooks=[die_once]))
