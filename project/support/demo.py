"""A customer's orders, to complain about."""

from decimal import Decimal

from django.db import transaction

from project.shop.models import Order, Product

CUSTOMER = "carol"


@transaction.atomic
def seed() -> None:
    """Ships the customer an order, unless she still has one with no refund."""
    if Order.objects.filter(customer=CUSTOMER, refunds=None).exists():
        return
    product, _ = Product.objects.get_or_create(name="Bookshelf", defaults={"price": Decimal("120.00"), "stock": 50})
    Order.objects.create(
        customer=CUSTOMER, product=product, quantity=2, status=Order.Status.SHIPPED, charged=2 * product.price
    )
