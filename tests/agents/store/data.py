"""A small store whose figures can be checked by eye, and the queries' shorthand."""

from datetime import date, datetime
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

from agentflow.agents import OrmRetriever, Source
from tests.agents.scripts import Script, call
from tests.agents.store.models import Customer, Item, Label, Profile, Sale

ANN = SimpleNamespace(username="ann", is_authenticated=True)
TOKEN = UUID(int=7)

SOURCES = [
    Source(
        lambda user: Sale.objects.filter(seller=user.username),
        ["id", "name", "customer", "status", "total", "gift", "made_at", "due_on", "token", "extra", "items", "labels"],
        "Sales.",
    ),
    Source(Customer.objects.exclude(name="Hidden"), ["id", "name", "city", "sales", "referrer", "profile__points"]),
    Source(lambda user: Item.objects.filter(sale__seller=user.username), ["name", "sale", "quantity", "price"]),
    Source(Label.objects.exclude(name="internal"), ["id", "name", "weight", "sales"]),
]


def fill():
    """Ann sold s1 to s5. Bob sold b1, which she may not see. She may not see the customer Hidden either."""
    hidden = Customer.objects.create(name="Hidden", city="Bern")
    ada = Customer.objects.create(name="Ada", city="Paris", secret="ada-secret", referrer=hidden)
    ben = Customer.objects.create(name="Ben", city=None, referrer=ada)
    Customer.objects.create(name="Cy 100%", city="Rome", referrer=ada)
    Profile.objects.create(customer=ada, points=30)
    Profile.objects.create(customer=ben, points=12)
    weights = {"rush": 1, "bulk": 10, "internal": 100}
    labels = {name: Label.objects.create(name=name, weight=weight) for name, weight in weights.items()}
    for name, customer, status, total, made_at, items, tags in [
        ("s1", ada, "paid", "100.10", "2025-01-15T10:00", [("pen", 2, "0.10"), ("ink", 3, "0.20")], "rush bulk"),
        ("s2", ada, "paid", "100.10", "2025-01-31T23:30", [("pen", 5, "1.00")], "rush internal"),
        ("s3", ben, "open", "40.00", "2025-02-10T09:00", [("ink", 1, "7.00"), ("pad", 1, "3.00")], ""),
        ("s4", hidden, "paid", "7.00", "2025-04-01T12:00", [], ""),
        ("s5", None, "open", "3.00", "2026-01-05T12:00", [], "bulk"),
        ("b1", ada, "paid", "9000.00", "2025-01-20T12:00", [("gem", 90, "100.00")], "rush"),
    ]:
        sale = Sale.objects.create(
            name=name,
            seller="bob" if name == "b1" else "ann",
            customer=customer,
            status=status,
            total=Decimal(total),
            made_at=datetime.fromisoformat(f"{made_at}Z"),
        )
        sale.labels.set(labels[tag] for tag in tags.split())
        Item.objects.bulk_create(Item(sale=sale, name=n, quantity=q, price=Decimal(p)) for n, q, p in items)
    Sale.objects.filter(name="s3").update(gift=True, due_on=date(2025, 3, 1), token=TOKEN, extra={"note": 1})


def retrieve(query, sources=SOURCES, **options):
    model = Script(call("run_query", **query))
    return OrmRetriever(sources, model=model, **{"max_retries": 0, **options}).retrieve("?", user=ANN)


def rows(query, sources=SOURCES):
    return [tuple(row.values()) for row in retrieve(query, sources).rows]


def cond(field, op, value):
    return {"field": field, "op": op, "value": value}


def total(function, field=None, name="n", **more):
    return {"name": name, "function": function, "field": field, **more}
