"""A pydantic-ai agent under `from_pydantic`, and the same agent alone, in the caller's process.

Its model and its tool take no time. Each reply makes one call, whose result is 200 characters. A call is a model
request or a tool call. Storage is the bytes of the checkpoints' changes and snapshots, and of the events.
"""

import asyncio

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


def conversations(url):
    unlimited = UsageLimits(request_limit=None)
    db, free = connect(url), register(from_pydantic(agent, usage_limits=unlimited))
    priced = register(from_pydantic(agent, name="priced", price=(1, 10), usage_limits=unlimited))

    def durably(graph, calls):
        before = scalar(db, STORED) or 0
        wall, run = timed(runs.invoke, graph, {"prompt": str(calls)})
        expect(final_state(run)["answer"], f"Read {calls}.")
        return wall, float(scalar(db, STORED) - before) / 1000

    def bare(calls):
        wall, result = timed(loop.run, agent.run(str(calls), usage_limits=unlimited))
        expect(result.output, f"Read {calls}.")
        return wall

    def figures(calls):
        alone, (wall, size), (with_price, _) = bare(calls), durably(free, calls), durably(priced, calls)
        steps = 2 * calls + 1
        added = {"added": wall - alone, "call": (wall - alone) / steps, "priced": (with_price - alone) / steps}
        return {"ms": wall, "bare": alone, "kb": size, **added}

    with asyncio.Runner() as loop:
        while True:
            figures(FEW)
            yield {f"{name}_{calls}": value for calls in (FEW, MANY) for name, value in figures(calls).items()}
