"""Keeps a query on its index, whatever the statistics say."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connections, transaction
from django.db.models import BooleanField, Q, QuerySet, Subquery
from django.db.models.expressions import RawSQL
from django.db.models.lookups import IsNull

from agentflow.models.base import alias

UNRELEASED = Q(RawSQL("NOT released", (), BooleanField()))
"""For partial indexes and their queries, which SQLite matches by text. Django 6.1 respells `released=False`."""

# JIT too: a sort that cannot be avoided is priced so high that the query would be compiled.
_OFF = ("enable_seqscan", "enable_bitmapscan", "enable_hashjoin", "enable_mergejoin", "enable_sort", "jit")
_GET = "SELECT " + ", ".join(f"current_setting('{name}')" for name in _OFF)
_SET = "SELECT " + ", ".join(f"set_config('{name}', %s, true)" for name in _OFF)


@contextmanager
def along_indexes() -> Iterator[None]:
    """For queries that want a few rows of many. PostgreSQL reads them all if it has misjudged how many match.

    Order each query only as the index that it should use does: any index that gives the order is preferred.
    """
    connection = connections[alias()]
    if connection.vendor != "postgresql":
        yield
        return
    with transaction.atomic(using=connection.alias), connection.cursor() as cursor:
        cursor.execute(_GET)
        before = cursor.fetchone()
        cursor.execute(_SET, ["off"] * len(_OFF))
        yield
        cursor.execute(_SET, before)  # the transaction may be the host's


def looked_up(rows: QuerySet[Any]) -> Q:
    """Like `Exists`, but once for each outer row. PostgreSQL may load every match of an EXISTS first."""
    return Q(IsNull(Subquery(rows.values("pk")[:1]), False))


def spelled_out(constants: Iterable[str]) -> list[RawSQL]:
    """For an `in` filter that repeats a partial index's condition, which SQLite does not recognise in parameters."""
    return [RawSQL(f"'{constant}'", ()) for constant in constants]
