"""Tells which branches of a family of forks work on the same item of a map."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from uuid import UUID

from agentflow.errors import _Misfit
from agentflow.graph.codec import dumps
from agentflow.graph.registry import find_plan
from agentflow.models import lineage

Item = tuple[tuple[str, int], ...]
"""For each map that a run is in, outermost first: its item's JSON, and how many equal items precede it."""
_CHANGED = ("", 0)
"""A fork may reorder, add or correct items. Those that some list lacks cannot be told apart, and count as one."""


def identify(runs: Mapping[UUID, Any]) -> dict[UUID, Item]:
    """For every run of one family."""
    lists = _lists({run.origin: run for run in runs.values() if run.role == "map"})
    levels = defaultdict(list)
    for run in runs.values():
        levels[run.depth].append(run)
    items: dict[UUID, Item] = {}
    for depth in sorted(levels):
        maps = defaultdict(list)
        for run in levels[depth]:
            items[run.pk] = items.get(run.parent, ())
            if run.role == "map":
                maps[items[run.pk], run.scope, _current_name(run)].append(run)
        for branches in maps.values():
            names = _names({run.origin: lists[run.origin] for run in branches})
            for run in branches:
                items[run.pk] += (names.get((run.origin, run.position), _CHANGED),)
    return items


def _names(lists: dict[UUID, list[str]]) -> dict[tuple[UUID, int], tuple[str, int]]:
    """By split and position, for the items that all these lists of one map share."""
    common = set.intersection(*(set(Counter(values).items()) for values in lists.values()))
    shared, names = {value for value, _times in common}, {}
    for origin, values in lists.items():
        seen = Counter[str]()
        for position, value in enumerate(values):
            if value in shared:
                names[origin, position] = value, seen[value]
                seen[value] += 1
    return names


def _lists(splits: dict[UUID, Any]) -> dict[UUID, list[str]]:
    """What each split went over. Empty where that is secret, erased or no longer in the code."""
    ways = lineage.lines(splits, lineage.AT_SNAPSHOT) if splits else {}
    lists: dict[UUID, list[str]] = {}
    for origin, run in splits.items():
        values = None
        with suppress(_Misfit):
            if plan := find_plan(run.graph, run.scope):
                values = lineage.replay(ways[origin], {}).get(plan.split(run.split).over)
        lists[origin] = [dumps(value) for value in values] if isinstance(values, list) else []
    return lists


def _current_name(run: Any) -> str:
    with suppress(_Misfit):
        if plan := find_plan(run.graph, run.scope):
            return plan.current_name(run.split)
    return str(run.split)
