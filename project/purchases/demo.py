"""Sample purchases, and the people who handle them."""

from decimal import Decimal
from uuid import uuid4

from django.contrib.auth.models import Group, Permission, User
from django.core.files.base import ContentFile
from django.db import transaction

from agentflow import runs
from project.purchases.asking import ask_for
from project.purchases.flows import approval

EMPLOYEE = "erin"
PEOPLE = {EMPLOYEE: "employees", "pat": "buyers", "quinn": "buyers", "fay": "finance"}
PURCHASES = [
    ("printer paper", "180.00", "Foolscap Supplies", "orders@foolscap.example"),
    ("a laser cutter", "7400.00", "Kerf Machines", "sales@kerf.example"),
]


def make_people() -> list[User]:
    """None is staff, and only asking takes a permission: a reviewer needs nothing but the review."""
    people = []
    for username, group in PEOPLE.items():
        user, _ = User.objects.get_or_create(username=username, defaults={"email": f"{username}@example.com"})
        user.groups.add(Group.objects.get_or_create(name=group)[0])
        people.append(user)
    may_ask = Permission.objects.get(content_type__app_label="purchases", codename="add_purchase")
    Group.objects.get(name="employees").permissions.add(may_ask)
    return people


@transaction.atomic
def seed() -> None:
    """Asks for two purchases, one of which needs finance, unless earlier ones are still open."""
    if runs.incomplete(approval).exists():
        return
    for item, amount, supplier, email in PURCHASES:
        ask_for(
            User.objects.get(username=EMPLOYEE),
            form_key=uuid4(),
            quote=ContentFile(f"{supplier} <{email}> offers {item} for ${amount}.\n".encode(), name="quote.txt"),
            item=item,
            amount=Decimal(amount),
            supplier=supplier,
            supplier_email=email,
        )
