"""The Graph class, with which a workflow is described."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import pairwise
from typing import Any, TypeVar, overload

from agentflow.errors import InvalidGraph, _suggest
from agentflow.graph import export
from agentflow.graph.budget import Budget
from agentflow.graph.functions import Function
from agentflow.graph.nodes import Exit, Node, Target, name_of
from agentflow.graph.plan import Plan
from agentflow.graph.policies import Duration, Retry, Sleep
from agentflow.graph.review import Review
from agentflow.graph.wait import Wait

F = TypeVar("F", bound=Function)
_KINDS = {"review": Review, "sleep": Sleep, "wait": Wait}
_OPTIONS = [option.name for option in fields(Node) if option.name not in ("name", "kind", "action")]


class Graph:
    """A workflow: nodes that read and update one state, and the ways between them."""

    def __init__(
        self,
        name: str,
        state: Any,
        *,
        inputs: Sequence[str] | None = None,
        version: int = 1,
        upgrade: Callable[[int, dict[str, Any]], dict[str, Any]] | None = None,
        retry: Retry | None = None,
        timeout: Duration = 300,
        on_error: Function | None = None,
        budget: Budget | None = None,
        max_steps: int = 1000,
        release: bool = True,
        release_on_error: bool = False,
        hooks: Sequence[Function] = (),
        clone_state: bool = True,
        schedule: str | Duration | None = None,
    ) -> None:
        self.name = name
        self._plan = Plan(
            name=name,
            state=state,
            inputs=inputs,
            version=version,
            upgrade=upgrade,
            retry=retry,
            timeout=timeout,
            on_error=on_error,
            budget=budget,
            max_steps=max_steps,
            release=release,
            release_on_error=release_on_error,
            hooks=tuple(hooks),
            clone_state=clone_state,
            schedule=schedule,
        )

    def __repr__(self) -> str:
        return f"<Graph {self.name}>"

    def add(self, name: str, action: "Function | Review | Sleep | Wait | Graph", **options: Any) -> None:
        """Adds a node: a function, a Review, a Sleep, a Wait or another Graph."""
        plan = self._unfrozen()
        for option in [option for option in options if option not in _OPTIONS]:
            plan.faults.append(f"Node {name!r} has the unknown option {option!r}. {_suggest(option, _OPTIONS)}")
            del options[option]
        if name in plan.nodes:
            plan.faults.append(f"The node name {name!r} is used twice. Give each node its own.")
            return
        aliases = options.pop("aliases", ())
        options["aliases"] = (aliases,) if isinstance(aliases, str) else tuple(aliases)
        limits = options.pop("limits", None) or ()
        options["limits"] = tuple(limits) if isinstance(limits, Iterable) and not isinstance(limits, str) else (limits,)
        if isinstance(action, Graph):
            plan.nodes[name] = Node(name=name, kind="subgraph", action=action._plan, **options)
        else:
            kind = next((kind for kind, of in _KINDS.items() if isinstance(action, of)), "step")
            plan.nodes[name] = Node(name=name, kind=kind, action=action, **options)

    @overload
    def step(self, function: F, /) -> F: ...
    @overload
    def step(self, /, **options: Any) -> Callable[[F], F]: ...
    def step(self, function: Any = None, /, **options: Any) -> Any:
        """A decorator that adds a function under its own name, and returns it unchanged."""

        def add(function: F) -> F:
            self.add(name_of(function), function, **options)
            return function

        return add if function is None else add(function)

    def edge(self, *chain: Target) -> None:
        """Leads each node to the next."""
        if len(chain) < 2:
            self._unfrozen().faults.append("edge() needs at least two nodes.")
        for source, target in pairwise(chain):
            self._leave("edge", source, [target])

    def route(self, source: Target, choose: Function, targets: Iterable[Target] | Mapping[Any, Target]) -> None:
        """Leads to the one of `targets` that `choose` returns."""
        self._leave("route", source, targets, choose=choose)

    def parallel(
        self, source: Target, branches: Iterable[Target], *, join: Target, choose: Function | None = None
    ) -> None:
        """Runs the branches at once, and `join` when all have reached it."""
        self._leave("parallel", source, branches, join=self._name(join), choose=choose)

    def map(
        self, source: Target, branch: Target, *, over: str, item: str, join: Target, limit: int | None = None
    ) -> None:
        """Runs the branch once for each element of the list in `over`, which it sees in `item`."""
        self._leave("map", source, [branch], join=self._name(join), over=over, item=item, limit=limit)

    def to_json(self) -> dict[str, Any]:
        """The structure, in React Flow's shape."""
        self._plan.check_depth()
        return export.to_json(self._plan)

    def to_mermaid(self) -> str:
        """The structure, as a Mermaid flowchart."""
        return export.to_mermaid(self.to_json())

    def _name(self, target: Target) -> str:
        return self._plan.name_of(target)

    def _leave(self, kind: str, source: Target, targets: Any, **details: Any) -> None:
        plan = self._unfrozen()
        if isinstance(targets, str):
            plan.faults.append(f"The {kind} from {name_of(source)!r} takes a list of nodes: write [{targets!r}].")
            targets = [targets]
        if isinstance(targets, Mapping):
            labelled = {label: self._name(target) for label, target in targets.items()}
        else:
            names = [self._name(target) for target in targets]
            labelled = dict(zip(names, names, strict=True))
            if kind == "parallel" and len(labelled) < len(names):
                plan.faults.append(f"The parallel from {name_of(source)!r} lists a branch twice.")
        way = Exit(kind=kind, source=self._name(source), targets=labelled, **details)
        if plan.exits.setdefault(way.source, way) is not way:
            plan.faults.append(f"{way.source!r} has two ways out. Keep one, or use route() or parallel().")

    def _unfrozen(self) -> Plan:
        if self._plan.frozen:
            raise InvalidGraph(f"Graph {self.name!r} is registered, so it cannot change. Call register() last.")
        return self._plan
