"""The model that a test has put in place of every agent's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_models: list[Any] = []
"""Not a context variable, since a live server's threads must see it too."""


@contextmanager
def override_model(model: Any) -> Iterator[None]:
    """Replaces the model of every agent, skill and retriever in this process."""
    if model is None:
        raise TypeError('override_model takes a pydantic-ai model or "provider:name", not None.')
    _models.append(model)
    try:
        yield
    finally:
        _models.pop()


def overriding_model() -> Any:
    """None outside `override_model`."""
    return _models[-1] if _models else None
