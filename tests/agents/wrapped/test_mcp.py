"""A real MCP server, in a process of its own."""

import sys
from pathlib import Path

import pytest
from fastmcp.client.transports import StdioTransport
from pydantic_ai import Agent
from pydantic_ai.mcp import MCPToolset

from agentflow import Review, reviews, runs
from tests.agents.scripts import Script, call
from tests.agents.wrapped.helpers import answer, steps, wrap


def test_a_servers_calls_are_steps_that_a_pause_does_not_repeat(db, tmp_path):
    log, script = tmp_path / "log", Path(__file__).with_name("mcp_server.py")
    server = MCPToolset(StdioTransport(sys.executable, [str(script), str(log)]), include_instructions=True)
    model = Script(call("ship", parcel=1), call("ship", parcel=2), call("ship", parcel=30), "Shipped.")
    review = Review("Ship parcel {parcel}?", edit=["parcel"], when=lambda parcel: parcel > 2)
    graph = wrap(Agent(model, toolsets=[server]), approval={"ship": review})
    run = runs.invoke(graph, {"prompt": "Ship."})
    assert run.pending.get().title == "Ship parcel 30?"
    reviews.answer(run.pending.get(), "approve", changes={"parcel": 3}, by=None)
    run = runs.advance(run)
    assert (answer(run), steps(run).count("outside")) == ("Shipped.", 3)
    assert log.read_text().splitlines() == [f"shipped {n}" for n in (1, 2, 3)]
    assert model.heard()[0] == "Parcel 3 is on its way."
    assert "Parcels leave at noon." in model.instructions(-1)


def test_a_call_that_its_server_never_answers_is_not_handed_back_to_the_model(db, tmp_path):
    log, script = tmp_path / "log", Path(__file__).with_name("mcp_server.py")
    server, model = MCPToolset(StdioTransport(sys.executable, [str(script), str(log)])), Script(call("ship", parcel=13))
    run = runs.invoke(wrap(Agent(model, toolsets=[server])), {"prompt": "Ship."})
    assert (run.status, run.node, len(model.requests), log.read_text()) == ("failed", "outside", 1, "shipped 13\n")
    assert "It is not known whether the call of ship" in run.error


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_a_call_whose_answer_is_lost_is_made_again_under_its_key(db, tmp_path, is_dynamic):
    async def as_ada(ctx, call_tool, name, arguments):
        return await call_tool(name, arguments, metadata={"user": "ada"})

    log, script = tmp_path / "log", Path(__file__).with_name("mcp_server.py")
    server = MCPToolset(StdioTransport(sys.executable, [str(script), str(log)]), process_tool_call=as_ada)
    model = Script(call("insure", parcel=1), call("insure", parcel=1), "Insured twice.")
    run = runs.invoke(wrap(Agent(model, toolsets=[(lambda ctx: server) if is_dynamic else server])), {"prompt": "Go."})
    assert (run.status, "not known whether the call of insure" in run.error) == ("failed", True)
    assert answer(runs.advance(runs.retry(run))) == "Insured twice."
    first, again, second = log.read_text().splitlines()
    assert first == again != second and first.endswith(" ada")
