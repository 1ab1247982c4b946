"""Stands in for a language model when none is set. It knows one job: a complaint about a numbered order."""

import asyncio
import json
import re
from collections.abc import AsyncIterator
from decimal import Decimal
from typing import Any

from pydantic_ai.messages import ModelMessage, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel

Reply = str | tuple[str, dict[str, Any]]

SECONDS_A_WORD = 0.03
HELP = 'I am a script, and only understand messages like "Order 1 arrived damaged", "late" or "wrong".'


def order_number(text: str) -> int | None:
    found = re.search(r"order\s*#?(\d{1,9})\b", text, re.IGNORECASE)
    return int(found[1]) if found else None


def as_agent(prompt: str, results: list[str]) -> Reply:
    number = order_number(prompt)
    if number is None:
        return HELP
    if not results:
        return "look_up_orders", {"question": f"What was charged for order {number}?"}
    rows = json.loads(results[0])["rows"] if results[0].startswith("{") else []
    if not rows or rows[0]["charged"] is None:
        return f"I found no charge for an order {number} of yours."
    if len(results) == 1:
        return "refund-policy", {"prompt": prompt}
    share = re.search(r"(\d+)%", results[1])
    if share is None:
        return f"You were charged ${rows[0]['charged']}. {results[1]}"
    if len(results) == 2:
        amount = Decimal(rows[0]["charged"]) * int(share[1]) / 100
        return "refund", {"order_id": number, "amount": f"{amount:.2f}", "reason": prompt}
    if results[2].startswith("Refunded"):  # A reviewer's comment may follow, and is private.
        return f"{results[2].splitlines()[0]} We are sorry for the trouble."
    return "I am sorry, but we cannot make this refund."


def as_retriever(question: str) -> Reply:
    where = {"field": "id", "op": "eq", "value": order_number(question)}
    return "run_query", {"source": "order", "select": ["customer", "product__name", "charged"], "where": where}


def as_skill(complaint: str, results: list[str]) -> Reply:
    if not results:
        return "read_skill_file", {"path": "shares.md"}
    for fault, share in re.findall(r"\| (\w+) \| (\d+%) \|", results[0]):
        if fault in re.findall(r"\w+", complaint.lower()):
            return f"The shop refunds {share} of an order that arrived {fault}."
    return "The policy refunds nothing for that."


async def reply(messages: list[ModelMessage], info: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
    prompt, results = "", list[str]()
    for part in (part for message in messages for part in message.parts):
        if isinstance(part, UserPromptPart):
            prompt, results = str(part.content), []
        elif isinstance(part, ToolReturnPart):
            results.append(str(part.content))
    tools = {tool.name for tool in info.function_tools}
    if "run_query" in tools:
        chosen = as_retriever(prompt)
    else:
        chosen = (as_skill if "read_skill_file" in tools else as_agent)(prompt, results)
    if not isinstance(chosen, str):
        yield {0: DeltaToolCall(chosen[0], json.dumps(chosen[1]))}
        return
    for word in re.findall(r"\S+\s*", chosen):
        await asyncio.sleep(SECONDS_A_WORD)
        yield word


model = FunctionModel(stream_function=reply, model_name="scripted (no language model)")
