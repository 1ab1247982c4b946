"""Agents against a real HTTP client and an OpenAI-protocol server on loopback."""

import threading
from datetime import timedelta
from decimal import Decimal

import pytest
from django.db import connection
from pydantic_ai.models.fallback import FallbackModel

from agentflow import Budget, Retry, register, runs
from agentflow.agents import Agent
from agentflow.testing import drain
from tests.agents import worker_flows
from tests.agents.openai_server import break_off, refuse, respond, stream
from tests.bank.models import Ledger
from tests.support.factories import AccountFactory
from tests.support.processes import free_port
from tests.support.waiting import wait_for_status, wait_until

ONE_CALL = Decimal("0.002")  # 1,000 tokens in and 100 out, at the price below


def agent(model="openai-chat:local", **options):
    return register(Agent("assistant", model, **{"price": (1, 10), **options}))


def texts(run):
    return [event.data for event in runs.stream(run, follow=False) if event.kind == "custom"]


def test_a_model_call_holds_no_transaction_and_emits_text_while_the_reply_is_still_arriving(server, transactional_db):
    seen, waited = threading.Event(), []
    server.replies = [stream("Hel", lambda: waited.append(seen.wait(30)), "lo")]
    assistant = agent(instructions=lambda ctx: f"Atomic: {connection.in_atomic_block}")
    run = runs.invoke(assistant, {"prompt": "Hi"}, on_event=lambda event: event.kind == "custom" and seen.set())
    assert (run.state["answer"], texts(run), waited) == ("Hello", ["Hel", "lo"], [True])
    assert [message["content"] for message in server.requests[0]["messages"]] == ["Atomic: False", "Hi"]


def test_a_call_that_hangs_is_dropped_at_the_timeout_and_tried_again(server, db):
    server.replies = [stream("Warm"), break_off("Hel", hang=True), stream("Hello")]
    runs.invoke(register(Agent("warm_up", "openai-chat:local")), {"prompt": "Hi"})
    run = runs.invoke(agent(timeout=1, retry=Retry(5, delay=0)), {"prompt": "Hi"})
    assert (run.state.get("answer"), run.error) == ("Hello", "")


def test_a_streamed_tool_call_runs_and_its_result_goes_back(server, db):
    def add(a: int, b: int) -> int:
        return a + b

    server.replies = [stream(("add", {"a": 2, "b": 3}), finish="tool_calls"), stream("5")]
    run = runs.invoke(agent(tools=[add]), {"prompt": "2+3?"})
    assert server.requests[1]["messages"][-1] == {"role": "tool", "tool_call_id": "call0", "content": "5"}
    reply = run.state["messages"][-1]
    assert (reply["input_tokens"], reply["output_tokens"], reply["cost"]) == (1000, 100, "0.002")
    assert run.spent == 2 * ONE_CALL


def test_encrypted_reasoning_goes_back_to_the_provider_after_a_checkpoint(server, db):
    def now() -> str:
        return "noon"

    thought = {"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": "sealed"}
    asked = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "now", "arguments": "{}"}
    text = {"type": "output_text", "text": "Noon.", "annotations": []}
    server.replies = [
        respond(thought, asked),
        respond({"type": "message", "id": "msg_1", "role": "assistant", "content": [text]}),
    ]
    run = runs.invoke(agent("openai:gpt-6.1-terra", tools=[now]), {"prompt": "Time?"})
    assert (run.error, run.state["answer"], run.spent) == ("", "Noon.", 2 * ONE_CALL)
    _, replayed, call, result = server.requests[1]["input"]
    assert (replayed["encrypted_content"], call["call_id"], result["output"]) == ("sealed", "call_1", "noon")


def test_fallback_models_are_each_tried_once_an_attempt(server, db):
    server.replies = [refuse(503), refuse(503), refuse(503), stream("Hello")]
    model = FallbackModel("openai-chat:first", "openai-chat:second")
    run = runs.invoke(agent(model, retry=Retry(delay=0)), {"prompt": "Hi"})
    assert (run.error, run.state["answer"]) == ("", "Hello")
    assert [request["model"] for request in server.requests] == ["first", "second"] * 2


def test_a_429_makes_one_call_an_attempt_and_waits_as_told(server, db):
    server.replies = [refuse(429, Retry_After=120), stream("Hello")]
    run = runs.invoke(agent(), {"prompt": "Hi"})
    assert (run.status, len(server.requests), run.spent) == ("queued", 1, 0)
    drain(advance=timedelta(seconds=100))
    assert len(server.requests) == 1
    drain(advance=timedelta(seconds=21))
    run.refresh_from_db()
    assert (run.status, len(server.requests), run.spent) == ("completed", 2, ONE_CALL)


@pytest.mark.parametrize("refusal", [refuse(400), refuse(401), refuse(429, "insufficient_quota")])
def test_a_refusal_that_waiting_cannot_cure_is_not_retried(server, db, refusal):
    server.replies = [refusal]
    run = runs.invoke(agent(), {"prompt": "Hi"})
    assert (run.status, len(server.requests), run.spent) == ("failed", 1, 0)


@pytest.mark.parametrize("broken", [break_off("Half an ans"), stream("Half an ans", finish=None)])
def test_a_broken_stream_is_no_answer_and_is_not_free(server, db, broken):
    server.replies = [broken, stream("Whole")]
    run = runs.invoke(agent(retry=Retry(delay=0)), {"prompt": "Hi"})
    assert [message["content"] for message in run.state["messages"]] == ["Hi", "Whole"]
    assert ONE_CALL < run.spent < 2 * ONE_CALL


def test_a_server_that_is_down_is_tried_again(db, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{free_port()}/v1")
    run = runs.invoke(agent(), {"prompt": "Hi"})
    assert (run.status, run.spent) == ("queued", 0)


@pytest.mark.filterwarnings("ignore:Model .* is deprecated")
def test_a_known_model_is_charged_at_its_list_price(server, db):
    server.replies = [stream("Hello")]
    run = runs.invoke(agent("openai-chat:gpt-4o-2024-08-06", price=None, budget=Budget(1)), {"prompt": "Hi"})
    assert run.spent == Decimal("0.0035")


def test_a_reply_with_no_usage_is_not_free(server, db):
    server.replies = [stream("Hello there", usage=None)]
    run = runs.invoke(agent(), {"prompt": "Hi"})
    assert run.state["messages"][-1]["cost"] is None
    assert run.spent > 0


def test_a_missing_key_says_what_to_set(db, monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setattr("pydantic_ai.models.ALLOW_MODEL_REQUESTS", False)
    run = runs.invoke(agent(), {"prompt": "Hi"})
    assert run.status == "failed"
    assert "OPENAI_API_KEY" in run.error


def test_a_killed_worker_repeats_no_finished_call(server, qcluster):
    payment = ("pay", {"account": AccountFactory().pk, "amount": "12.50"})
    server.replies = [stream(payment), break_off("Pa", hang=True), stream("Paid.")]
    cluster = qcluster(flows=[worker_flows], agentflow={"LEASE": 3})
    run = runs.start(worker_flows.cashier, {"prompt": "Pay."})
    wait_until(lambda: texts(run) == ["Pa"])  # Readers see the text while the reply is still arriving.
    cluster.restart()
    run = wait_for_status(run, "completed")
    assert list(Ledger.objects.values_list("amount", flat=True)) == [Decimal("12.50")]
    assert [message["content"] for message in run.state["messages"]] == ["Pay.", "", "Paid 12.50.", "Paid."]
    assert len(server.requests) == 3
    assert server.requests[1] == server.requests[2]
    assert run.spent == 3 * ONE_CALL  # The call that died keeps its estimate.


def test_a_worker_runs_one_turns_calls_at_once_and_shares_its_model_between_runs(server, qcluster, tmp_path):
    calls = [("meet", {"me": me, "other": other, "folder": str(tmp_path)}) for me, other in ("ab", "ba")]
    server.replies = [stream(*calls), stream("Met."), *[stream("Hello")] * 6]
    qcluster(flows=[worker_flows])
    run = wait_for_status(runs.start(worker_flows.cashier, {"prompt": "Meet."}), "completed")
    assert [message["content"] for message in run.state["messages"][2:]] == ["a met b", "b met a", "Met."]
    for run in [runs.start(worker_flows.cashier, {"prompt": "Hi"}) for _ in range(6)]:
        assert wait_for_status(run, "completed").state["answer"] == "Hello"
    assert len(server.requests) == 8
