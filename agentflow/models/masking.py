"""Stored values as a reader gets them: each secret opened, or masked."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from agentflow.errors import UnreadableSecret
from agentflow.graph import secret
from agentflow.graph.registry import find_plan


def for_reader(graph: str, values: Mapping[str, Any], may_see: Callable[[], bool] = bool) -> dict[str, Any]:
    """`may_see` is asked only if there is a secret."""
    if not (secrets := {name: values[name] for name in secrets_among(graph, values)}):
        return dict(values)
    return {**values, **(opened(secrets) if may_see() else dict.fromkeys(secrets, secret.MASK))}


def secrets_among(graph: str, values: Mapping[str, Any]) -> list[str]:
    """What was stored as a secret stays one, and so does what was stored before its key became one."""
    declared = plan.secrets if (plan := find_plan(graph)) else ()
    return [name for name, plain in values.items() if name in declared or secret.is_sealed(plain)]


def opened(values: Mapping[str, Any]) -> dict[str, Any]:
    """What cannot be opened is masked, so that the pages of a blocked run still load."""
    found = dict.fromkeys(values, secret.MASK)
    for name, plain in values.items():
        with suppress(UnreadableSecret):
            found[name] = secret.opened(name, plain)
    return found
