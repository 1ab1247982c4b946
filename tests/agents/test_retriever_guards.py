"""The retriever reads nothing but what is listed, and refuses what it cannot get right."""

from decimal import Decimal as D

import pytest
from django.contrib.auth.models import AnonymousUser
from django.db import DatabaseError, connection
from django.db.models.expressions import RawSQL

from agentflow import AgentflowError, InvalidGraph, NotAllowed
from agentflow.agents import OrmRetriever, Source
from agentflow.agents.orm.guard import read_only
from tests.agents.scripts import Script, call
from tests.agents.store.data import ANN, SOURCES, cond, retrieve, rows, total
from tests.agents.store.models import Customer, Label, Sale

pytestmark = pytest.mark.usefixtures("store")


def every_use(field):
    is_set = cond(field, "is_null", False)
    return [
        {"select": [field]},
        {"where": is_set},
        {"where": {"not": {"or": [is_set]}}},
        {"where": {"any": field}},
        {"order_by": [f"-{field}"]},
        {"group_by": [field]},
        {"group_by": [{"field": field, "by": "day"}]},
        {"aggregates": [total("max", field)]},
        {"aggregates": [total("count", field)]},
        {"aggregates": [total("count", where=is_set)]},
        {"group_by": ["name"], "aggregates": [total("count")], "having": is_set},
        {"group_by": ["name"], "order_by": [field]},
    ]


@pytest.mark.parametrize(
    ("source", "field"),
    [
        ("sale", "margin"),
        ("sale", "customer__secret"),
        ("sale", "customer__referrer__secret"),
        ("sale", "customer__profile__name"),
        ("sale", "items__id"),
        ("sale", "extra__note"),
        ("sale", "name__regex"),
        ("customer", "sales__margin"),
        ("customer", "referred__name"),
        ("item", "pk"),
        ("item", "sale__seller"),
        ("label", "sales__margin"),
    ],
)
def test_a_hidden_field_is_refused_in_every_position(source, field):
    for use in every_use(field):
        with pytest.raises(AgentflowError, match=r"There is no (field|relation)|cannot be used here"):
            retrieve({"source": source, **use})


def test_a_hidden_field_is_refused_inside_a_related_rows_condition():
    with pytest.raises(AgentflowError, match="no field `margin`"):
        retrieve({"source": "customer", "where": {"any": "sales", "where": cond("margin", "gt", 0)}})


def test_a_hidden_field_gets_the_same_words_as_an_absent_one():
    messages = set()
    for field in ("secret", "nothing"):
        with pytest.raises(AgentflowError) as refusal:
            retrieve({"source": "customer", "select": [field]})
        messages.add(str(refusal.value).replace(field, "?"))
    assert len(messages) == 1


def test_a_listed_relation_to_no_source_shows_only_its_key():
    for fields in (["customer"], ["customer_id"]):
        assert len(rows({"source": "sale"}, [Source(Sale.objects.all(), fields)])) == 6
        with pytest.raises(AgentflowError, match="There is no"):
            retrieve({"source": "sale", "select": ["customer__name"]}, [Source(Sale.objects.all(), fields)])


OTHERS_ROWS = {
    "directly": ({"source": "sale", "where": cond("name", "eq", "b1")}, []),
    "by an or": ({"source": "sale", "where": {"or": [cond("total", "gt", 999), cond("name", "eq", "b1")]}}, []),
    "by a reverse filter": ({"source": "customer", "where": cond("sales__total", "gt", 999)}, []),
    "by any": ({"source": "label", "where": {"any": "sales", "where": cond("name", "eq", "b1")}}, []),
    "by going out and back": ({"source": "sale", "where": cond("customer__sales__name", "eq", "b1")}, []),
    "by a forward filter": ({"source": "sale", "where": cond("customer__city", "eq", "Bern")}, []),
    "by a many-to-many filter": ({"source": "sale", "where": cond("labels__name", "eq", "internal")}, []),
    "by a reverse maximum": ({"source": "label", "aggregates": [total("max", "sales__total")]}, [(D("100.10"),)]),
    "by a reverse count": ({"source": "customer", "aggregates": [total("count", "sales")]}, [(3,)]),
    "by a deep sum": ({"source": "customer", "aggregates": [total("sum", "sales__items__quantity")]}, [(12,)]),
    "by a column": ({"source": "customer", "select": ["referrer__name"], "limit": 1}, [(None,)]),
    "by a group": ({"source": "sale", "group_by": ["customer__name"]}, [("Ada",), ("Ben",), (None,)]),
    "by an order": ({"source": "sale", "select": ["name"], "order_by": ["customer__city"], "limit": 1}, [("s1",)]),
    "by a negation": (
        {"source": "customer", "select": ["name"], "where": {"not": cond("sales__name", "eq", "b1")}, "limit": 1},
        [("Ada",)],
    ),
}


@pytest.mark.parametrize(("query", "expected"), OTHERS_ROWS.values(), ids=OTHERS_ROWS)
def test_rows_outside_the_querysets_leave_no_trace(query, expected):
    assert rows(query) == expected


def test_a_listed_path_stays_within_the_source_at_its_far_end():
    sources = [Source(Customer.objects.all(), ["sales__total"]), SOURCES[0]]
    assert rows({"source": "customer", "aggregates": [total("max", "sales__total")]}, sources) == [(D("100.10"),)]


def test_a_link_table_that_is_a_source_narrows_its_relation():
    links = Source(Sale.labels.through.objects.filter(sale__name="s1"), ["id"])
    query = {"source": "sale", "select": ["name"], "where": {"any": "labels"}}
    assert rows(query, [*SOURCES, links]) == [("s1",)]


def nested(depth):
    return {"not": nested(depth - 1)} if depth else cond("id", "gt", 0)


REFUSED = {
    "a sum over a shared parent": ({"source": "item", "aggregates": [total("sum", "sale__total")]}, "inflated"),
    "a sum over many-to-many": ({"aggregates": [total("sum", "labels__weight")]}, "inflated"),
    "a sum out and back": ({"group_by": ["name"], "aggregates": [total("sum", "customer__sales__total")]}, "inflated"),
    "a sum beside a loose filter": (
        {"where": cond("items__name", "eq", "pen"), "aggregates": [total("sum", "items__quantity")]},
        "not only the matching",
    ),
    "a loose filter beside the sum's own": (
        {
            "where": cond("items__name", "eq", "pen"),
            "aggregates": [total("sum", "items__quantity", where=cond("items__price", "gt", 0))],
        },
        "not only the matching",
    ),
    "a group of many": ({"group_by": ["labels__name"], "aggregates": [total("sum", "total")]}, "not one value a row"),
    "one row or two": ({"where": {"and": [cond("items__name", "eq", "a"), cond("items__price", "gt", 1)]}}, "or two"),
    "an unknown source": ({"source": "profile"}, "sources are: sale, customer, item, label"),
    "sql": ({"sql": "select 1"}, "sql: Extra inputs"),
    "a wrong choice": ({"where": cond("status", "eq", "Paid")}, "one of: paid, open"),
    "a fraction for an integer": ({"where": cond("id", "eq", 2.5)}, "not a valid integer"),
    "a huge integer": ({"where": cond("id", "in", [10**30])}, "not a valid integer"),
    "a huge decimal": ({"where": cond("total", "gt", "1e999999")}, "not a valid decimal"),
    "a year for a date": ({"where": cond("made_at", "gt", 2025)}, "not a valid datetime"),
    "a NUL": ({"where": cond("name", "eq", "a\0")}, "not a valid text"),
    "a sum of text": ({"aggregates": [total("sum", "name")]}, "does not apply"),
    "a clash of names": ({"group_by": ["name"], "aggregates": [total("count", name="name")]}, "same name"),
    "deep nesting": ({"where": nested(50)}, "at most 6 deep"),
    "a long path": ({"select": ["customer__referrer__referrer__referrer__name"]}, "at most 3 relations"),
    "a long query": ({"where": cond("id", "in", list(range(5000)))}, "longer than 10,000"),
}


@pytest.mark.parametrize(("query", "why"), REFUSED.values(), ids=REFUSED)
def test_a_query_that_cannot_be_right_is_refused_with_its_reason(query, why):
    with pytest.raises(AgentflowError, match=why):
        retrieve({"source": "sale", **query})


def test_an_error_goes_back_to_the_model_and_the_result_shows_the_query_that_ran():
    good = {"source": "sale", "aggregates": [{"name": "n", "function": "count"}]}
    model = Script("There are five.", call("run_query", source="sale", select=["margin"]), call("run_query", **good))
    result = OrmRetriever(SOURCES, model=model).retrieve("How many sales?", user=ANN)
    assert (result.rows, result.query, result.truncated) == ([{"n": 5}], good, False)
    assert "exactly one call" in model.heard(1)[0]
    assert "no field `margin`" in model.heard(2)[0]


def test_the_model_gets_max_retries_more_tries_and_no_more():
    model = Script(*[call("run_query", source="nothing")] * 5)
    with pytest.raises(AgentflowError, match=r"in 3 tries.*no source `nothing`"):
        OrmRetriever(SOURCES, model=model).retrieve("?", user=ANN)
    assert len(model.requests) == 3


def test_a_model_that_declines_is_not_pressed():
    with pytest.raises(AgentflowError, match="No weather here"):
        OrmRetriever(SOURCES, model=Script(call("cannot_answer", reason="No weather here"))).retrieve("?", user=ANN)


def test_the_model_is_told_of_listed_fields_only():
    model = Script(call("run_query", source="sale"))
    OrmRetriever(SOURCES, model=model).retrieve("?", user=ANN)
    assert "- status (text; one of paid, open)" in model.instructions()
    assert not any(word in model.instructions() for word in ("margin", "secret", "seller"))


@pytest.mark.parametrize("user", [None, AnonymousUser()])
def test_rows_that_depend_on_the_user_need_one_before_any_model_call(user):
    model = Script()
    with pytest.raises(NotAllowed, match="user="):
        OrmRetriever(SOURCES, model=model).retrieve("?", user=user)
    assert model.requests == []


@pytest.mark.parametrize(
    ("limit", "max_rows", "expected"),
    [(None, 3, (3, True)), (10**30, 3, (3, True)), (3, 3, (3, False)), (2, 3, (2, False)), (None, 5, (5, False))],
)
def test_the_row_cap_holds_and_says_when_it_cut(limit, max_rows, expected):
    result = retrieve({"source": "sale", "limit": limit}, max_rows=max_rows)
    assert (len(result.rows), result.truncated) == expected


def test_a_slow_query_is_stopped_and_the_callers_transaction_goes_on():
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT max(i) FROM n"
    sources = [Source(Sale.objects.filter(pk__lt=RawSQL(endless, [])), ["name"])]
    with pytest.raises(AgentflowError, match=r"longer than 0\.05 s"):
        retrieve({"source": "sale"}, sources, timeout=0.05)
    Label.objects.create(name="new", weight=1)
    assert Label.objects.count() == 4


def test_the_database_itself_refuses_a_write():
    with pytest.raises(DatabaseError, match=r"read-?only"), read_only("default", 5):
        Label.objects.bulk_create([Label(name="new", weight=1)])


@pytest.mark.postgres
def test_the_time_limit_does_not_outlive_the_query():
    retrieve({"source": "sale"})
    with connection.cursor() as cursor:
        cursor.execute("SELECT current_setting('statement_timeout'), current_setting('transaction_read_only')")
        assert cursor.fetchone() == ("0", "off")


@pytest.mark.parametrize(
    ("build", "why"),
    [
        (lambda: Source(Sale.objects.all(), ["totl"]), "Did you mean 'total'"),
        (lambda: Source(Sale.objects.all(), ["total__x"]), "not a relation"),
        (lambda: Source(Sale.objects.all(), "total"), "list of field names"),
        (lambda: Source(Sale, ["total"]), "takes a queryset"),
        (lambda: OrmRetriever([]), "at least one Source"),
        (lambda: OrmRetriever(SOURCES, timeout=0), "timeout"),
        (lambda: retrieve({}, [Source(lambda user: [], ["id"])]), "must return a queryset"),
        (lambda: retrieve({}, [SOURCES[0], SOURCES[0]]), "Two sources read Sale"),
    ],
)
def test_a_wrong_declaration_names_the_cause(build, why):
    with pytest.raises(InvalidGraph, match=why):
        build()
