"""The loop: answers, corrections, limits, memory and cost."""

import subprocess
import sys
from decimal import Decimal
from typing import TypedDict

import pytest
from pydantic import BaseModel
from pydantic_ai.messages import (
    BinaryContent,
    ModelResponse,
    TextContent,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolReturn,
)

from agentflow import END, START, Budget, Graph, InvalidGraph, Recover, Review, register, reviews, runs
from agentflow.agents import Agent, Tool
from agentflow.testing import drain
from tests.agents.scripts import Script, call, invoke
from tests.support.factories import UserFactory

pytestmark = pytest.mark.usefixtures("db")

PRICE = (10_000, 100_000)  # Each scripted call costs 2.


def add(a: int, b: int = 1) -> int:
    return a + b


class Quote(BaseModel):
    item: str
    price: Decimal


def test_a_reply_is_the_answer():
    run = invoke(Script("Hello"), price=PRICE)
    assert (run.status, run.state["answer"], run.spent) == ("completed", "Hello", 2)
    assert run.state["messages"] == [
        {"role": "user", "content": "Go."},
        {
            "role": "assistant",
            "content": "Hello",
            "tool_calls": [],
            "model": "script",
            "input_tokens": 100,
            "output_tokens": 10,
            "cost": "2",
        },
    ]


def test_instructions_may_depend_on_who_asks():
    model = Script("Hello")
    invoke(model, instructions=lambda ctx: f"Serve {ctx.user.username}.", by=UserFactory(username="ann"))
    assert model.instructions() == "Serve ann."


def test_the_default_model_is_the_setting(settings):
    assert 'set AGENTFLOW["MODEL"]' in (run := invoke(None)).error
    settings.AGENTFLOW = {"MODEL": Script("Hello")}
    assert runs.advance(runs.retry(run)).state["answer"] == "Hello"


@pytest.mark.parametrize(
    ("bad", "told"),
    [
        (call("ad", a=1), "no tool 'ad'. The tools are: add"),
        (call("add", a="many"), "a: Input should be a valid integer"),
        (call("add"), "a: Missing"),
        (call("add", a=1, c=2), "c: Unexpected"),
        (ToolCallPart("add", '{"a": 1'), "Invalid JSON"),
        (ToolCallPart("add", "[1]"), "Invalid arguments"),
        (ToolCallPart("add", '{"a": "\ud800"}'), "valid integer"),
        (" ", "empty"),
    ],
)
def test_a_bad_reply_goes_back_to_the_model(bad, told):
    model = Script(bad, call("add", a=1), "2")
    assert invoke(model, tools=[add]).state["answer"] == "2"
    assert told in model.heard(1)[-1]
    assert model.heard(2) == ["2"]


def test_results_go_back_in_the_order_of_the_calls_even_when_their_ids_clash():
    calls = [ToolCallPart("add", arguments, "same") for arguments in ({"a": 1}, {}, {"a": 3})]
    model = Script(calls, "Done")
    invoke(model, tools=[add])
    first, second, third = model.heard()
    assert (first, "Missing" in second, third) == ("2", True, "4")


def test_typed_output_is_corrected_until_it_fits():
    good = call("final_result", item="pen", price="1.10")
    model = Script("A pen.", call("final_result", item="pen"), [call("add", a=1), good], good)
    run = invoke(model, tools=[add], output=Quote)
    assert run.state["answer"] == Quote(item="pen", price=Decimal("1.10"))
    assert "calling the tool final_result" in model.heard(1)[0]
    assert "price: Field required" in model.heard(2)[0]
    assert model.heard(3)[0] == "2"
    assert "alone" in model.heard(3)[1]


@pytest.mark.parametrize(
    ("output", "reply", "answer"),
    [
        (list[int], call("final_result", response=[1, "2"]), [1, 2]),
        (bool, call("final_result", response=False), False),
        (Quote | None, call("final_result", response=None), None),
        (dict[str, Decimal], '{"a": "1.5"}', {"a": Decimal("1.5")}),
    ],
)
def test_output_may_be_any_type(output, reply, answer):
    assert invoke(Script(reply), output=output).state["answer"] == answer


def test_max_turns_ends_a_model_that_never_answers():
    model = Script(*[call("add", a=1)] * 9)
    run = invoke(model, tools=[add], max_turns=3, price=PRICE)
    assert (run.status, len(model.requests), run.spent) == ("failed", 3, 6)
    assert "StepLimitExceeded" in run.error
    assert "max_turns=3" in run.error


def test_on_error_may_answer_for_the_model():
    run = invoke(Script("", ValueError()), on_error=lambda failure: Recover.result({"answer": "Sorry."}))
    assert (run.status, run.state["answer"]) == ("completed", "Sorry.")


def test_a_budget_stops_the_call_that_would_pass_it():
    model = Script(*[call("add", a=1)] * 9)
    run = invoke(model, tools=[add], price=PRICE, budget=Budget(5))
    assert (run.status, len(model.requests), run.spent) == ("failed", 2, 4)
    assert "BudgetExceeded" in run.error


def test_an_unknown_price_is_an_error_only_under_a_budget():
    model = Script("Hello")
    assistant = register(Agent("assistant", model))
    run = runs.invoke(assistant, {"prompt": "Hi"}, budget=Budget(5))
    assert ("price=(input, output)" in run.error, model.requests) == (True, [])
    assert runs.invoke(assistant, {"prompt": "Hi"}).state["messages"][-1]["cost"] is None


def chat(model, **options):
    assistant = register(Agent("assistant", model, release=False, **options))
    return lambda prompt, **more: runs.invoke(assistant, {"prompt": prompt}, thread="chat", **more)


def history(model):
    return [[part.part_kind for part in message.parts] for message in model.requests[-1][0]]


def test_a_chat_remembers_and_each_prompt_gets_max_turns():
    model = Script(call("add", a=1), "Two", call("add", a=2), "Three")
    say = chat(model, tools=[add], max_turns=2)
    say("1+1?")
    assert say("And one more?").state["answer"] == "Three"
    turn = [["user-prompt"], ["tool-call"], ["tool-return"]]
    assert history(model) == [*turn, ["text"], *turn]


def test_a_chat_cancelled_between_a_call_and_its_result_goes_on():
    model = Script("Hello", call("add", a=1), "Fine")
    say = chat(model, tools=[Tool(add, approval=Review("Add?"))])
    say("Hi")
    assert say("Add.").status == "waiting"
    assert say("Never mind.", if_busy="replace").state["answer"] == "Fine"
    assert history(model) == [["user-prompt"], ["text"], ["user-prompt"]]


def test_an_edit_that_parts_calls_from_results_still_gives_a_history_that_models_accept():
    model = Script(call("add", a=1), "Two", "Fine")
    say = chat(model, tools=[add])
    run = say("1+1?")
    prompt, asked, result, answer = run.state["messages"]
    runs.advance(runs.edit(run, {"messages": [prompt, asked, answer, result]}))
    say("Again?")
    assert history(model) == [["user-prompt"], ["tool-call"], ["tool-return"], ["text"], ["user-prompt"]]


def test_an_edit_may_clear_a_chats_memory():
    model = Script("Hello", "Who?")
    say = chat(model)
    assert runs.advance(runs.edit(say("I am Ann."), {"messages": []})).status == "completed"
    say("Who am I?")
    assert history(model) == [["user-prompt"]]


def test_a_providers_reasoning_is_replayed_to_it():
    thought = ThinkingPart("Hm.", signature="signed", provider_name="acme")
    model = Script(ModelResponse([thought, TextPart("Let me add."), call("add", a=1)]), "Two")
    invoke(model, tools=[add])
    assert model.requests[1][0][1].parts[0] == thought


def test_odd_characters_survive_or_are_replaced():
    assert invoke(Script("a\0b\ud800")).state["answer"] == "a\0b?"


def test_an_agent_is_a_node_of_another_graph():
    class Ticket(TypedDict, total=False):
        question: str
        reply: str

    graph = Graph("ticket", Ticket)
    graph.add("draft", Agent("writer", Script("Hello")), takes={"prompt": "question"}, gives={"answer": "reply"})
    graph.edge(START, "draft", END)
    assert runs.invoke(register(graph), {"question": "Hi"}).state == {"question": "Hi", "reply": "Hello"}


def test_a_fork_from_before_a_call_asks_afresh():
    model = Script(call("add", a=1), "Two", "Two again")
    run = invoke(model, tools=[Tool(add, approval=Review("Add?"))])
    reviews.answer(run.pending.get(), by=None)
    drain()
    run.refresh_from_db()
    fork = runs.advance(runs.fork(next(point for point in run.history() if point.node == "model")))
    reviews.answer(fork.pending.get(), by=None, changes={})
    assert runs.advance(fork).state["answer"] == "Two again"


@pytest.mark.parametrize(
    ("options", "why"),
    [({"price": 3}, "price takes"), ({"price": (1, -1)}, "price takes"), ({"max_turns": 0}, "max_turns")],
)
def test_a_wrong_option_is_refused_where_it_is_written(options, why):
    with pytest.raises(InvalidGraph, match=why):
        Agent("assistant", **options)


WITHOUT_THE_EXTRA = """
import sys
sys.modules["pydantic_ai"] = sys.modules["yaml"] = None
from agentflow import register
from agentflow.agents import Agent
from agentflow.agents.llm import Llm
register(Agent("assistant", "openai:any"))
Llm("openai:any").ask("", [], [])
"""


@pytest.mark.sqlite
def test_without_the_extra_agents_load_and_a_model_call_says_what_to_install():
    result = subprocess.run([sys.executable, "-c", WITHOUT_THE_EXTRA], capture_output=True, text=True)
    assert 'pip install "django-agentflow[llm]"' in result.stderr.splitlines()[-1]


def test_instructions_may_be_async():
    async def instructions(ctx):
        return f"Serve {ctx.user.username}, one of {await type(ctx.user).objects.acount()}."

    model = Script("Hello")
    assert invoke(model, instructions=instructions, by=UserFactory(username="ann")).error == ""
    assert model.instructions() == "Serve ann, one of 1."


def described(a: int) -> None: ...


described.__doc__ = LONG = "word " * 2000


@pytest.mark.parametrize(
    ("options", "replies"),
    [
        ({"instructions": LONG}, []),
        ({"tools": [described]}, []),
        ({"tools": [Tool(lambda: LONG, name="read")]}, [call("read")]),
    ],
    ids=["instructions", "tools", "a result"],
)
def test_a_reservation_counts_all_that_would_be_sent(options, replies):
    model = Script(*replies)
    run = invoke(model, price=PRICE, budget=Budget(10), **options)
    assert (run.error.partition(":")[0], len(model.requests)) == ("BudgetExceeded", len(replies))


PICTURE = BinaryContent(b"\x89PNG" * 9000, media_type="image/png")
NOT_SHOWN = "The call ran, but its result could not be shown (it holds a {})."


@pytest.mark.parametrize(
    ("returned", "heard"),
    [
        (ToolReturn({"paid": 5}, metadata="secret"), '{"paid":5}'),
        (
            ToolReturn("Paid.", content=["A receipt.", TextContent("More.", metadata="secret")]),
            "Paid.\n\nA receipt.\n\nMore.",
        ),
        ([ToolReturn(1, metadata="secret")], NOT_SHOWN.format("ToolReturn")),
        (PICTURE, NOT_SHOWN.format("BinaryContent")),
        ({"pages": [PICTURE]}, NOT_SHOWN.format("BinaryContent")),
        (ToolReturn("See.", content=[PICTURE]), NOT_SHOWN.format("BinaryContent")),
    ],
    ids=range(6),
)
def test_pydantic_ais_results_mean_what_it_says_or_are_refused(returned, heard):
    model = Script(call("fetch"), "Fine")
    invoke(model, tools=[Tool(lambda: returned, name="fetch")])
    assert model.heard() == [heard]
