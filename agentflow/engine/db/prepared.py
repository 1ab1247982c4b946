"""Lets psycopg prepare the statements that move runs, since PostgreSQL takes longer to plan them than to run them."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

_is_wanted: ContextVar[bool] = ContextVar("agentflow_prepares", default=False)
_AFTER_USES, _REPLAN_EVERY = 3, 500
_uses: WeakKeyDictionary[Any, Iterator[int] | None] = WeakKeyDictionary()


@contextmanager
def wanted(value: bool = True) -> Iterator[None]:
    token = _is_wanted.set(value)
    try:
        yield
    finally:
        _is_wanted.reset(token)


def is_direct(current: Any) -> bool:
    """Whether this is psycopg 3 with a session of its own. A pooler gives a process id that is not the server's."""
    current.ensure_connection()
    raw, options = current.connection, current.settings_dict
    if not hasattr(raw, "pgconn") or options.get("DISABLE_SERVER_SIDE_CURSORS"):
        return False
    if raw not in _uses:
        with current.cursor() as asking:
            asking.execute("SELECT pg_backend_pid()")
            _uses[raw] = count(1) if asking.fetchone()[0] == raw.info.backend_pid else None
    return _uses[raw] is not None


@contextmanager
def cursor(current: Any) -> Iterator[Any]:
    """Django's own cursors bind values in the client, and so are never prepared."""
    if not (_is_wanted.get() and is_direct(current)):
        with current.cursor() as plain:
            yield plain
        return
    from psycopg import Cursor

    raw = current.connection
    threshold, raw.prepare_threshold = raw.prepare_threshold, _AFTER_USES
    try:
        with current.wrap_database_errors, current._prepare_cursor(Cursor(raw)) as binding:
            if (uses := _uses[raw]) and next(uses) % _REPLAN_EVERY == 0:
                binding.execute("DISCARD PLANS")  # one that was made for a small table may read all of a large one
            yield binding
    finally:
        raw.prepare_threshold = threshold
