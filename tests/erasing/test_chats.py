"""Erasing a turn of a chat."""

import pytest

from agentflow import runs
from agentflow.models import Run
from tests.agents.chat import flows, urls
from tests.agents.chat.talking import Chat, Heard
from tests.bank.models import Account
from tests.erasing.flows import MARK, tables_with
from tests.support.factories import UserFactory

pytestmark = [pytest.mark.django_db, pytest.mark.urls(urls.__name__)]


@pytest.fixture(params=flows.AGENTS)
def chat(request, monkeypatch):
    monkeypatch.setattr("agentflow.streaming.poller.INTERVAL", 0.001)
    return Chat(UserFactory(username="ada"), request.param, "vercel")


def turns():
    return list(Run.objects.filter(parent=None).order_by("pk"))


def test_the_chat_and_the_model_go_on_from_the_turn_before(chat):
    chat.say("one")
    chat.say(MARK, id="m2")
    chat.say("three")

    runs.erase(turns()[1])

    assert tables_with(MARK) == set()
    assert chat.lines() == ["one", "You said: one"]
    repeat = chat.send(MARK, id="m2")
    assert repeat.status_code == 409 and b"erased" in repeat.content
    chat.say("four")
    assert flows.heard[-1] == ["one", "four"]


@pytest.mark.parametrize("earlier", [0, 1])
def test_a_turn_that_was_told_of_a_cancelled_one_goes_with_it(chat, earlier):
    for _ in range(earlier):
        chat.say("one")
    ticket = chat.say(f"confirm {MARK}").ticket
    Heard(chat.answer(ticket, True))
    cut_short = runs.cancel(stop_after_the_call(turns()[-1]))
    chat.say("next")
    assert f"confirm {MARK}" in flows.heard[-1]

    runs.erase(cut_short)

    assert tables_with(MARK) == set()
    assert [bool(turn.erased_at) for turn in turns()] == [False] * earlier + [True, True]


def stop_after_the_call(run):
    runs.advance(runs.pause(run))
    while not Account.objects.exists():
        runs.advance(runs.resume(run, step=True))
    return run


def test_a_conversation_that_began_after_a_release_is_left(chat):
    chat.say(f"confirm {MARK}")
    cut_short = runs.release(runs.cancel(turns()[0]))
    chat.say("afresh")
    runs.erase(cut_short)
    assert (tables_with(MARK), chat.lines()) == (set(), ["afresh", "You said: afresh"])
