"""pydantic-ai's own suite for durable engines. A recovery is a fork, which starts with no coroutine and must replay."""

import pytest
from asgiref.sync import sync_to_async
from django.db import connections
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from agentflow import register, runs
from agentflow.agents import Durability, from_pydantic
from agentflow.models import Run


def journal(state):
    return [entry["key"] for entry in state.get("_journal", [])]


def report(run):
    assert run.status == "completed", run.traceback or run.reason
    return EngineRun(str(run.pk), run.state["answer"], journal(run.state))


class Engine:
    name = "agentflow"

    def durability(self):
        return Durability()

    @sync_to_async
    def run(self, agent, prompt):
        return report(runs.invoke(register(from_pydantic(agent)), {"prompt": prompt}))

    @sync_to_async
    def recover(self, run, *, after=None):
        steps = [one for one in Run.objects.get(pk=run.id).history() if one.kind == "step"]
        # The last checkpoint holds the answer, so the whole record that a crash can leave ends at the one before it.
        kept = [one for one in steps[:-1] if after is not None and len(journal(one.state)) >= after]
        return report(runs.advance(runs.fork(kept[0] if kept else steps[-2])))


@pytest.mark.django_db(transaction=True)
class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    async def engine(self, monkeypatch):
        monkeypatch.setenv("PYDANTIC_AI_REQUIRE_CONFORMANCE_EXTRAS", "1")
        yield Engine()
        await sync_to_async(connections.close_all)()
