"""The transaction around a step."""

import os
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

from django.db import OperationalError, transaction

from agentflow.engine import db
from agentflow.engine.tree import Fenced

_FOR_UPDATE = "/* for update */"
_LOCKING_FEATURES = [
    f"has_select_for_{feature}"
    for feature in ("update", "update_nowait", "update_skip_locked", "update_of", "no_key_update")
]
_YIELD_TO_CALLERS = (
    "SELECT set_config('lock_timeout', "
    "(extract(epoch FROM current_setting('deadlock_timeout')::interval) * 500)::int::text, true)"
)


class Contended(BaseException):
    """The step waited too long for its run's lock, and gave way in case it was one side of a deadlock."""

    def __str__(self) -> str:
        return "another transaction held the run, so the step gave way"


@contextmanager
def giving_way() -> Iterator[None]:
    """For the rest of the transaction, waits for a lock only half as long as PostgreSQL takes to pick a victim."""
    if db.is_postgres():
        db.query(_YIELD_TO_CALLERS, ())
    try:
        yield
    except OperationalError as error:
        if db.sqlstate(error) == "55P03":
            raise Contended from None
        raise


class StepTransaction:
    """Sends nothing to the database until the step does, and can be ended from another thread.

    On SQLite the write lock is taken at the step's first write. Otherwise one slow call would freeze the whole site.
    """

    def __init__(self, before_write: Callable[[], None]) -> None:
        self._connection: Any = db.connection()
        self._before_write = before_write
        self._nested = self._connection.in_atomic_block
        self._is_sqlite = self._connection.vendor == "sqlite"
        self._begun = self._aborted = False
        self._statement = threading.RLock()
        self.committed = False

    @contextmanager
    def open(self) -> Iterator[None]:
        current = self._connection
        current.ensure_connection()
        lazy = self._is_sqlite and not self._nested
        if lazy:
            self._begin_lazily()
        try:
            with transaction.atomic(using=current.alias):
                yield
                if current.run_on_commit and not self._nested:  # first, because a later hook may raise
                    current.run_on_commit.insert(0, (set(), self._note_commit, False))
            self._note_commit()
        finally:
            if lazy:
                current.execute_wrappers.remove(self._intercept)
                del current.ops.for_update_sql
                for feature in _LOCKING_FEATURES:
                    delattr(current.features, feature)

    def _note_commit(self) -> None:
        self.committed = True

    def _begin_lazily(self) -> None:
        current = self._connection
        current.execute_wrappers.append(self._intercept)
        # Django drops select_for_update() on SQLite. It must count as a write, or an update could be lost.
        current.ops.for_update_sql = lambda **_: _FOR_UPDATE
        for feature in _LOCKING_FEATURES:
            setattr(current.features, feature, True)

    def _intercept(self, execute: Any, sql: str, params: Any, many: bool, context: Any) -> Any:
        if self.committed:
            return execute(sql, params, many, context)
        with self._statement:
            if self._aborted:
                raise Fenced
            if not self._begun:
                verb = sql.lstrip()[:6].upper()
                if verb.startswith("BEGIN"):
                    return None
                if verb != "SELECT" or _FOR_UPDATE in sql:
                    self._before_write()
                    execute("BEGIN IMMEDIATE", None, False, context)
                    self._begun = True
            return execute(sql, params, many, context)

    @property
    def is_used(self) -> bool:
        """Whether the checkpoint must join this transaction. If not, committing it alone is quicker."""
        current = self._connection
        if self._nested or current.run_on_commit or current.needs_rollback or current.connection is None:
            return True
        return self._begun if self._is_sqlite else bool(current.connection.info.transaction_status)

    def fencing(self) -> AbstractContextManager[None]:
        """A caller may hold our run and want a row that the step holds. The step then loses, and not the caller."""
        return nullcontext() if self._nested else giving_way()

    def abort(self) -> None:
        """Ends the session from another thread, so that a step which will not return loses its locks."""
        self._aborted = True
        raw = self._connection.connection
        with suppress(Exception):  # the connection may be gone already, which is all that is wanted
            if self._is_sqlite:
                raw.interrupt()
                with self._statement:
                    raw.rollback()
                return
            with socket.socket(fileno=os.dup(raw.fileno())) as channel:
                try:
                    raw.cancel()
                finally:
                    channel.shutdown(socket.SHUT_RDWR)
