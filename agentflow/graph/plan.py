"""A graph as the engine sees it, and the pure decision of what runs next."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from uuid import uuid4

from agentflow.conf import setting
from agentflow.errors import InvalidGraph, InvalidState, MissingInput, _Misfit, _suggest
from agentflow.graph import review as reviews
from agentflow.graph import secret
from agentflow.graph.budget import Budget
from agentflow.graph.codec import Codec, Load
from agentflow.graph.functions import Function, evaluate, parameters
from agentflow.graph.limit import Limit
from agentflow.graph.nodes import END, START, Exit, Node, name_of
from agentflow.graph.policies import Duration, Retry, seconds
from agentflow.graph.state import State, View

# No deeper structure can be stored as JSON. MAX_DEPTH itself is left to the run, which may never take the deepest path.
_DEEPEST = 125


@dataclass(kw_only=True, eq=False)
class Plan:
    name: str
    state: Any
    inputs: Sequence[str] | None
    version: int
    upgrade: Callable[[int, dict[str, Any]], dict[str, Any]] | None
    retry: Retry | None
    timeout: Duration
    on_error: Function | None
    budget: Budget | None
    max_steps: int
    release: bool
    release_on_error: bool
    hooks: tuple[Function, ...]
    clone_state: bool
    schedule: str | Duration | None
    nodes: dict[str, Node] = field(default_factory=dict)
    exits: dict[str, Exit] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)
    required_inputs: tuple[str, ...] = ()
    """What each start must give, since the value that a thread remembers must not be acted on again."""
    frozen: bool = False
    digest: str = ""
    """Set by `register`: a hash of the structure, the state's types and the limits' terms, subgraphs included."""
    load_id: str = field(default_factory=lambda: uuid4().hex[:12])
    """Tells this import of the code from any other, which the digest cannot: it knows nothing of functions."""

    @cached_property
    def codec(self) -> Codec:
        return Codec(self.state)

    def view(self, state: State, load: Load) -> View:
        return View(self.codec, state, load, clone=self.clone_state)

    def timeout_of(self, node: Node | None) -> float:
        return seconds(self.timeout if node is None or node.timeout is None else node.timeout, "timeout")

    def name_of(self, target: Any) -> str:
        """The name of a node that is given by name or by its function."""
        if not isinstance(target, str):
            names = [node.name for node in self.nodes.values() if node.action == target]
            if len(names) == 1:
                return names[0]
        return name_of(target)

    def routes(self, review: reviews.Review) -> dict[str, str]:
        return {decision: self.name_of(target) for decision, target in (review.routes or {}).items()}

    def side_exits(self, node: Node) -> Iterator[tuple[str, str]]:
        """The ways on from a node other than its own, each a label and a node: a review's routes, and a deadline's."""
        if isinstance(node.review, reviews.Review):
            yield from self.routes(node.review).items()
        if node.kind == "wait" and node.action.on_deadline is not None:
            yield "deadline", self.name_of(node.action.on_deadline)

    @cached_property
    def waits(self) -> dict[str, tuple["Plan", Node]]:
        """Every Wait at any depth, by its path, with the graph that it is in."""
        found = {name: (self, node) for name, node in self.nodes.items() if node.kind == "wait"}
        for node in self.nodes.values():
            if node.kind == "subgraph":
                found |= {f"{node.name}/{path}": wait for path, wait in node.action.waits.items()}
        return found

    @cached_property
    def has_undo(self) -> bool:
        return any(node.action.has_undo if node.kind == "subgraph" else node.undo for node in self.nodes.values())

    @cached_property
    def secrets(self) -> frozenset[str]:
        """The names of the secret keys, at any depth."""
        below = (node.action.secrets for node in self.nodes.values() if node.kind == "subgraph")
        return frozenset(self.codec.secrets).union(*below)

    @cached_property
    def limits(self) -> list[Limit]:
        """Those of every step, at any depth."""
        nodes = self.nodes.values()
        return [limit for node in nodes for limit in (node.action.limits if node.kind == "subgraph" else node.limits)]

    def spellings(self, path: str) -> list[str]:
        """A node's path as it is today, and then under each of its and its subgraphs' former names."""
        first, _, rest = path.partition("/")
        node = self.node(first)
        tails = [f"/{tail}" for tail in node.action.spellings(rest)] if rest else [""]
        return [name + tail for name in (node.name, *node.aliases) for tail in tails]

    def find_wait(self, name: Any) -> str:
        """The path of the Wait that a sender names."""
        given = (name if isinstance(name, str) else name_of(name)).strip()
        spelt = {path: self.spellings(path) for path in self.waits}
        found = [path for path, ways in spelt.items() if given in ways]
        found = found or [path for path, ways in spelt.items() if any(way.endswith(f"/{given}") for way in ways)]
        if len(found) > 1:
            raise InvalidState(f"Several waits are named {given!r}. Give its path: {', '.join(found[:20])}.", "name")
        if not found:
            hint = _suggest(given, self.waits)
            raise InvalidState(f"Graph {self.name!r} has no Wait named {given!r:.100}. {hint}", "name")
        return found[0]

    def current_name(self, stored: str) -> str:
        """What a stored node name is called today."""
        if stored in self.nodes or stored in (START, END):
            return stored
        for node in self.nodes.values():
            if stored in node.aliases:
                return node.name
        raise _Misfit(f"Graph {self.name!r} has no node {stored!r}. Restore it, or list it in another's aliases.")

    def node(self, stored: str) -> Node:
        return self.nodes[self.current_name(stored)]

    def split(self, stored: str) -> Exit:
        way = self.exits.get(self.current_name(stored))
        if way is None or not way.splits:
            raise _Misfit(f"Graph {self.name!r} no longer splits into branches after {stored!r}.")
        return way

    def reachable(self, first: str, *, stop: str = "") -> set[str]:
        """The nodes that can follow `first`, itself included, without passing `stop`."""
        seen: set[str] = set()
        ahead = [first]
        while ahead:
            name = ahead.pop()
            if name in seen or name == stop:
                continue
            seen.add(name)
            if way := self.exits.get(name):
                ahead += [*way.targets.values(), *([way.join] if way.splits else [])]
            if node := self.nodes.get(name):
                ahead += (target for _, target in self.side_exits(node))
        return seen

    def passed_over(self, first: str, target: str) -> list[str]:
        """What a run leaves out by going from before `first` straight to `target`."""
        left_behind = self.reachable(first, stop=target) - self.reachable(target) - {first}
        on_the_way = (name for name in self.nodes if name in left_behind)
        return [first, *(name for name in on_the_way if target == END or target in self.reachable(name))]

    def branch_nodes(self, split: Exit) -> set[str]:
        """The nodes between a split and its join."""
        return {name for first in split.targets.values() for name in self.reachable(first, stop=split.join)}

    def subgraph(self, scope: str) -> "Plan":
        """The graph at a path of subgraph nodes, such as "research/fetch"."""
        plan = self
        for name in scope.split("/") if scope else ():
            node = plan.node(name)
            if node.kind != "subgraph":
                raise _Misfit(f"Node {name!r} of graph {plan.name!r} is no longer a subgraph.")
            plan = node.action
        return plan

    def check_depth(self) -> None:
        level, seen = {self}, set()
        for _ in range(_DEEPEST + 1):
            seen |= level
            level = {node.action for plan in level for node in plan.nodes.values() if node.kind == "subgraph"}
        if level and len(seen) > _DEEPEST:  # with fewer, a graph contains itself, which validation reports
            raise InvalidGraph(
                f"Graph {self.name!r} nests subgraphs more than {_DEEPEST} deep, which no value of MAX_DEPTH "
                f"(now {setting('MAX_DEPTH')}) allows. Flatten it, or repeat with a cycle of edges."
            )

    def takes(self, node: Node) -> Mapping[str, Any]:
        """What a subgraph gets, as {its key: our key or a function of our state}."""
        if node.takes is not None:
            return node.takes
        return {name: name for name in node.action.codec.keys if name in self.codec.keys}

    def gives(self, node: Node) -> Mapping[str, str]:
        """What a subgraph returns, as {its key: our key}."""
        if node.gives is not None:
            return node.gives
        return {name: name for name in node.action.codec.stored if name in self.codec.stored}

    def keys_named(self, node: Node) -> list[str]:
        """The stored keys that a step names, or that a subgraph takes."""
        names: list[str] = []
        if node.kind == "step":
            names += parameters(node.action)
        elif node.kind == "subgraph":
            for source in self.takes(node).values():
                names += parameters(source) if callable(source) else [source]
        return [name for name in dict.fromkeys(names) if name in self.codec.stored]

    def stored_keys(self, names: Any) -> list[str]:
        """The stored keys among some parameters' names, where "state" stands for all of them."""
        return [name for name in self.codec.stored if name in names or "state" in names]

    def successors(self, source: str, state: State, load: Load) -> list[str]:
        """What runs after `source`: one node, or the first of each branch. A split with no branch gives its join."""
        way = self.exits[source]
        if way.kind == "map":
            if way.over not in self.view(state, load):
                raise MissingInput(way.over)
            items = secret.opened(way.over, state.values.get(way.over, []))
            if not isinstance(items, list):
                raise InvalidState(f"The map after {source!r} needs a list in {way.over!r}.", way.over)
            return list(way.targets.values()) if items else [way.join]
        if way.choose is None:
            return list(way.targets.values())
        chosen = evaluate(way.choose, self.view(state, load))
        if way.kind == "route":
            return [self._chosen(way, chosen)]
        taken = {
            self._chosen(way, one) for one in ([chosen] if isinstance(chosen, str) or callable(chosen) else chosen)
        }
        return [name for name in way.targets.values() if name in taken] or [way.join]

    def _chosen(self, way: Exit, chosen: Any) -> str:
        for label, target in way.targets.items():
            if label == chosen or (callable(chosen) and target == self.name_of(chosen)):
                return target
        if way.choose and set(self.stored_keys(parameters(way.choose))) & set(self.codec.secrets):
            chosen = secret.MASK
        hint = _suggest(chosen, map(str, way.targets))
        raise InvalidGraph(f"The {way.kind} after {way.source!r} chose {chosen!r:.100}, which is no target. {hint}")
