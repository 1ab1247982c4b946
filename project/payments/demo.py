"""Sample invoices."""

from decimal import Decimal

from django.contrib.auth.models import User
from django.db import transaction

from agentflow import runs
from project.payments.flows import payment
from project.payments.models import Invoice

INVOICES = [
    ("Brightside Couriers", "billing@brightside.example", "DEMO 0042 7781", "840.00"),
    ("Oakline Timber", "accounts@oakline.example", "DEMO 0093 1156", "12400.00"),
]


@transaction.atomic
def seed(starter: User) -> None:
    """Asks to pay two invoices, one of which needs two approvers, unless earlier ones are still open."""
    if runs.incomplete(payment).exists():
        return
    for supplier, email, account, amount in INVOICES:
        invoice = Invoice.objects.create(supplier=supplier, email=email, account=account, amount=Decimal(amount))
        runs.start(payment, {"invoice": invoice}, thread=f"invoice-{invoice.pk}", by=starter)
