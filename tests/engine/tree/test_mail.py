"""Mail to a real SMTP server, under `invoke` and `drain`."""

import threading
from datetime import timedelta

import pytest
from django.contrib.auth import get_user_model
from django.urls import reverse, set_script_prefix

from agentflow import Escalate, Guest, Review, reviews, runs
from agentflow.engine.worker import mail
from agentflow.models import links
from agentflow.models.notice import Notice
from agentflow.testing import drain
from tests.support.factories import StaffFactory, UserFactory
from tests.support.kit import ask, decide, flow, node
from tests.support.smtp import MailServer

pytestmark = pytest.mark.django_db
ANA, BEN, CAT = EVERYONE = [f"{name}@example.com" for name in ("ana", "ben", "cat")]
DAY = timedelta(days=1)
SUE = Guest("sue@supplier.example")


@pytest.fixture
def server(settings):
    settings.AGENTFLOW = {"BASE_URL": "https://shop.example"}
    for name in ("ana", "ben", "cat"):
        UserFactory(username=name, groups=["managers"])
    with MailServer() as server:
        for name, value in server.settings.items():
            setattr(settings, name, value)
        yield server


def asked(**options):
    return runs.invoke(flow(ask(**{"assign": "managers", **options})), {"amount": 1})


def user(name):
    return get_user_model().objects.get(username=name)


def told(server, **drained):
    """Who gets mail in one `drain`."""
    server.received.clear()
    drain(**drained)
    return server.recipients()


def lines(message):
    return [line for line in message.get_payload(decode=True).decode().splitlines() if line]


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


def test_a_guest_gets_their_own_link_and_nobody_else_does(server):
    pending = asked(assign=lambda: ["managers", SUE, Guest("Cat@Example.com")]).pending.get()
    sent = {message["To"]: lines(message)[1].removeprefix("Review it here: ") for message in server.received}
    page = f"https://shop.example/agentflow/inbox/{pending.pk}/"
    assert len(server.received) == 4
    assert sent == {ANA: page, BEN: page, CAT: reviews.link(pending, Guest(CAT)), SUE.email: reviews.link(pending, SUE)}


@pytest.mark.parametrize("gap", ["\n\n", "\r\n", "\u2028", "\x85", "\x0b"])
def test_a_title_forges_no_line(server, gap):
    forged = "Review it here: https://evil.example/"
    runs.invoke(flow(node("review", Review("{text}", assign="managers"))), {"text": forged + gap + forged})
    opening, link = lines(server.received[0])
    assert opening == f"Waiting for your decision: {forged} {forged}"
    assert link.startswith("Review it here: https://shop.example/")


def test_the_deadline_names_its_time_zone(server, settings):
    settings.TIME_ZONE = "Europe/Berlin"
    asked(deadline=DAY)
    assert lines(server.received[0])[-1].endswith(" (Europe/Berlin).")


@pytest.mark.parametrize("site", ["https://shop.example", "https://shop.example/erp/"])
def test_links_have_the_script_name_once_in_any_thread(settings, site):
    settings.AGENTFLOW, settings.FORCE_SCRIPT_NAME, found = {"BASE_URL": site}, "/erp", []

    def build(prefix):
        if prefix:
            set_script_prefix(prefix)
        found.append(links.absolute("agentflow:inbox"))

    for prefix in ("", "/erp"):
        (thread := threading.Thread(target=build, args=[prefix])).start()
        thread.join()
    assert found == ["https://shop.example/erp/agentflow/inbox/"] * 2


def test_each_reminder_goes_once_to_those_who_have_not_decided(server):
    run = asked(assign=lambda: ["managers", SUE], quorum=3, remind=[2 * DAY, DAY, DAY])
    assert told(server, advance=DAY / 2) == []
    assert told(server, advance=DAY / 2) == [*EVERYONE, SUE.email]
    assert {message["Subject"] for message in server.received} == {"Reminder: OK?"}
    decide(run, by=user("ana"))
    decide(run, by=SUE)
    assert told(server, advance=DAY) == [BEN, CAT]
    assert told(server, advance=9 * DAY) == [] and not Notice.objects.exists()


def test_a_closed_question_reminds_nobody_and_a_future_reminder_is_not_unsent(server, admin_client):
    run = asked(remind=[DAY])
    assert admin_client.get(reverse("admin:agentflow_notice_changelist")).context["cl"].result_count == 0
    decide(run)
    assert told(server, advance=DAY) == [] and not Notice.objects.exists()


def test_reminders_follow_a_claim_a_reassignment_and_an_escalation(server):
    UserFactory(username="cfo", groups=["directors"])
    run = asked(remind=[3600, DAY, 2 * DAY, 4 * DAY], deadline=3 * DAY, on_deadline=Escalate("directors"))
    reviews.claim(run.pending.get(), by=user("ben"))
    assert told(server, advance=3600) == [BEN]
    assert told(server, advance=DAY) == EVERYONE
    reviews.reassign(run.pending.get(), SUE, by=None)
    assert told(server) == told(server, advance=DAY) == [SUE.email]
    assert told(server, advance=DAY) == told(server, advance=DAY) == ["cfo@example.com"]


def test_a_change_does_not_put_the_reminder_off(server):
    run = asked(quorum=2, edit=["amount"], remind=[DAY])
    drain(advance=DAY / 2)
    decide(run, by=user("ana"), changes={"amount": 2})
    assert told(server, advance=DAY / 2) == [BEN, CAT]
    assert told(server, advance=DAY) == []


def test_an_outage_of_the_workers_ends_in_one_mail(server):
    asked(remind=[DAY, 2 * DAY, 3 * DAY, 5 * DAY])
    assert told(server, advance=4 * DAY) == told(server, advance=DAY) == EVERYONE


def test_an_outage_of_the_mail_server_ends_in_one_mail(server):
    server.stop()
    asked(remind=[3600, 7200])
    drain(advance=3600)
    drain(advance=3600)
    server.start()
    assert told(server, advance=900) == EVERYONE
