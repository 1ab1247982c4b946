from decimal import Decimal
from functools import partial

import pytest
from django.test import Client

from agentflow import END, START, Graph, InvalidAnswer, Review, ThreadBusy, reviews, runs
from agentflow.models import Run
from agentflow.testing import assert_path, drain
from project.shop import flows, gateway, views
from project.shop.flows import fulfilment
from project.shop.models import GatewayCharge, Order, Product, Reservation
from tests.project.carrier import WEBHOOK, event, post
from tests.support.factories import StaffFactory
from tests.support.kit import after, deploy, fresh

pytestmark = pytest.mark.django_db


@pytest.fixture
def manager():
    return StaffFactory(groups=["managers"])


def place(quantity, start=runs.invoke):
    desk = Product.objects.create(name="Desk", price=500, stock=10)
    order = Order.objects.create(customer="Ada", product=desk, quantity=quantity)
    return start("order_fulfilment", {"order": order}, thread=order.thread)


def ship(**fields):
    return post(event(**{"order": Order.objects.get().pk, **fields}))


def sit_out_retries():
    for _ in range(7):
        drain(advance=60)


def books():
    drain()
    order = Order.objects.get()
    assert [one.amount for one in GatewayCharge.objects.filter(refunded=False)] == [order.charged] * bool(order.charged)
    return order.status, order.charged, order.product.stock, Reservation.objects.count()


def test_an_order_up_to_the_limit_needs_nobody():
    run = place(2)
    assert books() == ("confirmed", 1000, 8, 1)
    assert (ship(), books(), fresh(run).status) == (200, ("shipped", 1000, 8, 1), "completed")
    assert_path(run, ["validate", "reserve_stock", "charge", "confirm", "shipment", "mark_shipped"])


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


def test_an_order_is_not_fulfilled_twice(manager):
    run, order = place(3), Order.objects.get()
    with pytest.raises(ThreadBusy):
        runs.start(fulfilment, {"order": order}, thread=order.thread)
    assert f"on the thread {order.thread}" in runs.invoke(fulfilment, {"order": order}).error
    fork = runs.advance(runs.fork(after(run, "validate")))
    assert "already reserved" in fork.error
    runs.release(fork)

    reviews.answer(run.pending.get(), by=manager)
    ship(), drain()
    assert "already shipped" in runs.invoke(fulfilment, {"order": order}, thread=order.thread).error
    assert books() == ("shipped", 1500, 7, 1)


def test_starting_an_order_again_in_the_admin_is_refused_plainly_and_its_page_shows_the_one_run(admin_client):
    run, order = place(3), Order.objects.get()
    again = admin_client.post(
        "/admin/agentflow/run/add/?graph=order_fulfilment", {"value-order": order.pk, "thread": order.thread}
    )
    assert "This thread is held by a run that has not ended." in again.text
    assert (list(runs.about(order)), books()) == ([run], ("new", None, 7, 1))
    page = admin_client.get(f"/admin/shop/order/{order.pk}/change/").text
    assert str(run.pk) in page and "Confirm the $1,500.00 order from Ada?" in page


@pytest.mark.parametrize("decision", ["approve", "reject"])
def test_a_fork_neither_charges_again_nor_takes_back_what_the_original_holds(manager, decision):
    run = place(3)
    fork = runs.advance(runs.fork(run.head))
    reviews.answer(run.pending.get(), by=manager)
    drain()
    reviews.answer(fork.pending.get(), decision, by=manager)
    assert (books(), fresh(fork).status) == (("confirmed", 1500, 7, 1), "failed")


@pytest.mark.parametrize("quantity", [2, 3], ids=["charged", "awaiting approval"])
def test_a_cancelled_order_is_undone_and_its_webhook_is_too_late(quantity):
    runs.cancel(place(quantity))
    assert (ship(), books(), ship()) == (409, ("cancelled", None, 10, 0), 409)


def test_an_order_that_never_ships_is_undone(settings):
    settings.SHIP_WITHIN_SECONDS = 0
    assert place(2).status == "rejected"
    assert (books(), GatewayCharge.objects.get().amount) == (("never_shipped", None, 10, 0), 1000)


@pytest.mark.parametrize("money_moves", [True, False])
def test_a_charge_that_never_answers_is_undone_and_cannot_land_later(monkeypatch, money_moves):
    real, requests = gateway.charge, []

    def silent(*arguments, **key):
        requests.append(lambda: real(*arguments, **key))
        if money_moves:
            requests[-1]()
        raise TimeoutError

    monkeypatch.setattr(gateway, "charge", silent)
    place(2)
    sit_out_retries()
    with pytest.raises(gateway.Refused):
        requests[0]()
    assert (len(requests), books()) == (6, ("cancelled", None, 10, 0))
    assert GatewayCharge.objects.get().amount == 1000 * money_moves


def test_a_webhook_before_approval_is_kept_and_approves_nothing(manager):
    run = place(3)
    assert (ship(), books()) == (200, ("new", None, 7, 1))
    reviews.answer(run.pending.get(), by=manager)
    assert books() == ("shipped", 1500, 7, 1)


@pytest.mark.parametrize("stop", [runs.cancel, lambda run: reviews.answer(run.pending.get(), "reject", by=None)])
def test_a_parcel_that_left_unpaid_is_not_restocked_until_it_is_back(stop):
    run = place(3)
    ship(), stop(run)
    assert books() == ("new", None, 7, 1) and "mark it as recalled" in fresh(run).error
    Order.objects.update(recalled=True)
    ship(), runs.retry(run)
    assert books()[1:] == (None, 10, 0)


def test_an_order_is_not_refunded_once_the_webhook_is_accepted_even_if_unread():
    run = place(2)
    ship(), runs.cancel(run)
    assert (books(), fresh(run).status, fresh(run).unread) == (("shipped", 1000, 8, 1), "cancelled", 1)


def test_a_declined_order_refuses_the_webhook_before_its_run_has_ended():
    run = place(3, start=partial(runs.invoke, pause_after=["release_stock"]))
    reviews.answer(run.pending.get(), "reject", by=None)
    assert (books(), fresh(run).status, ship()) == (("declined", None, 10, 0), "waiting", 409)


def test_a_repeated_event_is_accepted_and_does_nothing():
    run = place(2)
    assert (ship(), ship(tracking="other"), fresh(run).unread) == (200, 200, 1)
    drain()
    assert (ship(), ship(id="another"), Order.objects.get().tracking) == (200, 409, "ZX-1")


@pytest.mark.parametrize(
    ("fields", "status"),
    [
        ({"order": 2**63 - 1}, 404),
        ({"order": 2**63}, 400),
        ({"order": True}, 400),
        ({"id": ""}, 400),
        ({"tracking": "a\0"}, 400),
        ({"tracking": None}, 400),
        ({"padding": "x" * views.MAX_BYTES}, 413),
    ],
)
def test_a_bad_event_stores_nothing(fields, status):
    run = place(2)
    assert (ship(**fields), fresh(run).unread, Order.objects.get().tracking) == (status, 0, "")


@pytest.mark.parametrize("body", [b"", b"[]", b"\xff", b"[" * 4000], ids=len)
def test_a_body_that_is_no_event_is_refused(body):
    assert post(body) == 400


def test_only_a_signed_post_is_believed():
    run = place(2)
    body = event(order=Order.objects.get().pk)
    assert {post(body, signed) for signed in ("", "é", views.signature(body + b" "))} == {403}
    assert (Client().get(WEBHOOK).status_code, fresh(run).unread) == (405, 0)


def test_an_order_with_no_run_is_unknown():
    place(2, start=lambda *_, **__: None)
    assert (ship(), Order.objects.get().tracking) == (404, "")


@pytest.mark.parametrize(
    ("decision", "answered_before", "ending"),
    [
        ("approve", False, ("shipped", 1500, 7, 1)),
        ("approve", True, ("shipped", 1500, 7, 1)),
        ("reject", False, ("declined", None, 10, 0)),
    ],
)
def test_a_run_from_before_charging_and_undo_still_finishes(decision, answered_before, ending):
    old = Graph("order_fulfilment", flows.OrderState, inputs=["order"])
    for step in (flows.validate, flows.reserve_stock, flows.release_stock):
        old.step(step)
    old.add("manager_approval", Review("Confirm?", edit=["discount"], routes={"reject": "release_stock"}))
    old.add("finalise", lambda: None)
    old.edge(START, "validate", "reserve_stock", "manager_approval", "finalise", END)
    old.edge("release_stock", END)
    deploy(old)
    question = place(3).pending.get()
    if not answered_before:
        deploy(fulfilment)
    reviews.answer(question, decision, by=None)
    deploy(fulfilment)
    drain()
    ship()
    assert (books(), Run.objects.get().status) == (ending, "completed")
