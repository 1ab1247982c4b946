"""Sample orders."""

from decimal import Decimal

from django.contrib.auth.models import User
from django.db import transaction

from agentflow import runs
from project.shop.flows import fulfilment
from project.shop.models import Order, Product

ORDERS = [
    ("Harbour Dental", "Desk lamp", "45.00", 4),
    ("Northwind Studio", "Standing desk", "620.00", 6),
    ("Maple Street School", "Office chair", "185.00", 12),
]


@transaction.atomic
def seed(starter: User) -> None:
    """Restocks and places three orders, unless earlier ones are still open."""
    if runs.incomplete(fulfilment).exists():
        return
    for customer, name, price, quantity in ORDERS:
        product, _ = Product.objects.update_or_create(name=name, defaults={"price": Decimal(price), "stock": 50})
        order = Order.objects.create(customer=customer, product=product, quantity=quantity)
        runs.start(fulfilment, {"order": order}, thread=order.thread, by=starter)
