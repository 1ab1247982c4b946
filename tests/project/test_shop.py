from decimal import Decimal

import pytest

from agentflow import InvalidAnswer, reviews, runs
from agentflow.testing import assert_path, drain
from project.shop.flows import fulfilment
from project.shop.models import Order, Product, Reservation
from tests.support.factories import StaffFactory

pytestmark = pytest.mark.django_db


@pytest.fixture
def manager():
    return StaffFactory(groups=["managers"])


def place(quantity):
    desk = Product.objects.create(name="Desk", price=500, stock=10)
    order = Order.objects.create(customer="Ada", product=desk, quantity=quantity)
    return runs.invoke(fulfilment, {"order": order})


def books():
    order = Order.objects.get()
    return order.status, order.charged, order.product.stock, Reservation.objects.count()


def test_an_order_up_to_the_limit_needs_nobody():
    run = place(2)
    assert run.status == "completed"
    assert_path(run, ["validate", "reserve_stock", "finalise"])
    assert books() == ("confirmed", 1000, 8, 1)


def test_a_large_order_holds_its_stock_until_a_manager_approves_it_with_a_discount(manager):
    place(3)
    assert books() == ("new", None, 7, 1)
    question = reviews.waiting_for(manager).get()
    assert question.title == "Confirm the $1,500.00 order from Ada?"

    Product.objects.update(price=900)
    reviews.answer(question, changes={"discount": Decimal(100)}, by=manager)
    drain()
    assert books() == ("confirmed", 1400, 7, 1)


def test_declining_puts_the_stock_back(manager):
    reviews.answer(place(3).pending.get(), "reject", by=manager)
    drain()
    assert books() == ("declined", None, 10, 0)


@pytest.mark.parametrize("discount", ["1500.01", "-1", "0.001"])
def test_an_impossible_discount_is_refused(manager, discount):
    run = place(3)
    with pytest.raises(InvalidAnswer, match="discount"):
        reviews.answer(run.pending.get(), changes={"discount": Decimal(discount)}, by=manager)
    assert run.pending.exists()


def test_an_order_beyond_the_stock_reserves_nothing():
    assert place(11).status == "completed"
    assert books() == ("out_of_stock", None, 10, 0)


def test_an_empty_order_fails_and_can_be_retried_once_mended():
    run = place(0)
    assert "has no items" in run.error
    Order.objects.update(quantity=1)
    runs.retry(run)
    drain()
    assert books() == ("confirmed", 500, 9, 1)


def test_an_order_is_not_fulfilled_twice():
    place(1)
    assert "already confirmed" in runs.invoke(fulfilment, {"order": Order.objects.get()}).error
    assert books() == ("confirmed", 500, 9, 1)
