"""The `llm` extra is imported when it is first needed: the core runs without it, and it takes seconds to load."""

from collections.abc import Iterator
from contextlib import contextmanager

from django.core.exceptions import ImproperlyConfigured


@contextmanager
def needs_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImproperlyConfigured(
            f'Agents need the package {error.name}. Install it with: pip install "django-agentflow[llm]"'
        ) from error
