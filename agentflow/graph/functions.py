"""Functions of state: they take their arguments by name from the state."""

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from django.db import DatabaseError

from agentflow.errors import AgentflowError, InvalidState, MissingInput
from agentflow.graph import host
from agentflow.graph.codec import RESERVED

Function = Callable[..., Any]
_PLACEHOLDER = re.compile(r"\{\{|\}\}|\{(\w+)(?::([^{}]*))?\}")


def signature(function: Function) -> inspect.Signature:
    """Leaves deferred annotations unevaluated, since they may name a type that is not defined yet."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.STRING)
    return inspect.signature(function)


@lru_cache(maxsize=4096)
def _cached_parameters(function: Function) -> dict[str, bool]:
    return {
        name: parameter.default is parameter.empty
        for name, parameter in signature(function).parameters.items()
        if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    }


def parameters(function: Function) -> dict[str, bool]:
    """Each parameter's name, and whether it is required."""
    read = _cached_parameters if type(function).__hash__ is not None else _cached_parameters.__wrapped__
    return read(function)


def required(function: Function) -> list[str]:
    return [name for name, is_required in parameters(function).items() if is_required]


def arguments(function: Function, state: Mapping[str, Any], ctx: object = None) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, is_required in parameters(function).items():
        if name in RESERVED:
            found[name] = state if name == "state" else ctx
        elif name in state:
            found[name] = state[name]
        elif is_required:
            raise MissingInput(name)
    return found


def evaluate(option: Any, state: Mapping[str, Any]) -> Any:
    """The value of an option that is either a constant or a function of state. A visit's view brings a `ctx`."""
    return host.call(option, **arguments(option, state, getattr(state, "ctx", None))) if callable(option) else option


@contextmanager
def on_callers_values(what: str, expected: tuple[type[Exception], ...] = ()) -> Iterator[None]:
    """Surrounds the graph's own code inside a verb, where an error means that the values are refused."""
    try:
        yield
    except Exception as error:
        if isinstance(error, (AgentflowError, DatabaseError, *expected)):
            raise
        raise InvalidState(f"{what} raised {type(error).__name__} on these values. Try others.") from error


def render(text: Any, state: Mapping[str, Any]) -> str:
    """Fills in `{key}` placeholders. They cannot reach attributes, and a value's own braces stay as they are."""
    if callable(text):
        return str(evaluate(text, state))

    def fill(found: re.Match[str]) -> str:
        if found[1] is None:
            return found[0][0]
        if found[1] not in state:
            return "…"
        return format(state[found[1]], found[2] or "")

    return _PLACEHOLDER.sub(fill, str(text))


def placeholders(text: Any) -> list[str]:
    """The names between braces, also those that are not plain keys."""
    return [name.partition(":")[0] for name in re.findall(r"\{\{|\}\}|\{([^{}]*)\}", str(text)) if name]


def is_async(function: Function) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
