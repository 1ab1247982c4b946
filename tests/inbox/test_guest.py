"""The page that a guest's link opens."""

import logging
from typing import TypedDict

import pytest
from django.contrib.auth.admin import GroupAdmin
from django.contrib.auth.models import Group
from django.test import Client
from django.views.debug import ExceptionReporter

from agentflow import Escalate, Guest, Ref, reviews, runs
from agentflow.models.decision import Decision
from tests.inbox.flows import ask
from tests.inbox.reading import Page, read, typed
from tests.inbox.test_review import question
from tests.support.factories import StaffFactory, SuperuserFactory, UserFactory

ANN = Guest("ann@example.com")


@pytest.fixture
def client(db, settings):
    """A browser under no-referrer, at a host that wants a login everywhere."""
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.contrib.auth.middleware.LoginRequiredMiddleware"]
    return Client(enforce_csrf_checks=True, headers={"Origin": "null"})


def invited(**options):
    pending = question(**{"assign": lambda: [ANN, "managers"], **options})
    return pending, reviews.link(pending, ANN)


def test_opening_the_link_decides_nothing_and_answering_twice_acts_once(client):
    pending, link = invited()
    client.head(link)
    page = read(client, f"{link}&decision=approve")
    assert not Decision.objects.exists()
    sent = typed(page, {"amount": "700"}, decision="approve", comment="Agreed")
    for _ in range(2):
        assert "You chose “Approve”" in Page(client.post(link, sent, follow=True)).text()
    made = pending.decisions.get()
    assert (made.username, made.by, made.changes, made.comment) == (ANN.email, None, {"amount": 700}, "Agreed")
    assert "Refund" not in client.get(link).content.decode()
    another = Page(client.post(link, {"decision": "reject", "comment": "On second thoughts"})).text()
    assert "that answer stands" in another and "On second thoughts" in another and "Refund" not in another


def test_a_change_that_is_asked_again_is_still_confirmed(client):
    _, link = invited(quorum=2)
    sent = typed(read(client, link), {"amount": "700"}, decision="approve")
    assert "Your answer is recorded" in Page(client.post(link, sent, follow=True)).text()


def test_it_shows_one_review_and_no_colleague_link_or_cookie(client, colleague):
    pending, link = invited(quorum=2, deadline=3600, on_deadline=Escalate("directors"))
    runs.invoke("refund", {"amount": 31337})
    reviews.answer(pending, by=colleague, comment="Between us")
    response = client.get(link)
    html = response.content.decode()
    assert "Refund $750?" in html
    assert not [secret for secret in ("carl", "Between us", "managers", "directors", "31337") if secret in html]
    assert (Page(response).links(), dict(response.cookies)) == ([], {})


class Owned(TypedDict):
    owner: Ref[Group]


def test_whoever_is_signed_in_lends_the_guest_nothing(client):
    client.force_login(SuperuserFactory(username="root", groups=["Secret society"]))
    pending = ask(Owned, {"owner": Group.objects.create(name="Owners")}, edit=["owner"], assign=lambda: ANN)
    link = reviews.link(pending, ANN)
    html = client.get(link).content.decode()
    assert "Owners" in html
    assert not [secret for secret in ("root", "Secret society", "/admin/") if secret in html]
    client.post(link, {"decision": "approve"})
    assert pending.decisions.get().username == ANN.email


def test_a_wrong_value_is_marked_and_kept(client):
    _, link = invited()
    page = Page(client.post(link, typed(read(client, link), {"amount": "lots"}, decision="approve", comment="Hm")))
    assert "Your answer was not recorded. Please correct the marked fields." in page.text()
    assert (page.fields["value-amount"], page.fields["comment"]) == ("lots", "Hm")


@pytest.mark.parametrize(
    ("act", "status"),
    [
        (lambda pending, user: reviews.answer(pending, by=user), 410),
        (lambda pending, user: reviews.reassign(pending, user, by=user), 410),
        (lambda pending, user: runs.cancel(pending.run, by=user), 410),
        (lambda pending, user: reviews.claim(pending, by=user), 409),
    ],
    ids=["answered", "reassigned", "cancelled", "claimed"],
)
def test_a_late_answer_gets_a_plain_message_that_names_nobody_and_keeps_the_text(client, colleague, act, status):
    pending, link = invited()
    stale = read(client, link)
    act(pending, colleague)
    response = client.post(link, typed(stale, decision="approve", comment="Agreed"))
    text = Page(response).text()
    assert response.status_code == status
    assert "Your answer was not recorded" in text
    assert "Comment Agreed" in text.partition("What you typed")[2]
    assert "carl" not in text
    assert ("Refund $750?" in text) == (status == 409)
    assert not Decision.objects.filter(username=ANN.email).exists()


def test_a_dead_link_tells_nothing_of_the_values_to_whoever_guesses_at_them(client, colleague):
    pending, link = invited()
    reviews.reassign(pending, colleague, by=None)
    for guess in ("750", "751"):
        assert f"Amount {guess}" in Page(client.post(link, {"value-amount": guess, "decision": "approve"})).text()


def test_an_altered_link_opens_nothing_and_no_response_or_log_passes_the_key_on(client, caplog):
    pending, link = invited()
    path, key = link.split("?key=")
    other = runs.invoke("refund", {"amount": 5}).pending.get()
    altered = [link[:-1], path, f"{path}?key=%00é", *(link.replace(str(pending.pk), str(pk)) for pk in (other.pk, "x"))]
    responses = [client.post(url, {"decision": "approve"}) for url in altered]
    assert all("This link does not work" in Page(response).text() for response in responses)
    assert not Decision.objects.exists()
    responses += [client.get(link), client.put(link), client.post(link, {"decision": "approve"})]
    for response in responses:
        assert response["Referrer-Policy"] == "no-referrer"
        assert "no-store" in response["Cache-Control"]
    assert caplog.records
    assert key[:-1] not in str([vars(record) for record in caplog.records])


def test_the_report_of_a_crash_holds_no_key(client, caplog, monkeypatch):
    _, link = invited()
    monkeypatch.setattr(reviews, "answer", lambda *_, **__: 1 / 0)
    client.raise_request_exception = False
    assert client.post(link, {"decision": "approve"}).status_code == 500
    [record] = [record for record in caplog.records if record.levelno == logging.ERROR]
    report = ExceptionReporter(record.request, *record.exc_info, is_email=True)
    assert link.split("?key=")[1] not in report.get_traceback_text() + report.get_traceback_html()


def test_rows_to_choose_from_are_listed_only_to_those_whom_the_admin_admits(client, monkeypatch):
    class Choice(TypedDict):
        team: Ref[Group]

    chosen, other = (Group.objects.create(name=name) for name in ("chosen", "another customer"))
    monkeypatch.setattr(GroupAdmin, "has_view_permission", lambda *_: True)  # as hosts write for "all staff"
    customer, staff = UserFactory(), StaffFactory()
    pending = ask(Choice, {"team": chosen}, assign=lambda: [ANN, customer, staff], edit=["team"])
    assert other.name not in read(client, reviews.link(pending, ANN)).text()
    for user in (customer, staff):
        client.force_login(user)
        assert (other.name in read(client, f"/agentflow/inbox/{pending.pk}/").text()) == user.is_staff
