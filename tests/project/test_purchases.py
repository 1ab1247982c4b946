from datetime import timedelta
from uuid import uuid4

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from django.utils import timezone

from agentflow import Guest, InvalidAnswer, NotAllowed, reviews, runs
from agentflow.models import Run
from agentflow.testing import drain
from project.purchases import demo
from project.purchases.models import Purchase
from tests.support.factories import UserFactory
from tests.support.kit import fresh

PAGE, SUPPLIER = "/purchases/", Guest("sales@kerf.example")
FORM = {"item": "a saw", "amount": "2000", "supplier": "Kerf", "supplier_email": " Kerf <Sales@Kerf.example> "}


@pytest.fixture(autouse=True)
def people(db, client, settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path
    people = {user.username: user for user in demo.make_people()}
    client.force_login(people["erin"])
    return people


def send(client, quote=b"One saw", **changed):
    return client.post(PAGE, {**FORM, "form_key": uuid4(), "quote": SimpleUploadedFile("q.pdf", quote), **changed})


def ask(client, **changed):
    assert send(client, **changed).status_code == 302
    drain()
    return runs.about(Purchase.objects.get()).get()


def decide(run, by, decision="approve", **answer):
    reviews.answer(run.pending.get(), decision, by=by, **answer)
    drain()


def standing():
    return Purchase.objects.values_list("status", "reason").get()


def test_a_purchase_up_to_the_threshold_skips_finance_and_needs_a_date_to_come(client, people):
    run, today = ask(client), timezone.localdate()
    decide(run, people["pat"])
    assert set(run.pending.get().values) == {"supplier", "item", "amount", "quote"}
    for changes in ({}, {"delivery_date": today - timedelta(days=1)}):
        with pytest.raises(InvalidAnswer, match="delivery_date"):
            decide(run, SUPPLIER, changes=changes)
    decide(run, SUPPLIER, changes={"delivery_date": today})
    assert Purchase.objects.values_list("status", "delivery_date").get() == ("confirmed", today)


@pytest.mark.parametrize(("approvals", "status"), [(0, "declined"), (1, "declined"), (2, "unconfirmed")])
def test_the_employee_reads_why_anyone_declined(client, people, approvals, status):
    run, reviewers = ask(client, amount="2000.01"), [people["pat"], people["fay"], SUPPLIER]
    for reviewer in reviewers[:approvals]:
        decide(run, reviewer)
    decide(run, reviewers[approvals], "reject", comment="<b>No</b>")
    assert (standing(), fresh(run).status) == ((status, "<b>No</b>"), "completed")
    assert "&lt;b&gt;No" in client.get(PAGE).text


def test_a_silent_supplier_ends_the_purchase(client, people):
    decide(ask(client), people["pat"])
    drain(advance=timedelta(days=7, minutes=1))
    assert standing() == ("unconfirmed", "The supplier did not answer.")


def test_cancelling_the_run_cancels_the_purchase(client):
    runs.cancel(ask(client))
    drain()
    assert standing() == ("cancelled", "")


def test_a_fork_does_not_order_again(client, people):
    run = ask(client)
    fork = runs.advance(runs.fork(run.head))
    decide(run, people["pat"])
    decide(fork, people["pat"])
    assert "already dealt with" in fresh(fork).error
    runs.release(fork)
    drain()
    assert standing() == ("ordered", "")


def test_nobody_approves_their_own_purchase(client, people):
    people["erin"].groups.add(*people["pat"].groups.all(), *people["fay"].groups.all())
    run = ask(client, amount="9000")
    for colleague in ("pat", "fay"):
        with pytest.raises(NotAllowed):
            decide(run, people["erin"])
        decide(run, people[colleague])


def test_a_form_sent_twice_makes_one_purchase(client):
    key = uuid4()
    assert [send(client, form_key=key).status_code for _ in range(2)] == [302, 302]
    assert (Purchase.objects.count(), Run.objects.count()) == (1, 1)


@pytest.mark.parametrize("change", [{"amount": "5"}, {"quote": b"Two saws"}], ids=str)
def test_a_form_that_is_changed_and_sent_again_is_not_taken_for_the_first(client, change):
    key = uuid4()
    send(client, form_key=key)
    refused = send(client, form_key=key, **change)
    assert ("already made a purchase" in refused.text, Purchase.objects.count()) == (True, 1)
    send(client, form_key=refused.context["form"]["form_key"].value(), **change)
    assert (Purchase.objects.count(), Run.objects.count()) == (2, 2)


@pytest.mark.parametrize("wrong", [{"supplier_email": "kerf"}, {"amount": "0"}, {"quote": b"x" * 11}], ids=str)
def test_bad_input_is_named_and_makes_nothing(client, settings, wrong):
    settings.AGENTFLOW = {"MAX_FILE_BYTES": 10}
    refused = send(client, **wrong)
    assert (list(refused.context["form"].errors), 'value="a saw"' in refused.text) == (list(wrong), True)
    assert (Purchase.objects.count(), Run.objects.count()) == (0, 0)


def test_only_employees_ask_and_each_sees_their_own(client):
    send(client)
    assert "a saw" in client.get(PAGE).text
    client.force_login(UserFactory(groups=["employees"]))
    assert client.get(PAGE).status_code == 200 and "a saw" not in client.get(PAGE).text
    client.force_login(UserFactory())
    assert send(client).status_code == 403
    client.logout()
    assert (send(client).status_code, Purchase.objects.count()) == (302, 1)
