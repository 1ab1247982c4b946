"""Every form of the inbox and the admin, sent twice, at once, signed out and in a new session."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from threading import Barrier

import pytest
from django.contrib import admin
from django.db import connection, connections, transaction
from django.http import Http404
from django.test import Client
from django.urls import get_resolver, resolve
from django.utils import timezone

from agentflow import reviews, runs, upkeep
from agentflow.admin.controls import VERBS
from agentflow.inbox import listing, posting
from agentflow.models import Run
from agentflow.models.decision import Decision
from agentflow.models.notice import Notice
from agentflow.models.receipt import Receipt
from tests.api.helpers import every_row
from tests.inbox.office import SECRET, Office, buy
from tests.inbox.reading import Page
from tests.support.factories import UserFactory
from tests.test_routes import routes

INBOX, RUNS, NOTICES = "/agentflow/inbox/", "/admin/agentflow/run/", "/admin/agentflow/notice/"
TYPED = "as <b>agreed</b> by phone"
# Who, the page, what they fill in, and where it is posted if not to that page. A page that asks first is confirmed.
FORMS = {
    "approve": ("assignee", INBOX + "{review}/", {"decision": "approve", "comment": TYPED}),
    "reject": ("assignee", INBOX + "{review}/", {"decision": "reject", "comment": TYPED}),
    "claim": ("assignee", INBOX + "{review}/", {"claim": "take"}),
    "together": ("assignee", INBOX + "together/?id={review}", {"decision": "approve", "comment": TYPED}),
    "reassign": ("operator", INBOX + "{review}/reassign/", {"people": "pat"}),
    "guest": (None, INBOX + "guest/{review}/?key={key}", {"decision": "approve", "comment": TYPED}),
    "start": ("operator", RUNS + "add/?graph=purchase", {"value-amount": "5", "value-supplier": TYPED}),
    "send": ("operator", RUNS + "{listening}/send/?name=delivered", {}),
    "fork": ("operator", RUNS + "{run}/fork/{checkpoint}/", {"value-supplier": TYPED}),
    "edit": ("operator", RUNS + "{run}/edit/", {"value-supplier": TYPED}),
    "erase": ("operator", RUNS + "{erasable}/erase/", {}),
    "pause": ("operator", RUNS + "{run}/change/", {}, RUNS + "{run}/act/pause/"),
    "resume": ("operator", RUNS + "{paused}/change/", {}, RUNS + "{paused}/act/resume/"),
    "step": ("operator", RUNS + "{paused}/change/", {}, RUNS + "{paused}/act/step/"),
    "free": ("operator", RUNS + "{paused}/change/", {}, RUNS + "{paused}/act/free/"),
    "retry": ("operator", RUNS + "{failed}/change/", {}, RUNS + "{failed}/act/retry/"),
    "cancel": ("operator", RUNS + "{run}/change/", {}, RUNS + "{run}/act/cancel/"),
    "release": ("operator", RUNS + "{failed}/change/", {}, RUNS + "{failed}/act/release/"),
    "list: retry": ("operator", RUNS, {"action": "retry", "_selected_action": "{failed}"}),
    "list: cancel": ("operator", RUNS, {"action": "cancel", "_selected_action": "{run}"}),
    "list: send_again": ("operator", NOTICES, {"action": "send_again", "_selected_action": "{notice}"}),
}
# The ends of the routes that take no form.
ONLY_READ = ("inbox/", "files/<str:id>/", "overview/", "compare/", "export/", "pendingresponse/", "tag/")
REFUSING = ("/history/", "/delete/", "/change/", "<path:object_id>/", "pendingresponse/add/", "tag/add/", "notice/add/")
ONCE = "It was acted on once"


class Sending:
    """A form that someone has filled in, in a browser that checks out as ours."""

    def __init__(self, office, name):
        who, page, filled, *action = FORMS[name]
        ids = {**office.ids, "key": office.key}
        self.user, self.url = office.people.get(who), (*action, page)[0].format(**ids)
        self.client = self.browser(self.user)
        self.fields = Page(self.client.get(page.format(**ids))).fields
        self.fields |= {field: text.format(**ids) for field, text in filled.items()}
        if name in ("fork", "edit", "list: cancel", "list: retry"):
            with undone():
                response = self.send()
            if response.status_code == 200:
                asking = Page(response)
                button = next((one for one in asking.all("button") if one.get("name") in ("confirm", "undo")), None)
                self.fields = asking.fields | ({button["name"]: button["value"]} if button else {})
            self.client.cookies.pop("messages", None)

    @staticmethod
    def browser(user):
        client = Client(enforce_csrf_checks=True, headers={"Origin": "http://testserver"})
        if user:
            client.force_login(user)
        return client

    def send(self, client=None, **options):
        return (client or self.client).post(self.url, self.fields, **options)


@contextmanager
def undone():
    with transaction.atomic():
        yield
        transaction.set_rollback(True)


def written():
    return {name: rows for name, rows in every_row().items() if name != "Receipt"}


def told(response):
    return [str(one) for one in response.context["messages"]]


@pytest.fixture
def office(db, settings):
    office = Office(settings)
    Notice.objects.filter(pk=office.ids["notice"]).update(due=None)
    return office


def each_form(office, check, but=()):
    """One office serves them all, since it takes longer to build than to use."""
    for name in FORMS.keys() - set(but):
        with undone():
            try:
                check(Sending(office, name), name)
            except AssertionError as error:
                raise AssertionError(f"The form {name!r}: {error}") from error


def test_no_route_verb_or_action_is_missing_from_the_table():
    ids = dict.fromkeys(["review", "key", "run", "listening", "checkpoint", "erasable", "paused", "failed"], "0" * 8)
    ids = {name: f"{text}-0000-0000-0000-000000000000" for name, text in ids.items()}
    covered = {resolve((*form[3:], form[1])[0].format(**ids).partition("?")[0]).route for form in FORMS.values()}
    ours = {one for one in routes(get_resolver()) if one.startswith(("agentflow/inbox/", "admin/agentflow/"))}
    assert covered == {route for route in ours if not route.endswith((*ONLY_READ, *REFUSING))}
    lists = [one for model, one in admin.site._registry.items() if model._meta.app_label == "agentflow"]
    actions = {f"list: {getattr(action, '__name__', action)}" for one in lists for action in one.actions}
    assert {*VERBS, *actions} <= FORMS.keys()


def test_a_form_sent_twice_acts_once_and_says_what_was_done(office):
    def check(form, name):
        before = written()
        first = form.send(follow=True)
        after = written()
        second = form.send(follow=True)
        assert before != after == written()
        assert (second.status_code, second.redirect_chain) == (200, first.redirect_chain)
        if name == "together":  # it does not redirect, and reads each answer back from the record
            assert "1 of 1 answer is recorded" in Page(second).text() and not Page(second).has("af-refused")
        elif name == "guest":
            assert Page(second).text() == Page(first).text() and "Your answer is recorded" in Page(second).text()
        else:
            assert told(second)[:-1] == told(first) and ONCE in told(second)[-1]

    each_form(office, check)


def test_a_form_sent_signed_out_is_kept_through_signing_in_and_then_acts_once(office):
    def check(form, name):
        before, typed, posted = written(), TYPED in form.fields.values(), str(form.fields)
        form.client.logout()
        response = form.send()
        page = Page(response)
        assert form.fields["about"] and page.text("af-about") == form.fields["about"]
        assert "Nothing was recorded" in page.text() and "You were signed out" in page.text()
        assert (TYPED in page.text()) == typed
        assert ("Your decision Reject" in page.text()) == (name == "reject")
        assert "no-store" in response["Cache-Control"] and b"<b>" not in response.content
        assert SECRET in posted or SECRET.encode() not in response.content
        signing_in = next(link for link in page.links() if link.startswith("/admin/login/?next="))
        assert signing_in.partition("next=")[2].startswith(form.url.partition("?")[0])

        form.client, form.fields = form.browser(form.user), page.fields  # signing in changes the CSRF secret
        assert form.client.get(form.url, follow=True).status_code == 200
        page = Page(form.send())
        assert f"You are signed in as {form.user.username}, and can send it now" in page.text()
        assert written() == before

        form.fields = page.fields
        assert form.send(follow=True).status_code == 200 and written() != before
        form.client.logout()
        assert "This was already recorded" in Page(form.send()).text()

    each_form(office, check, but=["guest"])


def test_a_form_sent_after_access_has_ended_is_kept(office):
    def check(form, _name):
        form.user.user_permissions.clear()
        form.user.groups.clear()
        before, page = written(), Page(form.send())
        assert "Nothing was recorded" in page.text() or "0 of 1 answer is recorded" in page.text()
        assert (TYPED in page.text()) == (TYPED in form.fields.values()) and written() == before

    each_form(office, check, but=["guest"])


def test_a_guest_whose_link_no_longer_works_keeps_their_text(office):
    form = Sending(office, "guest")
    form.url += "x"
    assert TYPED in Page(form.send()).text() and not Decision.objects.filter(pending=office.pending).exists()


@pytest.mark.parametrize("is_signed_in", [True, False])
def test_another_sites_form_is_never_offered_for_sending(office, is_signed_in):
    form, before = Sending(office, "approve"), written()
    client = form.client if is_signed_in else form.browser(None)
    response = form.send(client, headers={"Origin": "http://other.example", "Sec-Fetch-Site": "cross-site"})
    assert response.status_code == 403 and not Page(response).all("form") and written() == before


def test_a_repeat_of_a_sending_that_crashed_does_not_guess(office, monkeypatch):
    form = Sending(office, "approve")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(reviews, "answer", lambda *_, **__: 1 / 0)
        form.send()
    Receipt.objects.update(created_at=timezone.now() - posting.PATIENCE)
    page = Page(form.send())
    assert "This may have been recorded" in page.text() and TYPED in page.text() and not page.has("af-again")


def test_a_receipt_holds_no_link_and_outlives_only_its_words(office):
    Sending(office, "guest").send()
    form = Sending(office, "start")
    form.send()
    assert office.key not in str(every_row()["Receipt"]) and "started" in str(every_row()["Receipt"])
    list(upkeep.prune(timedelta(0)))
    assert "started" in str(every_row()["Receipt"])
    runs.erase(runs.cancel(Run.objects.latest("pk")))
    count = Run.objects.count()
    assert "started" not in str(every_row()["Receipt"]) and ONCE in told(form.send(follow=True))[-1]
    assert Run.objects.count() == count
    Receipt.objects.update(created_at=timezone.now() - timedelta(days=8))
    list(upkeep.prune(timedelta(0)))
    assert not Receipt.objects.exists()


def test_resuming_a_run_that_has_since_completed_says_so(office):
    run = buy()
    runs.pause(run)
    office.ids["paused"] = run.pk
    form = Sending(office, "resume")
    runs.resume(run)
    reviews.answer(run.pending.get(), by=None)
    runs.send("purchase", run.thread, "delivered")
    assert runs.advance(run).status == "completed"
    assert "nothing was done" in told(form.send(follow=True))[0]


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("is_atomic", [False, True])
def test_two_sendings_at_once_act_once_and_get_one_answer(office, monkeypatch, is_atomic):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", is_atomic)
    take_turn, both = posting._take_turn, Barrier(2, timeout=60)

    def together(*arguments):
        both.wait()
        return take_turn(*arguments)

    def click(form):
        client = form.browser(None)
        client.cookies.update(form.client.cookies)
        try:
            response = form.send(client)
            return response.status_code, response.url, [str(one) for one in response.wsgi_request._messages]
        finally:
            connections.close_all()

    count = Run.objects.count()
    for name in ("start", "send", "step", "retry", "claim", "edit", "fork", "erase"):
        office.ids["checkpoint"] = Run.objects.get(pk=office.ids["run"]).head_id
        form = Sending(office, name)
        with monkeypatch.context() as patch, ThreadPoolExecutor(2) as pool:
            patch.setattr(posting, "_take_turn", together)
            first, second = sorted(pool.map(click, [form, form]), key=lambda answer: len(answer[2]))
        assert (302, second[1], second[2][:-1]) == first and ONCE in second[2][-1], name
    assert Run.objects.count() == count + 2


@pytest.mark.parametrize("remove", [runs.erase, lambda run: Run.objects.filter(pk=run.pk).delete()])
def test_removing_a_run_blanks_its_own_receipts_and_no_others(office, remove):
    kept = Sending(office, "approve")
    first = told(kept.send(follow=True))
    pending = buy(987_654_321).pending.get()
    office.ids["review"], office.people["assignee"] = pending.pk, UserFactory(groups=["buyers"])
    form = Sending(office, "reject")
    form.url += "?q=987654321"
    assert form.send().url.endswith("?q=987654321") and "987654321" in str(every_row()["Receipt"])
    remove(runs.advance(pending.run))
    assert "987654321" not in str(every_row()["Receipt"])
    assert told(kept.send(follow=True))[:-1] == first


@pytest.mark.parametrize("other", [{"value-amount": "7"}, {"decision": "reject"}, {"comment": ""}])
def test_a_repeat_with_other_values_is_not_taken_for_the_first(office, other):
    form = Sending(office, "approve")
    form.send(follow=True)
    form.fields |= other
    response = form.send()
    assert response.status_code == 409 and "that answer stands" in Page(response).text()


def test_someone_elses_repeat_is_not_told_the_confirmation(office):
    form = Sending(office, "approve")
    [confirmation] = told(form.send(follow=True))
    form.client.force_login(UserFactory())
    response = form.send()
    assert "This was already recorded" in Page(response).text() and confirmation not in Page(response).text("main")


def test_a_refusal_that_is_handed_back_still_rolls_back_an_atomic_request(office, monkeypatch):
    def refuse(*_):
        raise Http404

    form, before = Sending(office, "approve"), written()
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    monkeypatch.setattr(listing, "next_after", refuse)
    assert "Nothing was recorded" in Page(form.send()).text() and written() == before


def test_reassigning_what_has_since_been_decided_says_who_decided(office):
    form = Sending(office, "reassign")
    reviews.answer(office.pending, "reject", by=office.people["assignee"], comment="No")
    assert f"hand this on now. {office.people['assignee'].username} chose “Reject”" in Page(form.send()).text()
