"""Connections and SQL. It knows nothing of graphs."""

from agentflow.engine.db.sql import (
    Statement,
    assignments,
    briefly,
    clean,
    connection,
    execute_all,
    fetch_runs,
    is_postgres,
    lock_key,
    query,
    quoted,
    table,
    writing,
)

__all__ = [
    "Statement",
    "assignments",
    "briefly",
    "clean",
    "connection",
    "execute_all",
    "fetch_runs",
    "is_postgres",
    "lock_key",
    "query",
    "quoted",
    "table",
    "writing",
]
