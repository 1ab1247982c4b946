"""The one door through which the host's functions are called, so that a worker can time them."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

timer: ContextVar[Callable[[Any], AbstractContextManager[None]] | None] = ContextVar("agentflow_timer", default=None)
"""Surrounds each call. It is given the function, or words for it."""


def call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return call_as(function, function, *args, **kwargs)


def call_as(what: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (timed := timer.get()) is None:
        return function(*args, **kwargs)
    with timed(what):
        return function(*args, **kwargs)
