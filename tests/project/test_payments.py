from datetime import timedelta
from decimal import Decimal

import pytest
from django.urls import reverse

from agentflow import InvalidAnswer, NotAllowed, reviews, runs
from agentflow.testing import drain
from project.payments import gateway
from project.payments.flows import GATEWAY_RATE, ONE_FOR_EACH_PAYEE, payment
from project.payments.models import GatewayTransfer, Invoice, Payment
from tests.engine.queue.test_limits import occupy
from tests.secret_state.helpers import IBAN, tables_with
from tests.support.factories import StaffFactory
from tests.support.kit import after, decide

pytestmark = pytest.mark.django_db


@pytest.fixture
def managers():
    return StaffFactory.create_batch(2, groups=["managers"])


def ask_to_pay(amount, by=None, account="A1", supplier="Oak"):
    invoice = Invoice.objects.create(
        supplier=supplier, email="oak@example.com", account=account, amount=Decimal(amount)
    )
    return runs.invoke(payment, {"invoice": invoice}, by=by)


def sit_out_retries(run):
    for _ in range(6):
        drain(advance=timedelta(minutes=5))
    run.refresh_from_db()
    return run.status


def transfers():
    return list(GatewayTransfer.objects.values_list("account", "amount", "requests"))


def test_a_lost_reply_is_retried_and_the_money_moves_once(managers, mailoutbox):
    run = ask_to_pay("5000")
    assert run.pending.get().title == "Pay $5,000.00 to Oak?"
    assert transfers() == []

    Invoice.objects.update(account="changed since")
    reviews.answer(run.pending.get(), by=managers[0])
    assert sit_out_retries(run) == "completed"
    assert transfers() == [("A1", 5000, 2)]
    assert run.spent == 2 * gateway.FEE
    [mail] = mailoutbox
    assert mail.to == ["oak@example.com"]
    assert Payment.objects.get().reference in mail.body


@pytest.mark.parametrize(("changes", "paid"), [({}, "5000.01"), ({"amount": Decimal(5000)}, "5000")])
def test_above_5000_two_people_approve_even_if_one_lowers_the_amount(managers, changes, paid):
    run = ask_to_pay("5000.01")
    reviews.answer(run.pending.get(), changes=changes, by=managers[0])
    assert (sit_out_retries(run), transfers()) == ("waiting", [])
    reviews.answer(run.pending.get(), by=managers[1])
    assert sit_out_retries(run) == "completed"
    assert Payment.objects.get().amount == Decimal(paid)


def test_whoever_asked_for_a_payment_cannot_approve_it(managers):
    with pytest.raises(NotAllowed):
        reviews.answer(ask_to_pay("10", by=managers[0]).pending.get(), by=managers[0])


def test_a_rejected_payment_never_reaches_the_gateway(managers):
    run = ask_to_pay("10")
    reviews.answer(run.pending.get(), "reject", by=managers[0])
    assert (sit_out_retries(run), transfers()) == ("rejected", [])


def test_approval_is_refused_for_more_than_the_invoice_or_once_it_is_disputed(managers):
    question = ask_to_pay("10").pending.get()
    with pytest.raises(InvalidAnswer, match="not more"):
        reviews.answer(question, changes={"amount": Decimal(11)}, by=managers[0])
    Invoice.objects.update(disputed=True)
    with pytest.raises(InvalidAnswer, match="disputed"):
        reviews.answer(question, by=managers[0])


def test_a_paid_invoice_is_not_paid_again(managers):
    run = ask_to_pay("10")
    reviews.answer(run.pending.get(), by=managers[0])
    sit_out_retries(run)
    assert "already been paid" in runs.invoke(payment, {"invoice": Invoice.objects.get()}).error


def test_two_runs_that_are_both_approved_pay_an_invoice_once(managers):
    first = ask_to_pay("10")
    second = runs.invoke(payment, {"invoice": Invoice.objects.get()})
    for run in (first, second):
        reviews.answer(run.pending.get(), by=managers[0])
    assert (sit_out_retries(first), sit_out_retries(second)) == ("completed", "failed")
    assert "another run" in second.error
    assert transfers() == [("A1", 10, 2)]


def test_nobody_is_asked_about_an_invoice_that_a_cancelled_run_may_have_paid(managers):
    run = ask_to_pay("10")
    reviews.answer(run.pending.get(), by=managers[0])
    runs.cancel(runs.advance(run))  # the gateway's first reply is lost
    again = runs.invoke(payment, {"invoice": Invoice.objects.get()})
    assert (again.status, "another run" in again.error) == ("failed", True)


def test_after_two_days_the_directors_are_asked(managers):
    director = StaffFactory(groups=["directors"])
    run = ask_to_pay("10")
    drain(advance=timedelta(hours=47))
    assert not reviews.waiting_for(director).exists()
    drain(advance=timedelta(hours=2))
    reviews.answer(reviews.waiting_for(director).get(), by=director)
    assert sit_out_retries(run) == "completed"


def test_a_gateway_that_keeps_failing_stops_at_the_budget_until_a_manager_allows_more(managers, monkeypatch):
    monkeypatch.setattr(gateway, "LOST_REPLIES", 4)
    run = ask_to_pay("10")
    reviews.answer(run.pending.get(), by=managers[0])
    assert (sit_out_retries(run), run.spent) == ("waiting", 1)
    assert run.pending.get().title == "Spend more on gateway fees to pay Oak?"

    reviews.answer(run.pending.get(), by=managers[0])
    assert sit_out_retries(run) == "completed"
    assert transfers() == [("A1", 10, 5)]


@pytest.fixture
def failed_after_paying(managers, monkeypatch):
    send = gateway.send
    monkeypatch.setattr(gateway, "LOST_REPLIES", 0)
    run = ask_to_pay("10")
    reviews.answer(run.pending.get(), by=managers[0])
    with monkeypatch.context() as patch:
        patch.setattr(gateway, "send", lambda *arguments, **key: int(send(*arguments, **key)))
        assert (sit_out_retries(run), transfers()) == ("failed", [("A1", 10, 1)])
    return run


def approve_again(run, manager):
    reviews.answer(runs.advance(run).pending.get(), by=manager)
    return sit_out_retries(run)


def test_an_edit_that_keeps_the_key_is_approved_again_and_pays_once(failed_after_paying, managers, mailoutbox):
    run = runs.retry(runs.edit(failed_after_paying, {"supplier": "Oak Ltd"}, keep_key=True))
    assert (approve_again(run, managers[0]), transfers(), len(mailoutbox)) == ("completed", [("A1", 10, 2)], 1)


@pytest.mark.parametrize(
    ("mend", "words"),
    [
        (lambda run: runs.fork(after(run, "validate")), "another run"),
        (lambda run: runs.retry(runs.edit(run, {"supplier": "Oak Ltd"})), "another run"),
        (lambda run: runs.retry(runs.edit(run, {"amount": 9}, keep_key=True)), "already sent $10.00, as TR-"),
    ],
    ids=["fork", "new key", "other amount"],
)
def test_no_other_mending_pays_twice_or_records_what_was_not_paid(failed_after_paying, managers, mend, words):
    run = mend(failed_after_paying)
    assert approve_again(run, managers[0]) == "failed" and words in run.error
    assert (len(transfers()), Payment.objects.count()) == (1, 0)


def test_the_account_is_shown_to_its_approvers_and_is_in_none_of_agentflows_tables(managers, client):
    run = ask_to_pay("10", account=IBAN)
    client.force_login(managers[0])
    assert IBAN in client.get(reverse("agentflow:review", args=[run.pending.get().pk])).text
    assert sit_out_retries(decide(run, by=managers[0])) == "completed"
    assert set(tables_with()) == {"payments_invoice", "payments_gatewaytransfer"}


def test_a_payment_waits_for_another_to_its_payee_and_for_the_gateways_rate(managers):
    elsewhere = occupy(ONE_FOR_EACH_PAYEE, supplier="Oak")
    same = decide(ask_to_pay("10"), by=managers[0])
    decide(ask_to_pay("20", account="B2", supplier="Elm"), by=managers[0])
    assert (same.reason, transfers()) == (
        "Waiting for the limit transfer_payee (1 at once for each key)",
        [("B2", 20, 1)],
    )

    drain(advance=2)
    drain(advance=2)
    for _ in range(gateway.REQUESTS_A_SECOND):
        occupy(GATEWAY_RATE)
    elsewhere.leave()
    assert runs.advance(same).reason == "Waiting for the limit transfer_gateway (5 in 1 s)"
    assert sit_out_retries(same) == "completed"
