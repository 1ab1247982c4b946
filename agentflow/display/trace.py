"""Finds a run's way through its graph's `to_json()`."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from agentflow.display.svg import Marks
from agentflow.graph.nodes import END, START

_URGENCY = ("cancelled", "rejected", "queued", "waiting", "blocked", "failed", "running")


class Move(NamedTuple):
    """Checkpoints that are alike. `left` is the node whose way out they chose, if they chose one."""

    kind: str
    node: str
    path: str
    left: str
    following: list[str]
    times: int


class Atlas:
    """A graph and its subgraphs, by path."""

    def __init__(self, structure: Mapping[str, Any]) -> None:
        self.structure = structure
        self._types: dict[str, str] = {}
        self._renamed: dict[str, str] = {}
        self.has_waits = self.has_undos = False
        self._read(structure, "")

    def _read(self, structure: Mapping[str, Any], scope: str) -> None:
        for node in structure["nodes"]:
            self._types[scope + node["id"]] = node["type"]
            self.has_waits |= node["type"] == "wait"
            self.has_undos |= "undo" in node["data"]
            self._renamed |= {scope + alias: scope + node["id"] for alias in node["data"].get("aliases", ())}
        for name, inner in structure["subgraphs"].items():
            self._read(inner, f"{scope}{name}/")

    def path(self, scope: str, node: str = "") -> str:
        """Where a stored place is in this drawing, in which nodes may have new names."""
        path = ""
        for name in filter(None, (*scope.split("/"), node)):
            path = f"{path}/{name}" if path else name
            path = self._renamed.get(path, path)
        return path

    def is_wait(self, path: str) -> bool:
        return self._types.get(self.path(path)) == "wait"

    def is_review(self, path: str) -> bool:
        return self._types.get(self.path(path)) == "review"

    def marks(self, moves: Iterable[Move], places: Iterable[tuple[str, str, str]], *, completed: bool) -> Marks:
        """`places` has the scope, node and status of each run that has stopped or is working at a node."""
        visits: Counter[str] = Counter({END: 1} if completed else {})
        undone: Counter[str] = Counter()
        chosen = set()
        for move in moves:
            if move.kind == "undo":
                undone[self.path(move.path)] += move.times
                continue
            scope = move.path.removesuffix(move.node).rstrip("/")
            here, source = self.path(scope, move.node), move.left or move.node
            if move.node and (move.kind != "review" or self._types.get(here) == "review"):
                visits[here] += move.times
            if move.kind == "join" and move.node:
                visits[self.path(here, END)] = 1
            if source == START:
                visits[self.path(scope, START)] = 1
            if source:
                chosen |= {(self.path(scope, source), self.path(scope, one)) for one in move.following or [END]}
        active = {}
        for scope, node, status in sorted(places, key=lambda place: _URGENCY.index(place[2])):
            active[self.path(scope, node)] = status
        marks = Marks(dict(visits), set(), active, undone=dict(undone))
        # A way that an edit or a fork chose again was never walked.
        marks.taken.update(ends for ends in chosen if marks.reached(ends[1]))
        return marks
