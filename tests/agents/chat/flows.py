"""Agents of both kinds on one streaming model, for tests in this process and on servers and clusters."""

import asyncio
import json
import time
from dataclasses import dataclass

import pydantic_ai
from asgiref.sync import sync_to_async
from django.db import connection
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import DeltaThinkingPart, DeltaToolCall, FunctionModel

from agentflow import Retry, Review, register
from agentflow.agents import Agent, Tool, from_pydantic
from tests.bank.models import Account

SECRET = "sk-hidden"
heard = []
"""The user's messages in each request to the model."""


@sync_to_async(thread_sensitive=False)
def has_cue(name):
    try:
        return Account.objects.filter(name=name).exists()
    finally:
        connection.close()


def is_users(part):
    return not part.content.startswith("From the review of")


async def reply(messages, info):
    """Obeys the newest prompt: `TOOL NAME`, `think`, `fail`, `stumble`, `hold CUE`, `time`, or anything to echo."""
    parts = [part for message in messages for part in message.parts]
    prompts = [place for place, part in enumerate(parts) if isinstance(part, UserPromptPart) and is_users(part)]
    heard.append([parts[place].content for place in prompts])
    verb, _, name = heard[-1][-1].partition(" ")
    if any(isinstance(part, ToolReturnPart) for part in parts[prompts[-1] :]):
        yield "That is "
        yield "settled."
    elif verb in {tool.name for tool in info.function_tools}:
        yield "One moment."
        yield {1: DeltaToolCall(verb, json.dumps({"name": name}), tool_call_id=f"call-{len(messages)}")}
    elif info.output_tools:
        yield {0: DeltaToolCall(info.output_tools[0].name, json.dumps({"city": name, "days": 3, "hotel": None}))}
    elif verb == "think":
        yield {0: DeltaThinkingPart(content="Let me ")}
        yield {0: DeltaThinkingPart(content="see.")}
        yield "I have thought."
    elif verb == "fail":
        raise ModelHTTPError(401, "scripted", {"error": SECRET})
    elif verb == "stumble" and heard.count(heard[-1]) == 1:
        yield "A false start"
        raise ModelHTTPError(503, "scripted", {"error": SECRET})
    elif verb == "hold":
        yield {0: DeltaThinkingPart(content="Hm.")}
        yield "First half, "
        while not await has_cue(name):
            await asyncio.sleep(0.05)
        yield "second half."
    elif verb == "time":
        yield f"{time.time()} "
        await asyncio.sleep(float(name))
        yield "over."
    else:
        yield "You said: "
        yield heard[-1][-1]


def balance(name: str) -> str:
    """Needs no approval."""
    return f"{name} has $5."


def confirm(name: str) -> str:
    """The chatting user approves it."""
    Account.objects.create(name=f"confirmed {name}")
    return "Confirmed."


def refund(name: str) -> str:
    """A manager approves it."""
    Account.objects.create(name=f"refunded {name}")
    return "Refunded."


def crash(name: str) -> str:
    """Raises."""
    raise ValueError(SECRET)


@dataclass
class Trip:
    city: str
    days: int
    hotel: str | None


model = FunctionModel(stream_function=reply, model_name="scripted")
REVIEWS = {
    "confirm": Review("Go ahead, {name}?", assign=lambda ctx: ctx.user),
    "refund": Review("Is {name} a fraud?", assign="managers"),
}
OPTIONS = {"release": False, "retry": Retry(2, delay=0)}

gated = [Tool(tool, approval=REVIEWS[tool.__name__]) for tool in (confirm, refund)]
theirs = pydantic_ai.Agent(model, name="chat_wrapped", tools=[balance, crash, confirm, refund])
AGENTS = {
    "own": register(Agent("chat_own", model, tools=[balance, crash, *gated], **OPTIONS)),
    "wrapped": register(from_pydantic(theirs, approval=REVIEWS, **OPTIONS)),
}
TYPED = {
    "own": register(Agent("trip_own", model, output=Trip, **OPTIONS)),
    "wrapped": register(from_pydantic(pydantic_ai.Agent(model, name="trip_wrapped", output_type=Trip), **OPTIONS)),
}
