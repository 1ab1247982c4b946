"""What holds for every kind of agent, on a scripted model: its memory of calls, its prompt, and a test's override."""

from dataclasses import replace

import pytest
from pydantic_ai.messages import ToolReturn, UserPromptPart

from agentflow import Budget, InvalidState, register, runs
from agentflow.agents import Agent
from agentflow.testing import override_model
from tests.agents.scripts import Script, call


def refund(order: int) -> str:
    return f"Refunded {order}."


@pytest.fixture
def chat(make_agent):
    def chat(model, **options):
        agent = make_agent(model, tools=[refund], release=False, **options)
        return lambda prompt: runs.invoke(agent, {"prompt": prompt}, thread="chat", if_busy="replace")

    return chat


def refunds_heard(model):
    parts = (part for message in model.requests[-1][0] for part in message.parts)
    return [part.content for part in parts if part.part_kind == "tool-return"]


def test_a_run_with_no_prompt_is_refused_at_start(chat):
    chat(Script("Hello"))("Hi")
    with pytest.raises(InvalidState, match="needs its own 'prompt'"):
        runs.start("assistant", thread="chat")


@pytest.mark.parametrize("release_on_error", [False, True])
def test_the_calls_of_failed_turns_are_remembered_once(chat, release_on_error):
    down = ValueError("The model is down.")
    model = Script(call("refund", order=1), down, down, call("refund", order=2), down, "Both done.", "Bye.")
    say = chat(model, release_on_error=release_on_error)
    assert [say(prompt).status for prompt in ("Refund 1.", "Hello?", "Refund 2.")] == ["failed"] * 3
    for prompt in ("Well?", "Thanks."):
        run = say(prompt)
        assert (run.error, refunds_heard(model)) == ("", ["Refunded 1.", "Refunded 2."])
    prompts = [message["content"] for message in run.state["messages"] if message["role"] == "user"]
    assert prompts == ["Refund 1.", "Refund 2.", "Well?", "Thanks."]


@pytest.mark.parametrize("release_on_error", [False, True])
def test_a_released_thread_forgets_its_failed_turns_too(chat, release_on_error):
    model = Script("Hello", call("refund", order=1), ValueError(), "Who are you?")
    say = chat(model, release_on_error=release_on_error)
    first, failed = say("Hi"), say("Refund 1.")
    runs.release(first if release_on_error else failed)
    assert len(say("Well?").state["messages"]) == 2


def test_a_cancelled_supervisor_remembers_the_calls_of_its_sub_agent(make_agent):
    clerk = make_agent(Script(call("refund", order=1)), tools=[refund])
    boss = register(Agent("boss", Script(call("assistant", prompt="Refund 1."), "Fine."), tools=[clerk], release=False))
    run = runs.invoke(boss, {"prompt": "Go."}, thread="chat", pause_before=["assistant/assistant/model"])
    assert runs.advance(runs.resume(run)).status == "waiting"
    run = runs.invoke(boss, {"prompt": "Well?"}, thread="chat", if_busy="replace")
    assert run.state["messages"][2]["content"].endswith('calls:\n- refund({"order": 1}): Refunded 1.')


def test_a_results_metadata_is_not_for_the_model(make_agent):
    def pay() -> ToolReturn:
        return ToolReturn("Paid.", metadata="secret")

    model = Script(call("pay"), "Fine.")
    runs.invoke(make_agent(model, tools=[pay]), {"prompt": "Pay."})
    assert model.heard() == ["Paid."]


def test_a_model_prepares_the_messages_that_it_is_sent(chat):
    class Particular(Script):
        def prepare_messages(self, messages, *rest):
            return [*messages[:-1], replace(messages[-1], parts=[UserPromptPart("Prepared")])]

    model = Particular("Hello")
    assert chat(model)("Hi").state["messages"][0]["content"] == "Hi"
    assert model.heard() == ["Prepared"]


def test_override_model_replaces_the_model_for_as_long_as_it_lasts(chat):
    say = chat(Script("Own"))
    with override_model(Script("Outer")):
        with override_model(Script("Inner")):
            assert say("Hi").state["answer"] == "Inner"
        assert say("Hi").state["answer"] == "Outer"
    assert say("Hi").state["answer"] == "Own"


def test_an_override_needs_neither_a_price_nor_the_real_models_provider(chat):
    say = chat("unknown:model", budget=Budget(1))
    with override_model(Script("Hello")):
        run = say("Hi")
    assert (run.error, run.spent) == ("", 0)
