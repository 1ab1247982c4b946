"""A sample complaint."""

from decimal import Decimal

from django.contrib.auth.models import User
from django.db import transaction

from agentflow import runs
from project.shop.models import Order, Product
from project.support.flows import support, thread_of


@transaction.atomic
def seed() -> None:
    """Has alice report a damaged order, unless a conversation is still under way."""
    if runs.incomplete(support).exists():
        return
    alice = User.objects.get(username="alice")
    product, _ = Product.objects.get_or_create(name="Bookshelf", defaults={"price": Decimal("120.00"), "stock": 50})
    order = Order.objects.create(
        customer="Linden Library", product=product, quantity=2, status=Order.Status.SHIPPED, charged=2 * product.price
    )
    prompt = f"Order {order.pk} arrived damaged. Please refund what our policy allows."
    runs.start(support, {"prompt": prompt}, thread=thread_of(alice), by=alice)
