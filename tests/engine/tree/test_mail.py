"""Mail to a real SMTP server, under `invoke` and `drain`."""

from datetime import timedelta

import pytest
from django.urls import reverse

from agentflow import reviews, runs
from agentflow.engine.worker import mail
from agentflow.models.notice import Notice
from agentflow.testing import drain
from tests.support.factories import StaffFactory, UserFactory
from tests.support.kit import ask, flow
from tests.support.smtp import MailServer

pytestmark = pytest.mark.django_db
ANA, BEN, CAT = EVERYONE = [f"{name}@example.com" for name in ("ana", "ben", "cat")]


@pytest.fixture
def server(settings):
    settings.AGENTFLOW = {"BASE_URL": "https://shop.example"}
    for name in ("ana", "ben", "cat"):
        UserFactory(username=name, groups=["managers"])
    with MailServer() as server:
        for name, value in server.settings.items():
            setattr(settings, name, value)
        yield server


def asked():
    return runs.invoke(flow(ask(assign="managers")))


def test_a_refused_recipient_costs_the_others_nothing_and_gets_one_later(server):
    server.refused.add(ANA)
    asked()
    assert server.recipients() == [BEN, CAT]

    server.refused.clear()
    drain(advance=30)
    drain(advance=timedelta(hours=1))
    assert server.recipients() == EVERYONE and not Notice.objects.exists()


def test_each_gets_one_when_the_server_is_back(server):
    server.stop()
    asked()
    drain(advance=timedelta(hours=23))
    server.start()
    drain(advance=timedelta(minutes=15))
    assert server.recipients() == EVERYONE


def test_a_silent_server_costs_the_caller_one_timeout(server, monkeypatch):
    monkeypatch.setattr(mail, "TIMEOUT", 1)
    server.is_silent = True
    assert asked().status == "waiting"
    assert sorted(Notice.objects.values_list("attempts", flat=True)) == [0, 0, 1]


def test_nobody_is_told_late_of_a_question_that_is_closed_or_no_longer_theirs(server):
    server.stop()
    answered, moved = asked(), asked()
    reviews.answer(answered.pending.get(), by=None)
    reviews.reassign(moved.pending.get(), UserFactory(username="dan"), by=None)
    server.start()
    drain(advance=60)
    assert server.recipients() == ["dan@example.com"]


def test_operators_see_what_never_went_and_can_send_it_again(server, client):
    server.refused.add(ANA)
    asked()
    client.force_login(StaffFactory(permissions=["view_run"]))
    run_list, unsent = (reverse(f"admin:agentflow_{name}_changelist") for name in ("run", "notice"))
    assert "not been told" not in client.get(run_list).text

    drain(advance=timedelta(hours=25))
    assert "not been told" in client.get(run_list).text
    assert all(text in client.get(unsent).text for text in (ANA, "Given up", "No such mailbox"))

    server.refused.clear()
    again = {"action": "send_again", "_selected_action": Notice.objects.get().pk}
    client.post(unsent, again)
    drain()
    assert server.recipients() == [BEN, CAT]
    client.force_login(StaffFactory(permissions=["view_run", "change_run"]))
    client.post(unsent, again)
    drain()
    assert server.recipients() == EVERYONE

    client.force_login(StaffFactory())
    assert client.get(unsent).status_code == 403
