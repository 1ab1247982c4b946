"""Who goes next. Pure: it decides for a worker's claim and for a limit's line alike.

A run's **turn** is one number, so that one index holds every order: its priority, then its lane, then its **share**.
The highest priority goes first. Within it lanes take turns, and within a lane shares do. A share is the runs of one
graph that have begun, those that have not, or one wide split. Share 0 is the lane's front, and goes first.
"""

import hashlib
import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from agentflow.models import Run

T = TypeVar("T")
HIGHEST_PRIORITY = 100
SHARES = 1 << 22
_PRIORITY_STEP = SHARES << 32
_NONE = 1 << 62
_REMEMBERED = 64

USUAL = "rank + CASE WHEN steps = 0 AND depth = 0 THEN 1 ELSE 0 END"
FRONT = f"rank / {SHARES} * {SHARES}"


def usual(run: Run) -> int:
    """`USUAL`, in Python."""
    return run.rank + (run.steps == 0 and run.depth == 0)


def front(run: Run) -> int:
    """`FRONT`, in Python."""
    return _floor(run.rank, SHARES)


def rank(priority: int, lane: str, graph: str) -> int:
    return (HIGHEST_PRIORITY + 1 - priority) * _PRIORITY_STEP + (_hash(lane) if lane else 0) * SHARES + _share(graph)


def rank_of_wide_split(parent: Run) -> int:
    return front(parent) + _share(str(parent.root_id))


def _share(name: str) -> int:
    """Even, and not 0. The odd one after it is for the runs that have not begun."""
    return 2 + _hash(name) % (SHARES // 2 - 1) * 2


def _hash(name: str) -> int:
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=4).digest())


def _floor(turn: int, step: int) -> int:
    return turn - turn % step


Look = Callable[[int, int], tuple[int | None, list[int]]]
"""Given a turn and a count, finds the lowest turn that anyone has, and up to that many from the given one on."""


class _Ahead:
    """The turns that runs have, read only as far as they are asked for."""

    def __init__(self, look: Look, start: int, count: int) -> None:
        self._look, self._count = look, count
        self._stretches: list[tuple[int, list[int]]] = []
        self.spent: set[int] = set()
        self._read(start)

    def _read(self, start: int) -> None:
        lowest, turns = self._look(start, self._count)
        if not self._stretches:
            self._stretches.append((0, [_NONE if lowest is None else lowest]))
        self._stretches.append((start, turns if len(turns) == self._count else [*turns, _NONE]))

    def first(self, at_least: int) -> int:
        while True:
            for start, turns in self._stretches:
                if start <= at_least <= turns[-1]:
                    if (found := turns[bisect_left(turns, at_least)]) not in self.spent:
                        return found
                    at_least = found + 1
                    break
            else:
                self._read(at_least)


@dataclass
class Rota:
    """Remembers who went last. What it has forgotten it draws by lot, so that nobody is passed over for good."""

    lanes: list[int] = field(default_factory=list)
    """The last lane of each priority, the latest last."""
    shares: list[int] = field(default_factory=list)
    """The last turn of each recent lane."""

    def serve(self, count: int, look: Look, take: Callable[[Counter[int]], list[tuple[int, T]]]) -> list[T]:
        """`take` is told how many to take of each turn, and returns what it got, each with its turn."""
        ahead, served = _Ahead(look, self.lanes[-1] if self.lanes else 1, 2 * count + 2), list[T]()
        while dealt := Counter(turn for _ in range(count - len(served)) if (turn := self._deal(ahead))):
            taken = take(dealt)
            ahead.spent.update(dealt - Counter(turn for turn, _ in taken))
            served += [one for _, one in taken]
        return served

    def _deal(self, ahead: _Ahead) -> int | None:
        if (top := ahead.first(1)) == _NONE:
            return None
        level = _floor(top, _PRIORITY_STEP)
        turn, self.lanes = _next_in(range(level, level + _PRIORITY_STEP), SHARES, top, self.lanes, ahead)
        lane = _floor(turn, SHARES)
        if turn != lane and ahead.first(turn + 1) < lane + SHARES:
            turn, self.shares = _next_in(range(lane, lane + SHARES), 1, turn, self.shares, ahead)
        return turn


def _next_in(span: range, step: int, lowest: int, lasts: list[int], ahead: _Ahead) -> tuple[int, list[int]]:
    """The turn that follows the last one served in this span, going round; and what to remember."""
    last = next((one for one in lasts if one in span), None) or random.randrange(span.start, span.stop, step)
    turn = ahead.first(last + step)
    turn = turn if turn in span else lowest
    return turn, [*[one for one in lasts if one not in span][1 - _REMEMBERED :], _floor(turn, step)]
