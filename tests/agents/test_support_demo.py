"""The support demo, on its scripted model."""

from decimal import Decimal

import pytest

from agentflow import InvalidAnswer, reviews, runs
from agentflow.testing import drain
from project.shop.models import Order
from project.support.demo import seed
from project.support.flows import MODEL_NAME, support
from project.support.models import Refund
from tests.support.factories import SuperuserFactory, UserFactory

pytestmark = pytest.mark.skipif(bool(MODEL_NAME), reason="AGENTFLOW_MODEL names a real model")


@pytest.fixture
def alice(db, client):
    user = SuperuserFactory(username="alice", groups=["managers"])
    client.force_login(user)
    seed()
    seed()
    drain()
    return user


def page(client):
    drain()
    return client.get("/support/").content.decode()


def test_a_complaint_is_refunded_by_the_policy_once_a_manager_approves(alice, client):
    pending = reviews.waiting_for(alice).get()
    assert pending.title == f"Refund $120.00 on order {Order.objects.get().pk}?"
    assert pending.title in page(client)
    assert not Refund.objects.exists()
    with pytest.raises(InvalidAnswer, match=r"Only \$240\.00"):
        reviews.answer(pending, by=alice, changes={"amount": Decimal(241)})
    reviews.answer(pending, by=alice, changes={"amount": Decimal(100)})
    assert "Refunded $100.00" in page(client)
    assert Refund.objects.get().amount == 100


def test_the_page_says_that_the_model_is_scripted_and_keeps_the_conversation(alice, client):
    assert "No language model is in use" in page(client)
    assert "still busy" in client.post("/support/", {"prompt": "Hello"}).content.decode()
    reviews.answer(reviews.waiting_for(alice).get(), "reject", by=alice, comment="It is only a scratch.")
    drain()
    client.post("/support/", {"prompt": "<b>Hello</b>"})
    assert all(text in page(client) for text in ("only a scratch", "&lt;b&gt;Hello", "I am a script"))
    assert not Refund.objects.exists()


def test_two_refunds_approved_together_cannot_pass_the_charge(alice):
    runs.invoke(support, {"prompt": f"Order {Order.objects.get().pk} is wrong."}, by=alice)
    for pending in list(reviews.waiting_for(alice)):
        reviews.answer(pending, by=alice)
    drain()
    assert Refund.objects.count() == 1


def test_someone_who_is_not_staff_sees_no_page_and_no_order(alice, client):
    outsider = UserFactory()
    client.force_login(outsider)
    assert client.get("/support/").status_code == 302
    run = runs.invoke(support, {"prompt": f"Order {Order.objects.get().pk} is wrong."}, by=outsider)
    assert run.state["answer"].startswith("I found no charge")
