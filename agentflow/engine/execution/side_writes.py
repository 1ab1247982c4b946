"""What an attempt records that must outlive its rollback: events, `once` results and spend."""

import threading
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from django.db import OperationalError

from agentflow.engine.db.connections import aside
from agentflow.engine.db.errors import Contended, sqlstate
from agentflow.engine.tree import checkpoints
from agentflow.engine.tree.transaction import Tree, locked, owns
from agentflow.engine.waits import budgets
from agentflow.models import Run

_PATIENCE, _LOCK_NOT_AVAILABLE = "500ms", "55P03"
Entry = tuple[str, Any, Any]


class Journal:
    """Entries go to the database on another connection while it is `live`, and otherwise when the step ends."""

    def __init__(
        self, run: Run, *, live: bool, holds_locks: Callable[[], bool] = bool, flushed: Callable[[], object] = bool
    ) -> None:
        self._run, self._holds_locks, self._flushed = run, holds_locks, flushed
        self.live = live
        self.unwritten: list[Entry] = []
        self._flushing = threading.Lock()
        self._scheduled = False

    def add(self, kind: str, name: Any, value: Any, *, wait: bool) -> None:
        self.unwritten.append((kind, name, value))
        while wait and self.live and not aside(self._flush).result():
            if self._holds_locks():
                raise Contended

    def flush_soon(self) -> None:
        if self.live and self.unwritten and not self._scheduled:
            self._scheduled = True
            aside(self._flush)

    def hold(self) -> None:
        """Keeps all that follows for the end of the step. Returns when no other connection is still writing."""
        with self._flushing:
            self.live = False

    def _flush(self) -> bool:
        """Gives up if the tree stays locked: its holder may be waiting for the step, unseen by any deadlock check."""
        with self._flushing:
            self._scheduled = False
            if self.live and self.unwritten:
                try:
                    with locked(self._run, patience=_PATIENCE) as (tree, run):
                        count = self.write(tree, run)
                except OperationalError as error:
                    if sqlstate(error) != _LOCK_NOT_AVAILABLE:
                        raise
                    return False
                del self.unwritten[:count]
                self._flushed()
        return True

    def take(self) -> "Journal":
        """Moves the unwritten entries to a new journal, for another thread to write."""
        self.hold()
        taken = Journal(self._run, live=False)
        taken.unwritten, self.unwritten = self.unwritten, []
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
            elif kind == "once" and run.visit == claimed.visit:
                checkpoints.remember(tree, run, once={name: value, **run._memo.once})
            elif kind == "emit" and owns(claimed, run):  # so that nothing follows a run's final event
                tree.log_json(run, "custom", value, node=claimed.node, attempt=claimed.attempt + 1, type=name)
        return len(entries)
