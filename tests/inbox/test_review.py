from datetime import timedelta
from decimal import Decimal
from typing import TypedDict

import pytest
from django import forms
from django.contrib.auth.models import Group
from django.core.exceptions import ValidationError
from django.test import Client

from agentflow import Escalate, Ref, reviews, runs, testing
from agentflow.graph.registry import GRAPHS
from agentflow.inbox.reassigning import ReassignForm
from tests.bank.models import Account, Ledger
from tests.inbox.flows import Refund, ask, refunds
from tests.inbox.reading import Page, read, typed
from tests.support.factories import AccountFactory, StaffFactory


def url(pending):
    return f"/agentflow/inbox/{pending.pk}/"


def question(amount=750, **options):
    return runs.invoke(refunds(**options), {"amount": amount}).pending.get()


def send(client, pending, decision="approve", values=None, **others):
    return client.post(url(pending), typed(read(client, url(pending)), values, decision=decision, **others))


def test_approving_with_a_change_pays_the_changed_amount_and_opens_the_next_item(client, manager):
    first = question()
    second = runs.invoke("refund", {"amount": 5}).pending.get()
    assert send(client, first, values={"amount": " 700 "}, comment="Less\r\npostage").url == url(second)
    testing.drain()
    made = first.decisions.get()
    assert (made.by, made.changes, made.comment) == (manager, {"amount": Decimal(700)}, "Less\npostage")
    assert Ledger.objects.get().amount == 700
    assert send(client, second).url == "/agentflow/inbox/"


def test_the_page_says_why_it_came_and_what_the_deadline_does_in_the_reviews_own_words(client, manager):
    labels = {"approve": "Pay it"}
    pending = question(labels=labels, deadline=timedelta(days=1), on_deadline=Escalate("directors"))
    text = read(client, url(pending)).text()
    assert "Assigned to the group “managers”." in text
    assert "Then it is passed on to the group “directors”." in text
    assert "Pay it Reject" in text


def test_rejecting_needs_a_comment_and_ignores_a_wrong_field(client, manager):
    pending = question()
    refused = Page(send(client, pending, "reject", {"amount": "lots"}, comment="  "))
    assert "Say why you are rejecting this." in refused.text()
    assert not pending.decisions.exists()
    send(client, pending, "reject", {"amount": "lots"}, comment="Too much")
    pending.run.refresh_from_db()
    assert pending.run.status == "rejected"


def test_a_refused_answer_shows_the_checks_message_and_keeps_what_was_typed(client, manager):
    def within_limit(amount):
        if amount > 1000:
            raise ValidationError("The limit is $1,000.")

    pending = question(check=within_limit)
    page = Page(send(client, pending, values={"amount": "2000"}, comment="Goodwill"))
    assert "Your answer was not recorded. The limit is $1,000." in page.text()
    assert (page.fields["value-amount"], page.fields["comment"]) == ("2000", "Goodwill")
    assert not pending.decisions.exists()


def test_a_lost_race_says_who_decided_what_and_keeps_what_was_typed(client, manager, colleague):
    pending = question(labels={"reject": "Refuse"})
    stale = read(client, url(pending))
    reviews.answer(pending, "reject", by=colleague)
    response = client.post(url(pending), typed(stale, {"amount": "700"}, decision="approve", comment="Fine by me"))
    assert response.status_code == 409
    assert "Your answer was not recorded. carl chose “Refuse” on " in Page(response).text()
    assert "What you typed Amount 700 Comment Fine by me" in Page(response).text()


def test_a_page_made_stale_by_a_colleagues_change_approves_nothing_and_leads_to_the_new_version(
    client, manager, colleague
):
    pending = question(quorum=2)
    stale = read(client, url(pending))
    reopened = reviews.answer(pending, by=colleague, changes={"amount": 9000})
    page = Page(client.post(url(pending), typed(stale, decision="approve")))
    assert "carl changed the values on" in page.text()
    assert url(reopened) in [link["href"] for link in page.all("a")]
    assert reopened.decisions.count() == 1
    assert "Amount 750 9,000" in read(client, url(reopened)).text("af-since")


def test_a_second_approver_sees_the_first_and_an_untouched_form_keeps_that_approval(client, manager, colleague):
    pending = question(amount="750.00", quorum=2)
    reviews.answer(pending, by=colleague, comment="Checked")
    assert "1 of 2 approvals carl Approved" in read(client, url(pending)).text("af-decisions")
    send(client, pending, values={"amount": "750"})
    pending.refresh_from_db()
    assert (pending.status, [made.changes for made in pending.decisions.all()]) == ("answered", [{}, {}])


def test_after_requesting_changes_the_next_version_is_compared_word_by_word(client, manager):
    pending = question(routes={"request_changes": "draft"})
    send(client, pending, "request_changes", {"amount": "700"}, comment="Less, please")
    testing.drain()
    response = client.get(url(pending.run.pending.get()))
    assert "We are refunding <del>750 </del><ins>700 </ins>to you." in response.content.decode()
    assert "maria Less, please" in Page(response).text("af-since")


def test_an_earlier_version_that_was_put_to_others_stays_hidden(client, manager):
    director = StaffFactory(groups=["directors"])
    pending = question(routes={"cut": "draft"}, assign=lambda amount: "directors" if amount > 500 else "managers")
    reviews.answer(pending, "cut", by=director, changes={"amount": 100}, comment="Between directors")
    testing.drain()
    assert not read(client, url(pending.run.pending.get())).has("af-since")


class Linked(TypedDict):
    owner: Ref[Group]
    accounts: list[Ref[Account]]


@pytest.mark.parametrize("may_open", [True, False])
def test_a_ref_shows_its_name_and_is_linked_only_for_those_who_may_open_it(client, db, may_open):
    client.force_login(StaffFactory(groups=["managers"], permissions=["auth.view_group"] * may_open))
    owner, kept, gone = Group.objects.create(name="Owners"), AccountFactory(), AccountFactory()
    pending = ask(Linked, {"owner": owner, "accounts": [kept, gone]}, show=["owner", "accounts"])
    expected = f"Details Owner Owners Accounts {kept} Account {gone.pk} (deleted)"
    gone.delete()
    page = read(client, url(pending))
    assert page.text("af-details") == expected
    assert (f"/admin/auth/group/{owner.pk}/change/" in [link["href"] for link in page.all("a")]) == may_open


def test_a_long_value_is_never_shortened_in_silence(client, manager):
    pending = ask(Refund, {"reply": "word " * 20_000 + "The catch."}, show=["reply"])
    assert "50,010 more not shown" in read(client, url(pending)).text()
    assert "The catch." in read(client, url(pending), whole=1).text()


class ReplyForm(forms.Form):
    amount = forms.DecimalField(max_value=800, label="Dollars")
    reply = forms.CharField(widget=forms.Textarea)


def test_a_reviews_own_form_is_shown_and_passes_on_only_what_was_touched(client, manager):
    pending = ask(Refund, {"amount": 750, "reply": "Dear Ann,\nSorry.\n"}, edit=["amount", "reply"], form=ReplyForm)
    refused = Page(send(client, pending, values={"amount": "900"})).text()
    assert "Dollars" in refused
    assert refused.count("less than or equal to 800") == 1
    send(client, pending, values={"amount": "700"})
    assert pending.decisions.get().changes == {"amount": 700}


class OneLineForm(forms.Form):
    reply = forms.CharField()


@pytest.mark.parametrize(("values", "changes"), [({}, {}), ({"reply": "Acme"}, {"reply": "Acme"})])
def test_line_breaks_that_a_one_line_field_drops_are_not_a_change(client, manager, values, changes):
    pending = ask(Refund, {"reply": "Acme\r\n12 High St"}, edit=["reply"], form=OneLineForm)
    send(client, pending, values=values)
    assert pending.decisions.get().changes == changes


def test_a_word_is_an_unknown_person_where_usernames_are_numbers(manager, monkeypatch):
    monkeypatch.setattr(type(manager), "USERNAME_FIELD", "id")
    assert ReassignForm({"people": f"{manager.pk}, bob"}).errors == {"people": ["No active user is named bob."]}
    form = ReassignForm({"people": str(manager.pk)})
    assert form.is_valid()
    assert form.chosen() == [manager]


def test_a_question_whose_graph_is_gone_opens_and_loses_nothing(client, manager):
    pending = question()
    del GRAPHS["refund"]
    assert "Amount 750" in read(client, url(pending)).text()
    assert "Your answer was not recorded." in Page(send(client, pending)).text()
    assert not pending.decisions.exists()


def test_an_answer_needs_a_csrf_token_and_a_known_decision(client, manager):
    pending, strict = question(), Client(enforce_csrf_checks=True)
    strict.force_login(manager)
    assert strict.post(url(pending), {"decision": "approve"}).status_code == 403
    assert "is not offered" in Page(client.post(url(pending), {})).text()
    assert not pending.decisions.exists()


def test_reassigning_needs_its_permission_and_real_people(client, manager):
    pending, heir = question(), StaffFactory(username="hana")
    assert client.post(f"{url(pending)}reassign/", {"people": "hana"}).status_code == 403
    client.force_login(StaffFactory(permissions=["change_pendingresponse"]))
    assert "No active user is named hanna." in Page(client.post(f"{url(pending)}reassign/", {"people": "hanna"})).text()
    assert "at least one" in Page(client.post(f"{url(pending)}reassign/", {"people": " , "})).text()
    client.post(f"{url(pending)}reassign/", {"people": " hana ,"})
    assert list(reviews.waiting_for(heir)) == [pending]
    client.force_login(manager)
    assert "handed this to someone else" in Page(send(client, pending)).text()
    assert not pending.decisions.exists()
