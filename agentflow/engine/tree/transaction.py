"""The locked transaction in which a top-level run and its children change.

Lock order: business rows, then the thread, then the top-level run, then anything in its tree.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar
from uuid import UUID

from django.db import OperationalError, models, transaction
from django.db.models import QuerySet
from django.utils import timezone

from agentflow.engine import db
from agentflow.engine.db.connections import in_line
from agentflow.engine.db.errors import Fenced, is_lock_wait
from agentflow.engine.queue import broker, turns
from agentflow.graph.codec import dumps
from agentflow.graph.guest import Guest
from agentflow.models import Run
from agentflow.models.base import alias
from agentflow.models.event import Event

T = TypeVar("T")


class Tree:
    """Gathers changes, and writes them together. Each run is loaded and locked once."""

    def __init__(self, root: Run, by: Any = None) -> None:
        self.root, self.by = root, by
        self._runs = {root.pk: root}
        self._changes: dict[UUID, dict[str, Any]] = {}
        self._rows: dict[type[models.Model], list[dict[str, Any]]] = defaultdict(list)
        self._queues: set[str] = set()

    def get(self, pk: Any) -> Run:
        if pk not in self._runs:
            self._runs[pk] = _lock_run(pk)
        return self._runs[pk]

    def ancestors(self, run: Run) -> Iterator[Run]:
        while run.parent_id:
            yield (run := self.get(run.parent_id))

    def select(self, runs: QuerySet[Run]) -> list[Run]:
        """Locks the runs that a query finds once all changes so far are written."""
        self.flush()
        found = runs.select_for_update(no_key=True, of=("self",)) if db.is_postgres() else runs
        return [self._runs.setdefault(run.pk, run) for run in found]

    def set(self, run: Run, **values: Any) -> None:
        if values.get("due") is not None and values.get("status") != "waiting":
            self._queues.add(values.get("queue", run.queue))
        if values.get("due") is not None:
            values.setdefault("turn", turns.usual(run) if values["due"] <= time.time() else 0)
        changed = {name: value for name, value in values.items() if getattr(run, name) != value}
        for name, value in changed.items():
            setattr(run, name, value)
        if changed and not run._state.adding:
            self._changes.setdefault(run.pk, {}).update(changed)

    def set_all(self, runs: QuerySet[Run], **values: Any) -> None:
        """Changes many runs in one statement."""
        self.flush()
        loaded = list(runs.filter(pk__in=self._runs).values_list("pk", flat=True))
        runs.update(**values)
        for fresh in Run.objects.filter(pk__in=loaded):
            for name in values:
                setattr(self._runs[fresh.pk], name, getattr(fresh, name))

    def add(self, run: Run) -> Run:
        self._runs[run.pk] = run
        self.insert(Run, vars(run))
        if run.due is not None:
            self.set(run, due=run.due)
        return run

    def insert(self, model: type[models.Model], row: dict[str, Any]) -> None:
        self._rows[model].append(row)

    @property
    def username(self) -> str:
        """The acting user's, a guest's address, or "" for the application."""
        return db.clean(self.by.get_username()) if self.by else ""

    @property
    def user_id(self) -> Any:
        """The acting user's, or None for the application or a guest."""
        return None if self.by is None or isinstance(self.by, Guest) else self.by.pk

    def next_seq(self) -> int:
        self.set(self.root, seq=self.root.seq + 1)
        return self.root.seq

    def log(self, run: Run, kind: str, data: dict[str, Any], *, node: str | None = None) -> None:
        """Adds an event, with the acting user if there is one."""
        payload = dumps({**data, "by": self.username} if self.by else data)
        self.log_json(run, kind, payload, node=run.node if node is None else node, attempt=run.attempt + 1)

    def log_json(self, run: Run, kind: str, payload: str, *, node: str, attempt: int, type: str = "") -> None:
        row = {"root_id": self.root.pk, "run_id": run.pk, "seq": self.next_seq(), "kind": kind, "payload": payload}
        where = {"node": node, "path": run._path(node), "attempt": attempt, "type": type}
        self.insert(Event, {**row, **where, "by_id": self.user_id, "created_at": timezone.now()})

    def after_commit(self, action: Any, *args: Any) -> None:
        transaction.on_commit(partial(action, *args), using=alias())

    def flush(self) -> None:
        statements = [db.table(Run).update(pk, values) for pk, values in self._changes.items()]
        for model, rows in self._rows.items():
            statements += db.table(model).inserts(rows)
        if statements:
            db.execute_all(statements)
        for row in self._rows.get(Run, ()):
            row["_state"].adding, row["_state"].db = False, alias()
        self._changes, self._rows = {}, defaultdict(list)

    def close(self) -> None:
        self.flush()
        for queue in self._queues:
            self.after_commit(broker.request, queue)


def lock_thread(graph: str, thread: str) -> None:
    if db.is_postgres():
        db.query("SELECT pg_advisory_xact_lock(%s)", [db.lock_key(graph, thread)])


def _lock_run(pk: UUID, thread_key: int | None = None) -> Run:
    sql, params = "SELECT {columns} FROM agentflow_run WHERE id = %s", [db.table(Run).param("id", pk)]
    if db.is_postgres():
        if thread_key is not None:  # a subquery that names no column runs first, so this keeps the lock order
            sql += " AND (SELECT pg_advisory_xact_lock(%s)) IS NOT NULL"
            params.append(thread_key)
        sql += " FOR NO KEY UPDATE"
    for run in db.fetch_runs(sql, params):
        return run
    raise Run.DoesNotExist(f"Run {pk} no longer exists.")


@contextmanager
def locked(run: Run, by: Any = None, *, patience: str = "") -> Iterator[tuple[Tree, Run]]:
    """Locks the run's thread and tree, and gives the run as it is now."""
    with db.writing():
        if patience and db.is_postgres():
            db.query("SELECT set_config('lock_timeout', %s, true)", [patience])
        tree = Tree(_lock_run(run.root_id, db.lock_key(run.graph, run.thread)), by)
        yield tree, tree.get(run.pk)
        tree.close()


def owns(claimed: Run, now: Run) -> bool:
    # The head too: a commit that lost its connection may have succeeded, and must not then be recorded as failed.
    return (claimed.token, claimed.head_id) == (now.token, now.head_id)


@contextmanager
def fenced(claimed: Run) -> Iterator[tuple[Tree, Run]]:
    """Like `locked`, for the worker that claimed the run, as long as it still owns it."""
    with ExitStack() as stack:
        with in_line(claimed.root_id) if claimed.parent_id else nullcontext():
            tree, run = patiently(lambda: stack.enter_context(locked(claimed)))
        if not owns(claimed, run):
            raise Fenced
        yield tree, run


def patiently(attempt: Callable[[], T]) -> T:
    """Outlasts the host's `lock_timeout` and `statement_timeout`, where giving up has spoilt no transaction."""
    while True:
        try:
            return attempt()
        except OperationalError as error:
            if not is_lock_wait(error) or db.connection().in_atomic_block:
                raise
        time.sleep(0.05)
