"""A point to which one call's writes can be rolled back, which opens no transaction until the call does.

A savepoint taken at once would hold SQLite's one write lock, or an open transaction, through a call to the outside.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from django.db import connections

from agentflow.models.base import alias


class Savepoint:
    def __init__(self) -> None:
        self._connection: Any = connections[alias()]
        self._hooks = len(self._connection.run_on_commit)
        self._id: str | None = None
        self._is_taken = False

    @contextmanager
    def watching(self) -> Iterator[None]:
        if self._connection.vendor == "sqlite":
            with self._connection.execute_wrapper(self._before):
                yield
            return
        # No wrapper sees callproc or COPY. If nothing came before the call, the transaction's start is the point.
        if self._connection.connection.info.transaction_status:
            self._id = self._connection.savepoint()
        yield

    def roll_back(self) -> None:
        current = self._connection
        current.needs_rollback = False
        if self._id:
            current.savepoint_rollback(self._id)
        elif current.vendor != "sqlite":
            with current.wrap_database_errors:
                current.connection.rollback()
        del current.run_on_commit[self._hooks :]

    def _before(self, execute: Any, sql: str, *rest: Any) -> Any:
        if not self._is_taken and sql.lstrip()[:5].upper() not in ("SELEC", "BEGIN"):
            self._is_taken = True
            self._id = self._connection.savepoint()
        return execute(sql, *rest)
