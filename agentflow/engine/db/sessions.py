"""The database sessions in which a worker moves one run, and the two ways to end them from outside.

The worker ends them itself at a timeout. If it is frozen it cannot, so on PostgreSQL each transaction bears the name
of its claim, by which another worker finds it. A name that lasts for one transaction holds behind PgBouncer too.
"""

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from django.db.backends.signals import connection_created

from agentflow.conf import setting
from agentflow.engine.db import sql
from agentflow.engine.db.errors import Fenced
from agentflow.models import Run
from agentflow.models.base import alias

# A claim that has only lapsed may be a live worker's, whose renewals a caller's lock keeps out. Its session is ended
# only if it is silent and itself holds the run or its tree, since nobody could take the run over otherwise.
_END_LAPSED = """SELECT pg_terminate_backend(session.pid)
FROM pg_stat_activity session, substring(application_name, %(named)s) AS claim
WHERE claim IS NOT NULL AND datname = current_database() AND usename = session_user
AND xact_start < clock_timestamp() - %(age)s AND wait_event_type IS DISTINCT FROM 'Lock'
AND NOT EXISTS (
    SELECT FROM agentflow_run run WHERE id = left(claim, 32)::uuid AND token = substr(claim, 34)::int
    AND (due > %(now)s OR state_change > clock_timestamp() - %(age)s OR NOT ((run.xmax = backend_xid) IS TRUE
        OR EXISTS (SELECT FROM pg_locks WHERE pid = session.pid AND locktype = 'advisory' AND granted)))
    OFFSET 0)"""
_NAMED = r"^agentflow ([0-9a-f]{32} [0-9]{1,9})$"
_thread = threading.local()


class Sessions:
    """Every connection that one thread uses for one claim, on any alias."""

    def __init__(self, run: Run) -> None:
        self.name = f"agentflow {run.pk.hex} {run.token}"
        self._connections: list[Any] = []
        self._ended: list[Any] = []
        self._lock = threading.Lock()  # so that a late `end` cannot reach a connection's next borrower
        self._statement = threading.RLock()

    @contextmanager
    def of_this_thread(self) -> Iterator[None]:
        _thread.sessions = self
        try:
            yield
        finally:
            _thread.sessions = None
            for connection in [*self._connections]:
                self.remove(connection)

    def add(self, connection: Any) -> None:
        with self._lock:
            if connection not in self._connections:
                self._connections.append(connection)
                wrapper = self._name_transaction if connection.vendor == "postgresql" else self._refuse_once_ended
                connection.execute_wrappers.insert(0, wrapper)

    def remove(self, connection: Any) -> None:
        with self._lock:
            if connection in self._connections:
                self._connections.remove(connection)
                ours = (self._name_transaction, self._refuse_once_ended)
                connection.execute_wrappers[:] = [one for one in connection.execute_wrappers if one not in ours]

    def has_ended(self, connection: Any) -> bool:
        return connection.connection in self._ended

    def end(self) -> None:
        """For another thread to call, so that code which will not return loses its locks."""
        with self._lock:
            for connection in self._connections:
                if (raw := connection.connection) is not None:
                    self._ended.append(raw)
                    with suppress(Exception):  # it may be gone already, which is all that is wanted
                        self._end(connection.vendor, raw)

    def _end(self, vendor: str, raw: Any) -> None:
        if vendor == "sqlite":
            raw.interrupt()
            with self._statement:
                raw.rollback()
        elif vendor == "postgresql":
            with socket.socket(fileno=os.dup(raw.fileno())) as channel:
                try:
                    raw.cancel()
                finally:
                    channel.shutdown(socket.SHUT_RDWR)

    def _refuse_once_ended(self, execute: Any, statement: Any, params: Any, many: bool, context: Any) -> Any:
        """After a rollback from outside, SQLite would commit each further statement by itself."""
        with self._statement:
            if self.has_ended(context["connection"]):
                raise Fenced
            return execute(statement, params, many, context)

    def _name_transaction(self, execute: Any, statement: Any, params: Any, many: bool, context: Any) -> Any:
        """Sends the name with the BEGIN that psycopg would otherwise send, so it costs no round trip."""
        connection = context["connection"]
        if self.name and not connection.autocommit and connection.alias == alias():
            wire = getattr(connection.connection, "pgconn", None)
            if wire and not wire.transaction_status:
                with connection.wrap_database_errors:
                    begin = f"BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL application_name = '{self.name}'"
                    wire.exec_(begin.encode())
        return execute(statement, params, many, context)


def _note_connection(connection: Any, **_: Any) -> None:
    if sessions := getattr(_thread, "sessions", None):
        sessions.add(connection)


connection_created.connect(_note_connection)


@contextmanager
def unnamed() -> Iterator[None]:
    """For code that runs after a commit. Its transactions are not the claim's, and may outlast it."""
    if (sessions := getattr(_thread, "sessions", None)) is None:
        yield
        return
    name, sessions.name = sessions.name, ""
    try:
        yield
    finally:
        sessions.name = name


def end_lapsed() -> None:
    """Ends the transactions whose claim has run out, been taken over or been cancelled.

    A young one is spared: its owner is alive, and may be committing the very change that ends its claim.
    """
    if sql.is_postgres():
        sql.query(_END_LAPSED, {"named": _NAMED, "age": timedelta(seconds=setting("LEASE") / 2), "now": time.time()})
