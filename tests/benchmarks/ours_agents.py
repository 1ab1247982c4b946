"""A pydantic-ai agent under `from_pydantic`, and the same agent alone. Its model and its tool take no time."""

import asyncio
import time

from pydantic_ai import Agent, UsageLimits
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from agentflow import register, runs
from agentflow.agents import from_pydantic
from tests.benchmarks.ours_inline import final_state
from tests.benchmarks.workloads import connect, expect, message, scalar, timed

FEW, MANY = 20, 200
STORED = """SELECT (SELECT sum(octet_length(delta) + coalesce(octet_length(snapshot), 0)) FROM agentflow_checkpoint)
    + (SELECT sum(pg_column_size(event)) FROM agentflow_event event)"""


async def reply(messages, info):
    """The prompt says how many calls to make, one in each reply."""
    made, wanted = len(messages) // 2, int(messages[0].parts[-1].content)
    part = ToolCallPart("read", {"page": made}) if made < wanted else TextPart(f"Read {made}.")
    return ModelResponse([part], usage=RequestUsage(input_tokens=100, output_tokens=10))


def read(page: int) -> str:
    return message(page)["content"][:200]


agent = Agent(FunctionModel(reply), name="reader", tools=[read])


def trials(run, stored=lambda: 0):
    def measure(calls):
        before, cpu = stored(), time.process_time()
        wall, answer = timed(run, str(calls))
        cpu = (time.process_time() - cpu) * 1000
        expect(answer(), f"Read {calls}.")
        return {
            "ms": wall,
            "call": wall / (2 * calls + 1),
            "cpu": cpu / (2 * calls + 1),
            "kb": (stored() - before) / 1e3,
        }

    while True:
        measure(FEW)
        yield {f"{name}_{calls}": value for calls in (FEW, MANY) for name, value in measure(calls).items()}


def wrapped(url):
    graph, db = register(from_pydantic(agent)), connect(url)

    def run(prompt):
        finished = runs.invoke(graph, {"prompt": prompt})
        return lambda: final_state(finished)["answer"]

    yield from trials(run, lambda: int(scalar(db, STORED) or 0))


def bare(url):
    with asyncio.Runner() as loop:

        def run(prompt):
            result = loop.run(agent.run(prompt, usage_limits=UsageLimits(request_limit=None)))
            return lambda: result.output

        yield from trials(run)
