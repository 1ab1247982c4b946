"""A savepoint around one call, which is taken only when the call first needs it.

Taken at once, it would hold SQLite's one write lock, or an open transaction, through a tool that only calls outside.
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
        with self._connection.execute_wrapper(self._before):
            yield

    def roll_back(self) -> None:
        current = self._connection
        current.needs_rollback = False
        if self._id:
            current.savepoint_rollback(self._id)
        del current.run_on_commit[self._hooks :]

    def _before(self, execute: Any, sql: str, *rest: Any) -> Any:
        # On PostgreSQL a read that fails breaks the transaction too.
        is_harmless = self._connection.vendor == "sqlite" and sql.lstrip()[:5].upper() in ("SELEC", "BEGIN")
        if not self._is_taken and not is_harmless:
            self._is_taken = True
            self._id = self._connection.savepoint()
        return execute(sql, *rest)
