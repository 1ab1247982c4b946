"""An agent with a gated tool. It is apart because pydantic-ai takes a second to import, which few trials need."""

import asyncio
import json

from pydantic_ai.messages import ToolReturnPart
from pydantic_ai.models.function import DeltaToolCall, FunctionModel

from agentflow import Context, Review, register
from agentflow.agents import Agent, Tool
from tests.chaos.flows import SUPPORT, WRITERS, book


def look_up(ctx: Context) -> str:
    """Finds the order."""
    book(ctx)
    return "found"


def refund(amount: int, ctx: Context) -> str:
    """Refunds it."""
    book(ctx, amount)
    return "refunded"


async def script(messages, info):
    """The model calls both tools at once, and then answers."""
    await asyncio.sleep(0.01)
    if any(isinstance(part, ToolReturnPart) for message in messages for part in message.parts):
        yield "Done."
    else:
        yield {0: DeltaToolCall("look_up", "{}"), 1: DeltaToolCall("refund", json.dumps({"amount": 40}))}


WRITERS.update(("look_up", "refund"))
tools = [look_up, Tool(refund, approval=Review("Refund?", edit=["amount"]))]
register(Agent(SUPPORT, FunctionModel(stream_function=script), tools=tools))
