"""The support demo's agent, on its scripted model. tests/browser/test_support.py has its page."""

from decimal import Decimal

import pytest

from agentflow import InvalidAnswer, reviews, runs
from agentflow.models import Run
from agentflow.testing import drain, override_model
from project.shop.models import Order
from project.support.demo import CUSTOMER, seed
from project.support.flows import EACH_CUSTOMER, MODEL_NAME, support
from project.support.models import Refund
from tests.agents.scripts import Script, call
from tests.support.factories import SuperuserFactory, UserFactory

pytestmark = pytest.mark.skipif(bool(MODEL_NAME), reason="AGENTFLOW_MODEL names a real model")


@pytest.fixture
def carol(db, monkeypatch):
    monkeypatch.setattr("project.support.scripted.SECONDS_A_WORD", 0)
    seed()
    seed()
    return UserFactory(username=CUSTOMER, groups=["managers"])


@pytest.fixture
def alice(db):
    return SuperuserFactory(groups=["managers"])


def complain(user, fault):
    return runs.invoke(support, {"prompt": f"Order {Order.objects.get().pk} arrived {fault}."}, by=user)


def test_a_complaint_is_refunded_by_the_policy_once_another_manager_approves(carol, alice):
    run = complain(carol, "damaged")
    pending = reviews.waiting_for(alice).get()
    assert pending.title == f"Refund $120.00 on order {Order.objects.get().pk}?"
    assert not reviews.waiting_for(carol).exists() and not Refund.objects.exists()
    with pytest.raises(InvalidAnswer, match=r"Only \$240\.00"):
        reviews.answer(pending, by=alice, changes={"amount": Decimal(241)})
    reviews.answer(pending, by=alice, changes={"amount": Decimal(100)}, comment="A scratch.")
    answer = runs.advance(run).state["answer"]
    assert answer.startswith("Refunded $100.00") and "scratch" not in answer
    assert Refund.objects.get().amount == 100


def test_two_refunds_approved_together_cannot_pass_the_charge(carol, alice):
    for fault in ("damaged", "wrong"):
        complain(carol, fault)
    for pending in list(reviews.waiting_for(alice)):
        reviews.answer(pending, by=alice)
    drain()
    assert Refund.objects.count() == 1


def test_nobody_reads_or_refunds_anothers_order_whatever_the_model_does(carol, alice, client):
    assert client.get("/support/").url == "/support/login/?next=/support/"
    client.force_login(alice)
    assert "You have no orders" in client.get("/support/").content.decode()
    assert complain(alice, "wrong").state["answer"].startswith("I found no charge")
    with override_model(Script(call("refund", order_id=Order.objects.get().pk, amount=5, reason="Mine."), "No.")):
        run = complain(alice, "wrong")
        reviews.answer(run.pending.get(), by=carol)
        assert runs.advance(run).state["messages"][-2]["status"] == "failed"
    assert not Refund.objects.exists()


def test_a_customer_who_has_used_their_share_waits_and_nobody_else_does(carol, alice):
    def greet(user):
        return runs.invoke(support, {"prompt": "Hello"}, by=user)

    for _ in range(EACH_CUSTOMER.rate):
        greet(carol)
    assert Run.objects.filter(status="completed").count() == EACH_CUSTOMER.rate
    assert greet(carol).reason.startswith("Waiting for the limit support_customer")
    assert greet(alice).status == "completed"
