"""Agents against each provider's real client, which talks to a loopback server in that provider's format."""

import json
import re
import time
from decimal import Decimal
from functools import cache

import pytest
from pydantic_ai.models.fallback import FallbackModel

from agentflow import Budget, Retry, runs
from tests.agents.openai_server import OpenAIServer
from tests.agents.providers import PROVIDERS, Thought, whole_body

ONE_CALL = Decimal("0.002")
STREAM = "text/event-stream"
REFUND = ("refund", {"amount": 5})


@pytest.fixture(scope="module")
def connect():
    with OpenAIServer() as server:
        yield cache(lambda name: PROVIDERS[name](server))


@pytest.fixture(params=PROVIDERS)
def provider(request, connect):
    return connect(request.param)


def only(*names):
    return pytest.mark.parametrize("provider", names, indirect=True)


def stopping(**reasons):
    cases = [(name, stop) for name, stops in reasons.items() for stop in stops.split()]
    return pytest.mark.parametrize(("provider", "stop"), cases, indirect=["provider"])


@pytest.fixture
def refunds():
    return []


@pytest.fixture
def say(make_agent, provider, refunds):
    """Takes one turn in a chat with an agent that can refund."""

    def refund(amount: int = 999) -> str:
        refunds.append(amount)
        return "Refunded."

    def statement() -> str:
        return "line " * 2000

    @cache
    def agent():
        options = {"price": (1, 10), "release": False, "retry": Retry(4, delay=0)}
        return make_agent(provider.model, tools=[refund, statement], **options)

    return lambda prompt="Hi", **options: runs.invoke(agent(), {"prompt": prompt}, thread="chat", **options)


def contents(run):
    return [message["content"] for message in run.state["messages"]]


def emitted(run):
    return [(event.attempt, event.data) for event in runs.stream(run, follow=False) if event.kind == "custom"]


def test_a_whole_stream_gives_reasoning_a_call_and_an_answer(provider, say, refunds):
    provider.will(provider.reply(Thought("Hm."), REFUND), provider.reply("Done", "."))
    run = say()
    assert (run.error, contents(run), refunds, run.spent) == ("", ["Hi", "", "Refunded.", "Done."], [5], 2 * ONE_CALL)
    assert [data for _, data in emitted(run)] == ["Done", "."]
    assert [event.data for event in runs.stream(run, follow=False) if event.kind == "reasoning"] == ["Hm."]
    assert "Refunded." in provider.sent[1]


@only("anthropic", "google")
def test_a_signature_goes_back_with_the_call(provider, say):
    provider.will(provider.reply(Thought("Hm."), REFUND), provider.reply("Done."))
    say()
    assert "c2lnbmVk" in provider.sent[1]


def test_a_cut_stream_is_tried_again_and_no_call_from_it_runs(provider, say, refunds):
    provider.will(provider.reply("Half", cut=True), provider.reply(REFUND, cut=True), provider.reply("Whole"))
    run = say()
    assert (run.error, contents(run), refunds) == ("", ["Hi", "Whole"], [])
    assert emitted(run) == [(1, "Half"), (3, "Whole")]
    assert run.spent > ONE_CALL


def test_a_200_with_no_reply_in_it_is_tried_again(provider, say):
    nothing = [whole_body(200, ""), whole_body(200, "<html>", "text/html"), whole_body(200, 'data: {"i\n\n', STREAM)]
    provider.will(*nothing, provider.reply("Hello"))
    run = say()
    assert (run.error, contents(run)) == ("", ["Hi", "Hello"])


def test_overload_is_tried_again_before_and_inside_a_stream(provider, say):
    inside = provider.reply("Hal", cut=True, then=provider.overload_event())
    provider.will(provider.refuse("overload"), inside, provider.reply("Hello"))
    run = say()
    assert (run.error, contents(run), emitted(run)) == ("", ["Hi", "Hello"], [(2, "Hal"), (3, "Hello")])


def test_a_429_makes_one_request_and_waits_as_told(provider, say):
    provider.will(provider.refuse("rate", Retry_After=120))
    run = say()
    assert (run.status, len(provider.sent), run.spent) == ("queued", 1, 0)
    assert run.due - time.time() > 60


@only("google")
def test_geminis_delay_in_the_body_is_honoured(provider, say):
    status, body = provider.error("rate")
    body["error"]["details"] = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "120s"}]
    provider.will(whole_body(status, json.dumps(body)))
    assert say().due - time.time() > 60


def test_fallback_models_wait_as_told(make_agent, connect):
    first, second = connect("anthropic"), connect("google")
    first.will(first.refuse("rate", Retry_After=120), second.refuse("overload"))
    agent = make_agent(FallbackModel(first.model, second.model), retry=Retry(delay=0))
    run = runs.invoke(agent, {"prompt": "Hi"})
    assert (run.status, len(first.sent)) == ("queued", 2)
    assert run.due - time.time() > 60


def test_a_wrong_key_is_not_tried_again(provider, say):
    provider.will(provider.refuse("key"))
    run = say()
    assert (run.status, len(provider.sent), run.spent) == ("failed", 1, 0)


at_the_length_limit = stopping(
    chat="length", responses="max_output_tokens", anthropic="max_tokens", google="MAX_TOKENS"
)


@at_the_length_limit
def test_no_call_runs_from_a_reply_at_the_length_limit(provider, stop, say, refunds):
    provider.will(provider.reply(("refund", {}), stop=stop), provider.reply("Done."))
    run = say()
    assert refunds == []
    assert run.state.get("answer") == "Done." or "IncompleteToolCall" in run.error  # pydantic-ai may give up instead.


@at_the_length_limit
@pytest.mark.parametrize("make_agent", ["own"], indirect=True)  # pydantic-ai takes such text as the answer.
def test_text_at_the_length_limit_is_no_answer(provider, stop, say):
    provider.will(provider.reply("It is 12", stop=stop), provider.reply("1200"))
    assert say().state["answer"] == "1200"
    assert "cut off" in provider.sent[1]


@stopping(chat="content_filter", responses="content_filter", anthropic="refusal", google="SAFETY RECITATION")
def test_a_filtered_reply_fails_the_run_and_runs_no_call(provider, stop, say, refunds):
    provider.will(provider.reply("Well", REFUND, stop=stop))
    run = say()
    assert (run.status, refunds, run.spent) == ("failed", [], ONE_CALL)
    assert "ContentFilterError" in run.error


@stopping(responses="failed", anthropic="schema_enforcement_failed", google="MALFORMED_FUNCTION_CALL OTHER")
def test_a_reply_that_the_provider_gave_up_on_is_tried_again(provider, stop, say, refunds):
    provider.will(provider.reply("Half", REFUND, stop=stop), provider.reply("Whole"))
    run = say()
    assert (run.error, contents(run), refunds) == ("", ["Hi", "Whole"], [])


@stopping(anthropic="stop_sequence", chat="eos_token")
def test_another_natural_end_is_an_answer(provider, stop, say):
    provider.will(provider.reply("Hello", stop=stop))
    assert say().state["answer"] == "Hello"


@only("anthropic")
def test_a_paused_reply_is_continued(provider, say):
    provider.will(provider.reply("Searching. ", stop="pause_turn"), provider.reply("Found."))
    run = say()
    assert (run.error, run.state["answer"][-6:], run.spent) == ("", "Found.", 2 * ONE_CALL)
    last = provider.server.requests[1]["messages"][-1]
    assert (last["role"], last["content"][0]["text"]) == ("assistant", "Searching.")


@only("anthropic")
def test_a_reply_that_pauses_for_ever_fails_and_is_charged(provider, say):
    provider.will(*[provider.reply("More.", stop="pause_turn") for _ in range(20)])
    run = say()
    assert (run.status, len(provider.sent), run.spent) == ("failed", 11, 11 * ONE_CALL)


@only("anthropic", "google")
def test_white_space_is_never_sent(provider, say):
    provider.will(provider.reply(Thought("Hm."), "\n\n", REFUND), provider.reply(" \n"), *[provider.reply("Done.")] * 2)
    assert (say().error, say(" ").state["answer"]) == ("", "Done.")
    texts = [json.loads(text) for text in re.findall(r'"text": ("[^"]*")', " ".join(provider.sent))]
    assert "Hi" in texts
    assert all(text.strip() for text in texts)


def talk(provider, say, *prompts):
    for prompt in prompts:
        provider.will(provider.reply("Yes."))
        say(prompt * 100)


@pytest.mark.parametrize(
    ("provider", "why"),
    [*((name, "window") for name in PROVIDERS), ("anthropic", "no room"), ("anthropic", "size")],
    indirect=["provider"],
)
def test_a_full_window_leaves_the_oldest_turns_out_of_requests_but_not_of_history(provider, why, say):
    provider.will(provider.reply(REFUND), provider.reply("Yes."))
    say("first" * 100)
    talk(provider, say, "other")
    provider.will(provider.refuse(why), provider.reply("Three."), provider.reply("Four."))
    assert say("third").state["answer"] == "Three."
    run = say("fourth")
    held = [[word for word in ("first", "Refunded", "other", "third") if word in sent] for sent in provider.sent]
    assert held == [["first", "Refunded", "other", "third"], ["other", "third"], ["other", "third"]]
    assert (len(contents(run)), contents(run)[0]) == (10, "first" * 100)


@only("anthropic")
def test_a_window_that_fills_in_mid_reply_is_no_long_reply(provider, say):
    talk(provider, say, "first", "other")
    provider.will(provider.reply("Hal", stop="model_context_window_exceeded"), provider.reply("Whole"))
    run = say("third")
    assert (contents(run)[-2:], emitted(run)) == (["third", "Whole"], [(1, "Hal"), (2, "Whole")])
    assert ("first" in provider.sent[1], "other" in provider.sent[1], run.spent) == (False, True, 2 * ONE_CALL)


@only("chat")
def test_a_result_that_fills_the_window_is_shortened_and_its_call_stays(provider, say):
    talk(provider, say, "first")
    provider.will(provider.reply(("statement", {})), provider.refuse("window"), provider.reply("Long."))
    run = say()
    assert (run.state["answer"], contents(run)[-2]) == ("Long.", "line " * 2000)
    assert (provider.sent[2].count("line "), "first" in provider.sent[2]) == (1000, True)


@only("chat")
def test_a_prompt_that_alone_fills_the_window_fails_only_its_own_turn(provider, say):
    talk(provider, say, "first")
    provider.will(provider.refuse("window"), provider.refuse("window"), provider.reply("Hello"))
    assert say("huge" * 1000).status == "failed"
    assert say(if_busy="replace").state["answer"] == "Hello"
    assert ("huge" in provider.sent[2], "first" in provider.sent[2]) == (False, True)


@only("chat")
def test_a_prompt_that_the_budget_cannot_cover_is_not_sent(provider, say):
    provider.will()
    run = say("word " * 200_000, budget=Budget("0.01"))
    assert (run.error.partition(":")[0], provider.sent, run.spent) == ("BudgetExceeded", [], 0)
