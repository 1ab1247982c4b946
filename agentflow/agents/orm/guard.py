"""Has the database itself hold a query to reading, and to a time limit."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

from django.core.exceptions import ImproperlyConfigured
from django.db import DataError, OperationalError, connections, transaction

from agentflow.agents.orm.query import InvalidQuery

_POSTGRES_QUERY_CANCELED = "57014"
_SQLITE_INSTRUCTIONS_BETWEEN_CHECKS = 1000


@contextmanager
def read_only(alias: str, seconds: float) -> Iterator[None]:
    """Leaves the connection, and any transaction of the caller's, as it found them."""
    vendor = connections[alias].vendor
    if vendor not in ("postgresql", "sqlite"):
        raise ImproperlyConfigured(f"OrmRetriever needs PostgreSQL or SQLite, but database {alias!r} is {vendor}.")
    try:
        with (_postgres if vendor == "postgresql" else _sqlite)(alias, seconds):
            yield
    except (DataError, OverflowError) as error:
        raise InvalidQuery("A value is out of range for the database.") from error
    except OperationalError as error:
        cause = error.__cause__
        code = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
        if code == _POSTGRES_QUERY_CANCELED or getattr(cause, "sqlite_errorname", None) == "SQLITE_INTERRUPT":
            raise InvalidQuery(f"The query took longer than {seconds:g} s. Write a narrower one.") from error
        if "parser stack overflow" in str(error) or "tree is too large" in str(error):
            raise InvalidQuery("The query is too complex for the database. Write a simpler one.") from error
        raise


@contextmanager
def _postgres(alias: str, seconds: float) -> Iterator[None]:
    with transaction.atomic(using=alias):
        with connections[alias].cursor() as cursor:
            cursor.execute(
                # Subqueries inflate the planner's estimates, and compiling for those takes longer than the query.
                "SELECT set_config('transaction_read_only', 'on', true), set_config('jit', 'off', true),"
                " set_config('statement_timeout', %s, true)",
                [str(math.ceil(seconds * 1000))],
            )
        yield
        transaction.set_rollback(True, using=alias)  # Undoes the settings, also inside an outer transaction.


@contextmanager
def _sqlite(alias: str, seconds: float) -> Iterator[None]:
    connections[alias].ensure_connection()
    # On the driver's connection, since a step takes the write lock at any statement that is not a SELECT.
    raw = connections[alias].connection
    (was_read_only,) = raw.execute("PRAGMA query_only").fetchone()
    deadline = time.monotonic() + seconds
    raw.execute("PRAGMA query_only = 1")
    raw.set_progress_handler(lambda: time.monotonic() > deadline, _SQLITE_INSTRUCTIONS_BETWEEN_CHECKS)
    try:
        yield
    finally:
        raw.set_progress_handler(None, 0)
        raw.execute(f"PRAGMA query_only = {was_read_only}")
