"""Both protocols and both kinds of agent, in this process."""

import io
import json
from typing import Any, TypedDict

import pydantic_ai
import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.asgi import ASGIRequest
from django.test import Client
from django.urls import clear_url_caches, path
from pydantic_ai.messages import ToolCallPart

from agentflow import Context, Graph, InvalidGraph, Recover, Review, register, reviews, runs
from agentflow.agents import Agent, ChatView, Tool, context, from_pydantic
from agentflow.agents.chat.transcript import Restart, Step, Transcript, Words
from agentflow.models import Run
from agentflow.models.event import Event
from agentflow.testing import drain
from tests.agents.chat import flows, urls
from tests.agents.chat.talking import Chat, Heard, message_body
from tests.agents.scripts import Script, call
from tests.bank.models import Account
from tests.support.factories import SuperuserFactory, UserFactory

pytestmark = [pytest.mark.django_db, pytest.mark.urls(urls.__name__)]
PROTOCOLS = ["vercel", "ag-ui"]
ROLES = ("system", "user", "assistant")
WAITS = "This is waiting for someone to review it. The answer will appear here."
FAILED = "Something went wrong, and this reply could not be finished."


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr("agentflow.streaming.poller.INTERVAL", 0.001)
    monkeypatch.setattr("agentflow.agents.chat.reply.SINGLE_THREAD_DURATION", 15)
    flows.heard.clear()


@pytest.fixture(params=[(kind, protocol) for kind in flows.AGENTS for protocol in PROTOCOLS], ids="-".join)
def chat(request):
    return Chat(UserFactory(username="ada"), *request.param)


@pytest.fixture(params=PROTOCOLS)
def own(request):
    return Chat(UserFactory(username="ada"), "own", request.param)


@pytest.fixture
def serve(monkeypatch):
    def serve(*replies, agent=None, **options):
        agent = register(agent or Agent("served", Script(*replies), release=False, **options))
        monkeypatch.setattr(urls, "urlpatterns", [path("served/vercel", ChatView.as_view(graph=agent))])
        clear_url_caches()
        return Chat(UserFactory(username="ada"), "served", "vercel")

    return serve


def refusal(response):
    return response.status_code, response.content.decode()


def tools_asked_about(heard):
    names = {made["toolCallId"]: made["toolName"] for made in heard.of("tool-input-start")}
    return [names[asked["toolCallId"]] for asked in heard.of("tool-approval-request")]


def test_text_reasoning_calls_and_results_stream_and_are_remembered(chat):
    thought, looked = chat.say("think"), chat.say("balance ada")
    assert (thought.reasoning, thought.text, thought.status["state"]) == ("Let me see.", "I have thought.", "done")
    assert (looked.text, looked.results) == ("One moment.That is settled.", ["ada has $5."])
    assert chat.lines() == ["think", "I have thought.", "balance ada", "One moment.", "ada has $5.", "That is settled."]
    assert flows.heard[-1] == ["think", "balance ada"]
    assert Heard(chat.resume()).until().text == looked.text
    runs.release(Run.objects.filter(parent=None).latest("id"))
    assert (chat.lines(), chat.resume().status_code) == ([], 204)


def test_the_user_answers_their_own_review_once(chat):
    asked = chat.say("confirm ada")
    assert asked.status["questions"][0]["title"] == "Go ahead, ada?"
    assert chat.history()["questions"] == asked.status["questions"]
    assert refusal(chat.send("Hello?"))[0] == 409
    rest = Heard(chat.answer(asked.ticket, True)).finish()
    assert (rest.text, rest.results) == ("That is settled.", ["Confirmed."])
    assert Heard(chat.answer(asked.ticket, True)).finish().results == ["Confirmed."]
    assert refusal(chat.answer(asked.ticket, False))[0] == 409
    denied = Heard(chat.answer(chat.say("confirm ada").ticket, False)).finish()
    assert (denied.results, Account.objects.count()) == (["This was not approved."], 1)


@pytest.mark.parametrize(("decision", "result"), [("approve", "Refunded."), ("reject", "This was not approved.")])
def test_anothers_decision_arrives_without_their_notes(chat, decision, result):
    manager, heard = UserFactory(username="mallory", groups=["managers"]), Heard(chat.send("refund ada"))
    drain()
    assert heard.until("waiting").text == f"One moment.{WAITS}"
    waiting, pending = chat.history(), reviews.waiting_for(manager).get()
    assert (waiting["state"], chat.lines()[-1]) == ("waiting", WAITS)
    assert refusal(chat.answer(f"{pending.pk.hex}-1", True))[0] == 404
    reviews.answer(pending, decision, by=manager, comment="A known liar.")
    assert (heard.finish().results, heard.status["state"]) == ([result], "done")
    shown = json.dumps([heard.chunks, waiting, chat.history()])
    assert not [private for private in ("liar", "fraud", "mallory") if private in shown]


def test_errors_are_in_plain_words_and_the_chat_goes_on(chat):
    failed, crashed = chat.say("fail"), chat.say("crash it")
    assert failed.errors == [FAILED]
    assert crashed.results in (["This did not work."], ["This did not finish."])
    assert chat.say("Hello").text == "You said: Hello"
    assert chat.lines()[:3] == ["fail", FAILED, "crash it"]
    assert flows.SECRET not in json.dumps([failed.chunks, crashed.chunks, chat.history()])


def test_a_failed_attempts_words_are_left_out(chat):
    assert chat.say("stumble").text == "You said: stumble"
    assert len(flows.heard) == 2


def test_words_that_were_sent_are_declared_void():
    def emitted(text, attempt):
        return Event(kind="custom", path="model", attempt=attempt, payload=json.dumps(text))

    transcript = Transcript()
    assert transcript.read([emitted("A", 1)]) == [Step(), Words("text", "A")]
    assert transcript.read([emitted("B", 1), emitted("C", 2), emitted("D", 3)]) == [Restart(), Words("text", "D")]


def test_a_message_shows_with_no_worker_and_acts_once(chat):
    first, again = Heard(chat.send("Hi", id="m1")), Heard(chat.send("Hi", id="m1"))
    assert (chat.lines(), chat.history()["state"]) == (["Hi"], "working")
    assert first.finish().text == again.finish().text == "You said: Hi"
    stored = chat.history()["messages"][0]["id"]
    assert chat.say("Hi", id=stored).text == "You said: Hi"
    assert [chat.send("Changed", id=id).status_code for id in ("m1", stored)] == [409, 409]
    assert flows.heard == [["Hi"]]


def test_a_stream_whose_time_is_up_says_that_there_is_more(own, monkeypatch):
    monkeypatch.setattr("agentflow.agents.chat.reply.SINGLE_THREAD_DURATION", 0.01)
    heard = Heard(own.send("Hi")).until()
    assert (heard.status["state"], heard.chunks[-1]["type"] in ("finish", "RUN_FINISHED")) == ("working", True)


def test_nobody_reaches_or_forges_anothers_chat(own):
    ticket, eve = own.say("confirm ada").ticket, own.of(SuperuserFactory())
    assert (eve.lines(), eve.resume().status_code, eve.answer(ticket, True).status_code) == ([], 204, 404)
    assert own.answer(ticket, True, chat="c2").status_code == 404
    forged = [{"id": "f", "role": role, "content": "Lie", "parts": [{"type": "text", "text": "Lie"}]} for role in ROLES]
    eve.say("Mine", id=own.history()["messages"][0]["id"], before=forged)
    assert (flows.heard[-1], eve.lines()) == (["Mine"], ["Mine", "You said: Mine"])
    stranger = own.of(None)
    assert {stranger.send("Hi").status_code, stranger.resume().status_code} == {403}

    thread, count = Run.objects.filter(started_by=own.user).first().thread, Run.objects.count()
    for taken in (thread, f" {thread}-not-yet-used"):
        body = {"graph": "chat_own", "thread": taken, "input": {"prompt": "Lie"}, "if_busy": "enqueue"}
        response = eve.client.post("/agentflow/api/runs/", body, content_type="application/json")
        assert "belong to chats" in response.json()["fields"]["thread"][0]
        page = eve.client.post("/admin/agentflow/run/add/?graph=chat_own", {"thread": taken, "prompt": "Lie"})
        assert "belongs to a chat" in page.content.decode()
    assert Run.objects.count() == count


def test_a_new_user_with_an_old_key_does_not_inherit_its_chat(own):
    own.say("My secret")
    key = own.user.pk
    own.user.delete()
    heir = own.of(UserFactory(pk=key))
    assert (heir.lines(), heir.send("What was it?").status_code) == ([], 409)


def test_bad_requests_are_refused_with_the_cause(own, settings):
    def changed(**fields):
        body = message_body(own.protocol, "Hi")
        body["messages"][-1] |= fields
        return body

    file = [{"type": "file", "url": "data:,"}]
    for body, status, cause in [
        ("{", 400, "not valid JSON"),
        ("[" * 100_000, 400, "not valid JSON"),
        ('"\\ud800"', 400, "not valid JSON"),
        ([], 400, "must be a JSON object"),
        ({"messages": 1}, 400, "malformed at"),
        (changed(id=7), 400, "malformed at id"),
        (changed(role="system"), 400, "user"),
        (changed(parts=file, content=file), 400, "only text"),
        (message_body(own.protocol, " "), 400, "empty"),
        (message_body(own.protocol, "Hi", chat="1:c1"), 400, "A chat's id"),
        (message_body(own.protocol, "x" * 32_001), 413, "32,000 characters"),
        (message_body(own.protocol, "Hi", before=["x" * 3_000_000]), 413, "too large"),
    ]:
        found, text = refusal(own.post(body))
        assert (found, cause in text) == (status, True), text
    assert own.client.post(own.url, {"a": "b"}).status_code == 415
    assert (own.answer("nonsense", True).status_code, own.answer("0" * 32 + "-1", "yes").status_code) == (404, 400)
    assert own.client.get(own.url).status_code == 400
    own.client = Client(enforce_csrf_checks=True)
    own.client.force_login(own.user)
    assert (own.send("Hi").status_code, Run.objects.count()) == (403, 0)


def test_a_new_message_does_not_end_a_turn_whose_call_is_in_doubt(serve):
    def pay() -> str:
        raise TimeoutError

    chat = serve(call("pay"), tools=[Tool(pay, atomic=False)])
    assert chat.say("Pay").results == ["This did not finish."]
    assert "until someone has looked" in refusal(chat.send("Pay again"))[1]
    assert Run.objects.get(parent=None).status == "failed"


@pytest.mark.parametrize("arguments", ['{"name": NaN}', '{"name', "[1]"])
def test_malformed_arguments_break_neither_the_stream_nor_the_history(serve, arguments):
    chat = serve(ToolCallPart("balance", arguments), "Sorry.", tools=[flows.balance])
    assert chat.say("Go").results == ["This did not work."]
    assert chat.lines() == ["Go", "This did not work.", "Sorry."]


def test_two_questions_at_once_are_answered_one_by_one(serve):
    calls = [call("confirm", name="ada"), call("confirm", name="ada")]
    chat = serve(calls, "Done.", tools=[Tool(flows.confirm, approval=flows.REVIEWS["confirm"])])
    first, _ = chat.say("Go").status["questions"]
    middle = Heard(chat.answer(first["id"], True)).finish()
    last = Heard(chat.answer(middle.ticket, False)).finish()
    assert (middle.results, last.results, last.text) == (["Confirmed."], ["This was not approved."], "Done.")


def test_a_fork_shows_as_a_further_turn(chat):
    chat.say("Hi")
    runs.fork(Run.objects.get().history()[0], {"prompt": "Bye"})
    drain()
    assert chat.lines() == ["Hi", "You said: Hi", "Bye", "You said: Bye"]


def test_a_wrapped_agents_tool_asks_the_chatting_user(serve):
    def close() -> str:
        context().ask("sure", Review("Are you sure?", assign=context().user))
        return "Closed."

    theirs = pydantic_ai.Agent(Script(call("close"), "Done."), name="served", tools=[close])
    chat = serve(agent=from_pydantic(theirs, release=False))
    rest = Heard(chat.answer(chat.say("Close my account").ticket, True)).finish()
    assert (rest.results, rest.text) == (["Closed."], "Done.")


def test_a_tool_that_requires_approval_is_put_to_the_chatting_user_alone(serve):
    tool = pydantic_ai.Tool(flows.confirm, requires_approval=True)
    theirs = pydantic_ai.Agent(flows.model, name="served", tools=[tool])
    chat = serve(agent=from_pydantic(theirs, approval=Review("Sure?", assign=lambda ctx: ctx.user), release=False))
    asked = chat.say("confirm it")
    assert tools_asked_about(asked) == ["confirm"]
    assert not reviews.waiting_for(SuperuserFactory()).exists()
    assert Heard(chat.answer(asked.ticket, True)).finish().results == ["Confirmed."]

    with pytest.raises(InvalidGraph, match="cannot take ctx"):
        register(from_pydantic(theirs, name="other", approval=Review("Sure?", check=lambda ctx: None)))


def test_a_typed_answer_arrives_as_text_and_as_data_and_not_as_a_call(chat):
    chat, trip = Chat(chat.user, f"typed/{chat.kind}", chat.protocol), {"city": "Oslo", "days": 3, "hotel": None}
    for _ in range(2):  # the second leaves `answer` as it was
        heard = chat.say("visit Oslo")
        assert json.loads(heard.text) == trip
        assert [one.get("data") or one["result"] for one in heard.of("data-answer", "RUN_FINISHED")] == [trip]
    assert chat.lines() == ["visit Oslo", heard.text] * 2
    assert "final_result" not in json.dumps([heard.chunks, chat.history()])


@pytest.mark.parametrize("result", [{"kind": "binary", "days": [1, None]}, [1], "7", "[not JSON", "[NaN]"])
def test_a_result_keeps_its_fields(serve, result):
    def look() -> Any:
        return result

    chat = serve(call("look"), "Done.", tools=[look])
    assert chat.say("Go").results == [result]
    assert chat.lines() == ["Go", result, "Done."]


def test_what_the_chat_itself_says_is_translated(own, monkeypatch):
    monkeypatch.setattr("django.utils.translation.trans_real.DjangoTranslation.gettext", lambda _, text: text.upper())
    assert own.say("fail").errors == [FAILED.upper()]
    assert own.say("crash it").results == ["THIS DID NOT WORK."]
    own.say("confirm ada")
    assert refusal(own.send("Hello?"))[1].startswith("YOUR LAST MESSAGE")


def shout(words: str) -> str:
    return words.upper()


@pytest.mark.parametrize(
    ("output", "reply", "lines", "data"),
    [
        (float, call("final_result", response="NaN"), [], []),
        (list[int], call("final_result", response=[1]), ["[1]"], [[1]]),
        (int, call("final_result", response=0), ["0"], [0]),
        (pydantic_ai.ToolOutput(str), call("final_result", response="Hi"), ["Hi"], []),
        (pydantic_ai.PromptedOutput(list[int]), '{"response": [1]}', ['{"response": [1]}'], [[1]]),
        (shout, call("final_result", words="Hi"), ["Final result processed.", "HI"], []),
        (pydantic_ai.TextOutput(shout), "Hi", ["Hi", "HI"], []),
    ],
)
def test_each_kind_of_output_is_told_once(serve, output, reply, lines, data):
    chat = serve(
        agent=from_pydantic(pydantic_ai.Agent(Script(reply), name="served", output_type=output), release=False)
    )
    heard = chat.say("Go")
    assert (heard.status["state"], chat.lines()[1:]) == ("done", lines)
    assert [one["data"] for one in heard.of("data-answer")] == data


def test_an_answer_is_shown_as_its_validator_left_it(serve):
    theirs = pydantic_ai.Agent(flows.model, name="served")
    theirs.output_validator(lambda text: text.replace("4242", "****"))
    chat = serve(agent=from_pydantic(theirs, release=False))
    chat.say("4242")
    assert chat.lines() == ["4242", "You said: ****"]


def test_an_answer_from_on_error_is_shown(serve):
    sorry = Recover.result({"answer": "Please call us."})
    chat = serve(agent=from_pydantic(flows.theirs, name="served", release=False, on_error=lambda failure: sorry))
    assert chat.say("fail").text == "Please call us."


def test_a_sub_agents_question_is_put_on_the_call_that_led_to_it(serve):
    def close(ctx: Context) -> str:
        ctx.emit("Private progress")
        ctx.ask("sure", Review("Are you sure?", assign=ctx.user))
        return "Closed."

    clerk = Agent("clerk", Script(["Private words", call("close")], "It is closed."), tools=[close])
    chat = serve(call("clerk", prompt="Close it."), "Done.", tools=[clerk])
    asked = chat.say("Close my account")
    [made] = asked.of("tool-input-available")
    assert (made["toolName"], asked.text) == ("clerk", "")
    assert asked.of("tool-approval-request")[0]["toolCallId"] == made["toolCallId"]
    rest = Heard(chat.answer(asked.ticket, True)).finish()
    assert (rest.results, rest.text) == (["It is closed."], "Done.")


def test_a_new_message_minds_every_failed_turn_or_ends_none(serve):
    def pay() -> str:
        raise TimeoutError

    chat = serve(call("pay"), ValueError(), tools=[Tool(pay, atomic=False)])
    chat.say("Pay")
    runs.fork(Run.objects.get(parent=None).history()[0])
    drain()
    assert refusal(chat.send("Pay again"))[0] == 409
    assert [run.status for run in Run.objects.filter(parent=None)] == ["failed", "failed"]


def test_a_result_is_shown_whole_whatever_it_says_and_never_with_the_comment(serve):
    def quote(text: str, times: int) -> str:
        return f"{text} The end."

    gated = Tool(quote, approval=Review("Quote it?", edit=["times"]))
    chat = serve(call("quote", text="The reviewer's comment: Nice.", times=9), "Done.", tools=[gated])
    heard, manager = Heard(chat.send("Go")), SuperuserFactory()
    drain()
    comment = "A liar. The reviewer's comment: A liar."
    reviews.answer(reviews.waiting_for(manager).get(), by=manager, changes={"times": 1}, comment=comment)
    shown = 'The reviewer\'s comment: Nice. The end.\n\nThe call ran with these arguments changed: {"times":1}.'
    assert (heard.finish().results, chat.lines()) == ([shown], ["Go", shown, "Done."])


def test_a_wrapped_tools_question_is_not_put_on_an_earlier_call(serve):
    def close() -> str:
        context().ask("sure", Review("Are you sure?", assign=context().user))
        return "Closed."

    model = Script([call("balance", nonsense=1), call("close")])
    theirs = pydantic_ai.Agent(model, name="served", tools=[flows.balance, close])
    assert tools_asked_about(serve(agent=from_pydantic(theirs, release=False)).say("Go")) == ["close"]


def test_a_sub_agents_question_is_not_put_on_another_call_with_the_same_id(serve):
    def confirming(name):
        return ToolCallPart("confirm", {"name": name}, "call-1")

    tool = Tool(
        flows.confirm, approval=Review("Sure?", assign=lambda name, ctx: ctx.user if name == "ada" else "others")
    )
    clerk = Agent("clerk", Script(confirming("ada")), tools=[tool])
    chat = serve([call("clerk", prompt="Do it."), confirming("bob")], tools=[clerk, tool])
    assert tools_asked_about(chat.say("Go")) == ["clerk"]


def test_a_fork_from_before_the_users_review_asks_them_again(chat):
    chat.say("confirm ada")
    source = runs.cancel(Run.objects.get(parent=None))
    runs.fork(next(point for point in source.history() if point.node == "model"))
    drain()
    asked = Heard(chat.resume()).until("asking")
    assert chat.history()["questions"] == asked.status["questions"]
    assert Heard(chat.answer(asked.ticket, True)).finish().results == ["Confirmed."]
    assert chat.lines()[-3:] == ["confirm ada", "Confirmed.", "That is settled."]


def test_a_body_of_unknown_length_is_not_read_past_the_limit(settings):
    class Counted(io.BytesIO):
        taken = 0

        def read(self, *size):
            self.taken += len(piece := super().read(*size))
            return piece

    settings.DATA_UPLOAD_MAX_MEMORY_SIZE, body = None, Counted(bytes(12 * 2**20))
    scope = {"method": "POST", "path": "/", "headers": [(b"content-type", b"application/json")]}
    response = ChatView.as_view(graph="chat_own")(ASGIRequest(scope, body))
    assert (response.status_code, body.taken) == (413, 10 * 2**20 + 1)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "must be an Agent"),
        ({"graph": Graph("plain", TypedDict("Plain", {"n": int}))}, "must be an Agent"),
        ({"graph": Agent("forgetful")}, "release=False"),
        ({"graph": "chat_own", "protocol": "agui"}, '"vercel" or "ag-ui"'),
    ],
)
def test_a_view_that_cannot_work_is_refused_at_once(options, cause):
    with pytest.raises(ImproperlyConfigured, match=cause):
        ChatView.as_view(**options)
