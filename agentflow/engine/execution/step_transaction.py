"""The transaction around a step."""

import logging
import random
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from django.db import transaction

from agentflow.engine import db
from agentflow.engine.db import sessions
from agentflow.engine.db.connections import pool
from agentflow.engine.db.errors import Contended, Fenced
from agentflow.graph import host
from agentflow.models import Run

logger = logging.getLogger("agentflow")
_FOR_UPDATE = "/* for update */"
_LOCKING_FEATURES = [
    f"has_select_for_{feature}"
    for feature in ("update", "update_nowait", "update_skip_locked", "update_of", "no_key_update")
]
# Null if the thread is held, and false if the run is.
_TRY_LOCK = """SELECT CASE WHEN pg_try_advisory_xact_lock(%s)
THEN EXISTS (SELECT FROM agentflow_run WHERE id = %s FOR NO KEY UPDATE SKIP LOCKED) END"""
# A step that holds another thread's lock may be holding up a step that polls, which pg_locks does not show.
_SHOULD_GIVE_WAY = """SELECT NOT EXISTS (SELECT FROM agentflow_run WHERE id = %s AND token = %s)
OR EXISTS (SELECT FROM pg_locks WHERE CASE WHEN granted
    THEN %s AND locktype = 'advisory' AND mode = 'ExclusiveLock' AND pid = pg_backend_pid()
    ELSE pg_backend_pid() = ANY(pg_blocking_pids(pid)) END)"""
_PATIENCE = 0.25


class StepTransaction:
    """Sends nothing to the database until the step does.

    On SQLite the write lock is taken at the step's first write. Otherwise one slow call would freeze the whole site.
    """

    def __init__(self, before_write: Callable[[], None]) -> None:
        self._connection: Any = db.connection()
        self._before_write = before_write
        self._nested = self._connection.in_atomic_block
        self.is_sqlite = self._connection.vendor == "sqlite"
        self._begun = self.committed = False
        self._hooks: deque[Callable[[], object]] = deque()
        self._line: threading.Semaphore | None = None

    @contextmanager
    def open(self) -> Iterator[None]:
        current = self._connection
        current.ensure_connection()
        lazy = self.is_sqlite and not self._nested
        if lazy:
            self._begin_lazily()
        try:
            with transaction.atomic(using=current.alias):
                yield
                if self.has_hooks:
                    self._hooks.extend(hook for _, hook, _ in current.run_on_commit)
                    current.run_on_commit = [(set(), self.run_hooks, False)]
        finally:
            self._leave_line()
            if lazy:
                current.execute_wrappers.remove(self._intercept)
                del current.ops.for_update_sql
                for feature in _LOCKING_FEATURES:
                    delattr(current.features, feature)

    def run_hooks(self) -> None:
        """Django would skip those after one that raises. If one hangs, another thread calls this for the rest."""
        self.committed = True
        self._leave_line()
        while self._hooks:
            try:
                with sessions.unnamed():
                    host.call_as("an on_commit hook or a signal's receiver", self._hooks.popleft())
            except (Fenced, KeyboardInterrupt):
                raise
            except BaseException as error:
                logger.error("An on_commit hook raised %s after its step had committed.", type(error).__name__)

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
        return self._begun if self.is_sqlite else bool(current.connection.info.transaction_status)

    @property
    def has_hooks(self) -> bool:
        return bool(self._connection.run_on_commit) and not self._nested

    def lock(self, run: Run) -> None:
        """Takes the tree's locks by polling, which keeps the step out of PostgreSQL's choice of a deadlock's victim.

        A caller may hold the run and want a row that the step holds. The step must then lose, and not the caller.
        """
        if self.is_sqlite or self._nested:
            return
        line = pool.line(("polling", run.root_id), size=1)  # siblings in this process poll one at a time
        while not line.acquire(timeout=_PATIENCE * random.uniform(1, 2)):
            _give_way_if_needed(run, waits_for_thread=True)
        self._line = line
        pause, look_at = 0.0005, time.monotonic() + _PATIENCE * random.uniform(1, 2)
        while not (taken := db.query(_TRY_LOCK, [db.lock_key(run.graph, run.thread), run.root_id])[0][0]):
            if time.monotonic() > look_at:
                _give_way_if_needed(run, waits_for_thread=taken is None)
                look_at = time.monotonic() + _PATIENCE
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)

    def _leave_line(self) -> None:
        if line := self._line:
            self._line = None
            line.release()


def _give_way_if_needed(run: Run, *, waits_for_thread: bool) -> None:
    if db.query(_SHOULD_GIVE_WAY, [run.pk, run.token, waits_for_thread])[0][0]:
        raise Contended
