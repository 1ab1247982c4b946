"""Lends database connections to threads, so that their number follows the work and not the threads."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from django.db import Error, connections

from agentflow.engine.db.sessions import Sessions
from agentflow.models.base import alias

T = TypeVar("T")
_PERMITS, _SIDE_THREADS, _WAITERS = 4, 4, 3
_TRUSTED_FOR, _KEPT_FOR = 1.0, 60.0
_PLENTY, _SLOW_AFTER, _PATIENCE = 6, 0.01, 0.2


class Pool:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.keeps = False
        """Only a worker keeps idle connections. Elsewhere they would outlive the request or the test."""
        self.permits = threading.Semaphore(_PERMITS)
        self.side = ThreadPoolExecutor(_SIDE_THREADS, thread_name_prefix="agentflow-side")
        self._idle: list[tuple[float, Any]] = []
        self._loans: set[Loan] = set()
        self._waiting: dict[Loan, Future[Any]] = {}
        self._lines: WeakValueDictionary[object, threading.Semaphore] = WeakValueDictionary()
        self._lock = threading.Lock()

    def line(self, lock: object, size: int = _WAITERS) -> threading.Semaphore:
        """Admits the threads that may wait for one lock in the database at once."""
        with self._lock:
            if (line := self._lines.get((lock, size))) is None:
                line = self._lines[lock, size] = threading.Semaphore(size)
            return line

    def take(self, loan: "Loan") -> Any:
        while found := self._next_free(loan):
            since, idle = found
            if time.monotonic() - since < _TRUSTED_FOR or idle.is_usable():
                return idle
            close(idle)
        fresh = connections.create_connection(alias())
        fresh.inc_thread_sharing()
        return fresh

    def _next_free(self, loan: "Loan") -> tuple[float, Any] | None:
        """None if it should open one. While plenty are lent for quick work, it first waits for one of those.

        Such threads only take turns at the interpreter, so more connections would get no more done.
        """
        handed: Future[Any] = Future()
        until = time.monotonic() + _PATIENCE
        while True:
            with self._lock:
                if handed.done():
                    return time.monotonic(), handed.result()
                may_wait = self.keeps and not self._idle and time.monotonic() < until
                if not may_wait or sum(one.busy_for() < _SLOW_AFTER for one in self._loans) < _PLENTY:
                    self._waiting.pop(loan, None)
                    self._loans.add(loan)
                    return self._idle.pop() if self._idle else None
                self._waiting[loan] = handed
            wait([handed], _SLOW_AFTER)

    def put(self, loan: "Loan", used: Any) -> None:
        with self._lock:
            self._loans.discard(loan)
        if used.connection is None:
            return
        if used.in_atomic_block or not used.autocommit or (used.errors_occurred and not used.is_usable()):
            close(used)
            self.trim(0)  # if the server went away, the others are dead too
        elif self.keeps:
            used.errors_occurred = False
            used.queries_log.clear()
            with self._lock:
                if first := next(iter(self._waiting), None):  # or the thread that gave it back would take it again
                    self._loans.add(first)
                    self._waiting.pop(first).set_result(used)
                else:
                    self._idle.append((time.monotonic(), used))
        else:
            close(used)

    def trim(self, age: float = _KEPT_FOR) -> None:
        with self._lock:
            oldest = time.monotonic() - age
            stale = [idle for since, idle in self._idle if since <= oldest]
            self._idle = self._idle[len(stale) :]
        for idle in stale:
            close(idle)


pool = Pool()
os.register_at_fork(after_in_child=pool.reset)


def close(connection: Any) -> None:
    with suppress(Error):
        connection.close()


class Loan:
    """A thread's use of a lent connection. The engine's own work also takes one of a few permits."""

    def __init__(self, sessions: Sessions | None = None, busy_for: Callable[[], float] = float) -> None:
        """`busy_for` gives the seconds that the thread has been in its present call of the host's code."""
        self._sessions, self.busy_for = sessions, busy_for
        self._connection: Any = None
        self._permits: list[bool] = []  # a list, since popping it is safe from any thread

    def take(self, *, permit: bool = True) -> None:
        if self._connection is None:
            if permit:
                self._permits.append(pool.permits.acquire())
            connections[alias()] = self._connection = pool.take(self)
            if self._sessions:
                self._sessions.add(self._connection)

    @property
    def is_taken(self) -> bool:
        return self._connection is not None

    def drop_permit(self) -> None:
        """For work that keeps its connection for long. The keeper calls it too, so that nothing can hog one."""
        with suppress(IndexError):
            self._permits.pop()
            pool.permits.release()

    def give_back(self) -> None:
        if self._connection is not None:
            used, self._connection = self._connection, None
            del connections[alias()]
            if self._sessions:
                self._sessions.remove(used)
                if self._sessions.has_ended(used):
                    close(used)
            pool.put(self, used)
        self.drop_permit()


current_loan: ContextVar[Loan | None] = ContextVar("agentflow_loan", default=None)


@contextmanager
def in_line(tree: object, size: int = _WAITERS) -> Iterator[None]:
    """Surrounds a worker's wait for a tree's lock. Only a few threads wait in the database, on a connection."""
    loan = current_loan.get()
    if loan is None or not loan.is_taken or connections[alias()].in_atomic_block:
        yield
        return
    line = pool.line(tree, size)
    if not line.acquire(blocking=False):
        loan.give_back()
        line.acquire()
    try:
        loan.take()
        yield
    finally:
        line.release()


@contextmanager
def borrowed() -> Iterator[None]:
    """A lent connection, for a thread that moves no run."""
    loan, own = Loan(), [one for one in connections.all(initialized_only=True) if one.alias == alias()]
    loan.take(permit=False)
    try:
        yield
    finally:
        loan.give_back()
        for one in own:
            connections[one.alias] = one


def aside(function: Callable[[], T]) -> Future[T]:
    """Calls a function on another thread and connection, outside the caller's transaction."""

    def call() -> T:
        with borrowed():
            return function()

    return pool.side.submit(call)
