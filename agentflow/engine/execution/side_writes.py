"""What an attempt records that must outlive its rollback: events, `once` results and spend."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import ExitStack
from decimal import Decimal
from typing import Any, Protocol
from uuid import UUID

from django.db import OperationalError

from agentflow.engine.db.connections import aside, pool
from agentflow.engine.db.errors import Contended, is_lock_wait
from agentflow.engine.tree import effects, once
from agentflow.engine.tree.transaction import Tree, locked, owns
from agentflow.engine.waits import budgets
from agentflow.models import Run

Entry = tuple[str, Any, Any]
_PATIENCE = "100ms"
_GIVE_WAY_AFTER, _STARVED_AFTER = 0.5, 1.0
_WRITERS = 3


def outwait_writers(root: UUID) -> None:
    """One may still be on its way to the tree's lock when its attempt has ended, and a claim skips a locked row."""
    line = _line(root)
    with pool.line(("outwaiting", root), 1):  # or two callers could each hold a part of the line
        for _ in range(_WRITERS):
            line.acquire()
        line.release(_WRITERS)


def _line(root: UUID) -> threading.Semaphore:
    return pool.line(("aside", root), _WRITERS)


class Holder(Protocol):
    """The attempt that waits for its side writes."""

    def holds_locks(self) -> bool: ...

    def holds_connection(self) -> bool: ...


class Journal:
    """Entries go to the database on another connection while it is `live`, and otherwise when the step ends."""

    def __init__(
        self, run: Run, *, live: bool, holder: Holder | None = None, flushed: Callable[[], object] = bool
    ) -> None:
        self._run, self._holder, self._flushed = run, holder, flushed
        self.live = live
        self.unwritten: list[Entry] = []
        self._writing = threading.Lock()
        self._flush: Future[bool] | None = None
        self._starved: Future[bool] | None = None

    def add(self, kind: str, name: Any, value: Any) -> None:
        self.unwritten.append((kind, name, value))

    def wait(self) -> None:
        """Returns once all that was added is stored, or can only be stored when the step ends."""
        started, in_loop = time.monotonic(), asyncio._get_running_loop() is not None
        while self.live and self.unwritten and self._holder and not (self._starved and not self._starved.done()):
            flush = aside(self._write_aside)
            while not futures.wait([flush], _GIVE_WAY_AFTER if in_loop else _STARVED_AFTER).done:
                # What it waits for may need this loop, or the connection of this step, if a pooler has no other.
                if in_loop or self._holder.holds_connection():
                    self._starved = flush
                    return
            if flush.result():
                return
            if time.monotonic() - started > _GIVE_WAY_AFTER:
                if self._holder.holds_locks():
                    raise Contended  # the tree's holder may be waiting for the step, unseen by any deadlock check
                if in_loop:
                    return
            time.sleep(0.01)

    def flush_soon(self) -> None:
        if self.live and self.unwritten and (self._flush is None or self._flush.done()):
            self._flush = aside(self._write_aside)

    def hold(self) -> None:
        """Keeps all that follows for the end of the step. Returns when no other connection is still writing."""
        with self._writing:
            self.live = False

    def _write_aside(self) -> bool:
        """Gives up soon if the tree is locked, since every run shares these few threads."""
        line = _line(self._run.root_id)
        if not line.acquire(blocking=False):
            return not (self.live and self.unwritten)
        try:
            if not (self.live and self.unwritten):
                return True
            with ExitStack() as until_committed:
                with locked(self._run, patience=_PATIENCE) as (tree, run):
                    until_committed.enter_context(self._writing)  # only now, so that `hold` never waits on a lock
                    count = self.write(tree, run) if self.live else 0
                del self.unwritten[:count]
        except OperationalError as error:
            if not is_lock_wait(error):
                raise
            return False
        finally:
            line.release()
        self._flushed()
        return True

    def take(self) -> "Journal":
        """Moves the unwritten entries to a new journal, for another thread to write."""
        taken = Journal(self._run, live=False)
        with self._writing:
            self.live, taken.unwritten, self.unwritten = False, self.unwritten, []
        return taken

    def write_late(self) -> None:
        """For an attempt that can no longer commit: what it did outside, and what that cost, still happened."""
        if self.unwritten:
            with locked(self._run) as (tree, run):
                self.write(tree, run)
            self.unwritten = []

    def write(self, tree: Tree, run: Run) -> int:
        """Adds the entries to the tree's transaction. They stay unwritten here, in case that is rolled back."""
        claimed, entries = self._run, list(self.unwritten)
        for kind, name, value in entries:
            if kind == "spend":
                budgets.charge(tree, run, Decimal(value), claimed.visit)
            elif kind == "settled":
                effects.settle(tree, value)
            elif kind == "once" and run.visit == claimed.visit:
                once.store(tree, run, name, value)
            elif kind in ("custom", "reasoning") and owns(claimed, run):  # so that nothing follows a run's last event
                tree.log_json(run, kind, value, node=claimed.node, attempt=claimed.attempt + 1, type=name)
        return len(entries)
