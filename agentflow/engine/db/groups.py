"""Lets a worker's threads that would queue to write share one statement, and so one wait for the disk."""

import os
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from agentflow.engine.db.connections import Loan

T = TypeVar("T")
R = TypeVar("R")


@dataclass
class _Group:
    items: list[Any] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)
    ended: threading.Event = field(default_factory=threading.Event)


class Groups:
    """Under each key, one group gathers members for as long as its first waits for its turn."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._gathering: dict[object, _Group] = {}
        self._lock = threading.Lock()

    def share(
        self, key: object, item: T, write: Callable[[list[T]], list[R]], turn: AbstractContextManager[None], loan: Loan
    ) -> R | None:
        """The item's result. If the statement fails, the first member gets its error, and the others None."""
        with self._lock:
            group = self._gathering.get(key) or self._gathering.setdefault(key, _Group())
            position = len(group.items)
            group.items.append(item)
        if position:
            loan.give_back()
            group.ended.wait()
            loan.take()
        else:
            try:
                with turn:
                    self._close(key, group)
                    group.results = write(group.items)
            finally:
                self._close(key, group)
                group.ended.set()
        return group.results[position] if group.results else None

    def _close(self, key: object, group: _Group) -> None:
        with self._lock:
            if self._gathering.get(key) is group:
                del self._gathering[key]


groups = Groups()
os.register_at_fork(after_in_child=groups.reset)
