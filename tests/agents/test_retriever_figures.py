"""The retriever gives the right figures. tests/agents/store/data.py holds the rows."""

from datetime import UTC, date, datetime
from decimal import Decimal as D

import pytest
from django.db import connection
from django.db.models import Count, F
from django.utils import timezone

from agentflow.agents import Source
from agentflow.agents.orm.compiler import compile_query
from agentflow.agents.orm.query import Query
from agentflow.agents.orm.sources import Catalog
from tests.agents.store.data import ANN, SOURCES, TOKEN, cond, retrieve, rows, total
from tests.agents.store.models import Customer, Item, Label, Sale

pytestmark = pytest.mark.usefixtures("store")

FILTERS = {
    "equal decimal": ("sale", cond("total", "eq", 100.1), "s1 s2"),
    "decimal as text": ("sale", cond("total", "lt", "40.00"), "s4 s5"),
    "in": ("sale", cond("total", "in", [3, "40"]), "s3 s5"),
    "boolean": ("sale", cond("gift", "eq", True), "s3"),
    "uuid": ("sale", cond("token", "eq", str(TOKEN)), "s3"),
    "date": ("sale", cond("due_on", "gte", "2025-03-01"), "s3"),
    "a day includes its evening": ("sale", cond("made_at", "lte", "2025-01-31"), "s1 s2"),
    "on a day": ("sale", cond("made_at", "eq", "2025-01-31"), "s2"),
    "an instant": ("sale", cond("made_at", "lt", "2025-02-01T00:00+01:00"), "s1"),
    "and": ("sale", {"and": [cond("status", "eq", "paid"), cond("total", "lt", 50)]}, "s4"),
    "or": ("sale", {"or": [cond("gift", "eq", True), cond("customer", "is_null", True)]}, "s3 s5"),
    "not keeps nulls": ("customer", {"not": cond("city", "eq", "Paris")}, "Ben Cy"),
    "ne keeps nulls": ("customer", cond("city", "ne", "Paris"), "Ben Cy"),
    "not not": ("customer", {"not": {"not": cond("city", "eq", "Paris")}}, "Ada"),
    "contains ignores case": ("customer", cond("name", "contains", "DA"), "Ada"),
    "a percent sign is no wildcard": ("customer", cond("name", "ends_with", "%"), "Cy"),
    "quotes stay text": ("customer", cond("name", "eq", "x' OR '1'='1"), ""),
    "to one": ("sale", cond("customer__city", "starts_with", "par"), "s1 s2"),
    "to one twice": ("sale", cond("customer__referrer__name", "eq", "Ada"), "s3"),
    "one to one": ("customer", cond("profile__points", "gt", 20), "Ada"),
    "to many, once each": ("sale", cond("items__quantity", "gte", 1), "s1 s2 s3"),
    "none of many": ("sale", {"not": cond("items__name", "eq", "pen")}, "s3 s4 s5"),
    "no related rows": ("customer", cond("sales", "is_null", True), "Cy"),
    "many to many": ("sale", cond("labels__name", "eq", "bulk"), "s1 s5"),
    "the same related row": (
        "sale",
        {"any": "items", "where": {"and": [cond("name", "eq", "pen"), cond("quantity", "gt", 2)]}},
        "s2",
    ),
    "two related rows": (
        "sale",
        {"and": [{"any": "items", "where": cond("name", "eq", name)} for name in ("pen", "ink")]},
        "s1",
    ),
}


@pytest.mark.parametrize(("source", "where", "expected"), FILTERS.values(), ids=FILTERS)
def test_a_filter_finds_the_right_rows(source, where, expected):
    found = rows({"source": source, "select": ["name"], "where": where})
    assert [name.split()[0] for (name,) in found] == expected.split()


def summary(source, *aggregates, **rest):
    named = [{**aggregate, "name": f"n{index}"} for index, aggregate in enumerate(aggregates)]
    return {"source": source, "aggregates": named, **rest}


FIGURES = {
    "plain totals": (
        summary("sale", total("count"), *(total(function, "total") for function in ("sum", "avg", "min", "max"))),
        [(5, D("250.20"), D("50.04"), D("3.00"), D("100.10"))],
    ),
    "totals of nothing": (
        summary("sale", total("count"), total("sum", "total"), total("avg", "total"), where=cond("id", "lt", 0)),
        [(0, D("0.00"), None)],
    ),
    "count skips nulls": (summary("sale", total("count", "customer"), total("count_distinct", "customer")), [(4, 3)]),
    "an average of integers": (summary("item", total("avg", "quantity")), [(D("2.4"),)]),
    "the latest": (summary("sale", total("max", "made_at")), [(datetime(2026, 1, 5, 12, tzinfo=UTC),)]),
    "by a column": (
        summary("sale", total("sum", "total"), group_by=["status"], order_by=["-n0"]),
        [("paid", D("207.20")), ("open", D("43.00"))],
    ),
    "by a related column": (
        summary("sale", total("count"), group_by=["customer__city"]),
        [("Paris", 2), (None, 3)],
    ),
    "by month": (
        summary("sale", total("count"), group_by=[{"field": "made_at", "by": "month"}], limit=2),
        [(date(2025, 1, 1), 2), (date(2025, 2, 1), 1)],
    ),
    "by quarter and status": (
        summary("sale", total("count"), group_by=[{"field": "made_at", "by": "quarter"}, "status"], limit=3),
        [(date(2025, 1, 1), "open", 1), (date(2025, 1, 1), "paid", 2), (date(2025, 4, 1), "paid", 1)],
    ),
    "by a related month": (
        summary("item", total("sum", "quantity"), group_by=[{"field": "sale__made_at", "by": "month"}]),
        [(date(2025, 1, 1), 10), (date(2025, 2, 1), 2)],
    ),
    "having": (
        summary("item", total("sum", "quantity"), group_by=["name"], having=cond("n0", "gt", 3)),
        [("ink", 4), ("pen", 7)],
    ),
    "not having": (
        summary("item", total("count"), group_by=["name"], having={"not": cond("n0", "gt", 1)}),
        [("pad", 1)],
    ),
    "having an exact sum of cents": (
        summary("sale", total("sum", "items__price"), group_by=["name"], having=cond("n0", "eq", 0.3)),
        [("s1", D("0.30"))],
    ),
    "a to-many filter does not inflate a sum": (
        summary("sale", total("sum", "total"), where=cond("items__quantity", "gte", 1)),
        [(D("240.20"),)],
    ),
    "a sum beside a to-many sum": (
        summary("sale", total("sum", "total"), total("sum", "items__quantity"), total("count", "items")),
        [(D("250.20"), 12, 5)],
    ),
    "two to-many relations at once": (
        summary("sale", total("sum", "items__quantity"), total("sum", "labels__weight"), group_by=["id"], limit=2),
        [(5, 11), (5, 1)],
    ),
    "two levels of to-many": (
        summary("customer", total("sum", "sales__total"), total("sum", "sales__items__quantity"), group_by=["name"]),
        [("Ada", D("200.20"), 10), ("Ben", D("40.00"), 2), ("Cy 100%", D("0.00"), 0)],
    ),
    "a to-many average is of the rows, not of averages": (
        summary("sale", total("avg", "items__quantity"), total("max", "items__price")),
        [(D("2.4"), D("7.00"))],
    ),
    "an aggregate's own filter": (
        summary(
            "sale",
            total("count", where=cond("status", "eq", "open")),
            total("sum", "items__quantity", where=cond("items__name", "eq", "pen")),
        ),
        [(2, 7)],
    ),
    "a to-many filter that the aggregate repeats": (
        summary(
            "sale",
            total(
                "sum",
                "items__quantity",
                where={"and": [cond("items__name", "eq", "pen"), cond("items__price", "gt", 0)]},
            ),
            where={"and": [cond("total", "gt", 0), cond("items__name", "eq", "pen")]},
        ),
        [(7,)],
    ),
    "a one-to-one sum": (summary("customer", total("sum", "profile__points")), [(42,)]),
    "the largest to-one value": (summary("item", total("max", "sale__total")), [(D("100.10"),)]),
    "distinct values": (
        {"source": "item", "group_by": ["name"], "order_by": ["-name"]},
        [("pen",), ("pad",), ("ink",)],
    ),
    "sorted by a related column, nulls last": (
        {"source": "sale", "select": ["name", "customer__name"], "order_by": ["-customer__name", "-name"]},
        [("s3", "Ben"), ("s2", "Ada"), ("s1", "Ada"), ("s5", None), ("s4", None)],
    ),
    "json is listed": ({"source": "sale", "select": ["extra"], "where": cond("gift", "eq", True)}, [({"note": 1},)]),
}


@pytest.mark.parametrize(("query", "expected"), FIGURES.values(), ids=FIGURES)
def test_a_query_gives_the_right_figures(query, expected):
    found = rows(query)
    if query.get("group_by") == ["id"]:
        found = [row[1:] for row in found]
    assert found == expected
    assert [[type(value) for value in row] for row in found] == [[type(value) for value in row] for row in expected]


def test_money_keeps_its_places():
    assert str(rows(summary("sale", total("sum", "total")))[0][0]) == "250.20"


def test_periods_follow_the_current_time_zone():
    with timezone.override("Europe/Paris"):
        found = rows(summary("sale", total("count"), group_by=[{"field": "made_at", "by": "month"}], limit=2))
    assert found == [(date(2025, 1, 1), 1), (date(2025, 2, 1), 2)]


def test_a_host_without_time_zones_gets_its_own_wall_clock(settings):
    settings.USE_TZ = False
    where = {"and": [cond("made_at", "gte", "2025-01-31"), cond("made_at", "lt", "2025-02-01T01:00+01:00")]}
    assert rows(summary("sale", total("count"), where=where)) == [(1,)]


def test_a_source_whose_queryset_joins_counts_each_row_once():
    sources = [Source(Sale.objects.filter(seller="ann", items__quantity__gte=1), ["total"])]
    assert rows(summary("sale", total("sum", "total")), sources) == [(D("240.20"),)]


def test_a_sliced_source_is_only_its_slice():
    assert rows(summary("sale", total("count")), [Source(Sale.objects.order_by("total")[:2], ["total"])]) == [(2,)]


def test_a_listed_annotation_is_a_field():
    queryset = Sale.objects.filter(seller="ann").annotate(double=F("total") * 2, lines=Count("items"))
    query = summary("sale", total("sum", "double"), group_by=["lines"], where=cond("lines", "gt", 0))
    assert rows(query, [Source(queryset, ["double", "lines"])]) == [(1, D("200.20")), (2, D("280.20"))]


def test_an_empty_source_gives_zero():
    sources = [Source(Sale.objects.none(), ["total"]), Source(Customer.objects.all(), ["name", "sales"])]
    assert rows(summary("sale", total("count"), total("sum", "total")), sources) == [(0, 0)]
    assert rows(summary("customer", total("count", "sales"), total("sum", "sales__total")), sources) == [(0, 0)]
    assert len(rows({"source": "customer", "where": {"not": {"any": "sales"}}}, sources)) == 4


def test_a_listing_defaults_to_the_fields_with_one_value_a_row():
    assert list(retrieve({"source": "customer"}).rows[0]) == ["id", "name", "city", "referrer", "profile__points"]


def test_a_column_may_have_any_name():
    name = 'x"; DROP TABLE y; --'
    assert retrieve({"source": "sale", "aggregates": [total("count", name=name)]}).rows == [{name: 5}]


@pytest.mark.sqlite
def test_the_work_of_a_query_through_relations_grows_with_the_rows_and_no_faster():
    query = Query(**summary("label", total("max", "sales__items__quantity")))

    def instructions_after_adding(count):
        sales = Sale.objects.bulk_create(Sale(seller="ann", total=1, made_at=timezone.now()) for _ in range(count))
        Item.objects.bulk_create(Item(sale=sale, quantity=1, price=1) for sale in sales)
        Label.objects.get(name="rush").sales.add(*sales)
        ticks = []
        connection.connection.set_progress_handler(lambda: ticks.append(1), 100)
        try:
            compile_query(query, Catalog(SOURCES, ANN)).fetch(1)
        finally:
            connection.connection.set_progress_handler(None, 0)
        return len(ticks)

    small = instructions_after_adding(100)
    assert instructions_after_adding(300) < 5 * small
