"""Finds where a run that lacks a state key is bound to fail. Whatever is in doubt counts as harmless."""

from agentflow.graph.annotations import append
from agentflow.graph.functions import parameters, signature
from agentflow.graph.nodes import START, Exit, Node
from agentflow.graph.plan import Plan
from agentflow.graph.review import functions


class Lack:
    """The want of one key in one graph. Its answers name what will need the key, and are "" if nothing must."""

    def __init__(self, plan: Plan, key: str) -> None:
        self._plan, self._key = plan, key
        self._bound: dict[str, str] = {}
        splits = [way for way in plan.exits.values() if way.splits]
        self._joins = {(name, way.join) for way in splits for name in plan.branch_nodes(way)}
        self._is_never_absent = plan.codec.keys[key].reducer is append
        known = -1
        while known < len(self._bound):
            known = len(self._bound)
            for node in reversed(plan.nodes.values()):
                if node.name not in self._bound and (needy := self._through(node)):
                    self._bound[node.name] = needy

    def entering(self, name: str) -> str:
        return "" if self._is_never_absent else self._bound.get(name, "")

    def after(self, source: str) -> str:
        way = self._plan.exits[source]
        if self._is_never_absent:
            return ""
        if way.over == self._key or (way.choose and parameters(way.choose).get(self._key)):
            return f"the {way.kind} after {'START' if source == START else repr(source)}"
        ahead = [self._going(source, target) for target in way.targets.values()]
        if not way.splits:
            return ahead[0] if all(ahead) else ""
        is_certain = way.kind == "parallel" and way.choose is None
        return next(filter(None, ahead if is_certain else ()), "") or self.joining(way)

    def joining(self, split: Exit) -> str:
        branches = (self._plan.nodes[name] for name in self._plan.branch_nodes(split))
        return "" if any(map(self.could_set, branches)) else self._going(split.source, split.join)

    def could_set(self, node: Node) -> bool:
        if self._asks_for(node):
            return True
        if node.kind == "subgraph":
            return self._key in self._plan.gives(node).values()
        if node.kind != "step":
            return node.kind == "wait" and node.action.into == self._key
        # A step that sees the key, or has ctx, can stop and have a person supply it.
        may_ask = not {self._key, "state", "ctx"}.isdisjoint(parameters(node.action))
        return may_ask or self._recovers(node) or signature(node.action).return_annotation not in (None, "None")

    def _going(self, source: str, target: str) -> str:
        """A branch is followed only up to its join, where its siblings' updates arrive."""
        return "" if (source, target) in self._joins else self.entering(target)

    def _through(self, node: Node) -> str:
        if self._asks_for(node):
            return ""
        ahead = [self._needed_by(node) or ("" if self.could_set(node) else self.after(node.name))]
        if node.review and node.review.when is None:  # a reviewer is free to take any route
            ahead += (self._going(node.name, target) for target in self._plan.routes(node.review).values())
        return next(filter(None, ahead), "")

    def _needed_by(self, node: Node) -> str:
        if node.kind == "subgraph":
            taken = [inner for inner, source in self._plan.takes(node).items() if source == self._key]
            needy = next(filter(None, (type(self)(node.action, inner).after(START) for inner in taken)), "")
            return needy and f"{needy} in {node.name!r}"
        is_strict = node.kind == "step" and not node.optional and not self._recovers(node)
        return f"step {node.name!r}" if is_strict and parameters(node.action).get(self._key) else ""

    def _asks_for(self, node: Node) -> bool:
        return bool(node.review) and self._key in (*node.review.edit, node.review.into)

    def _recovers(self, node: Node) -> bool:
        """`on_error` and hooks can return an update in the step's place."""
        return bool(node.on_error or self._plan.on_error or self._plan.hooks)


class _Unfilled(Lack):
    """The want of an input. It is the starter's to give, so a step that does not look at it is not counted on."""

    def could_set(self, node: Node) -> bool:
        if node.kind == "step" and not self._asks_for(node):
            return not {self._key, "state"}.isdisjoint(parameters(node.action))
        return super().could_set(node)

    def _through(self, node: Node) -> str:
        """A review's functions run before it can ask for anything. Only its `check` comes after."""
        early = [one for one in functions(node.review) if one is not node.review.check] if node.review else []
        is_needed = any(parameters(function).get(self._key) for function in early)
        return f"the review at {node.name!r}" if is_needed else super()._through(node)

    def _recovers(self, node: Node) -> bool:
        return False


def needs_at_start(plan: Plan) -> list[str]:
    """The inputs that a run needs whichever way it goes."""
    return [key for key in plan.inputs or () if key in plan.required_inputs or _Unfilled(plan, key).after(START)]
