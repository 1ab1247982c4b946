"""Counts what the database reads, which unlike a time is the same on a busy machine."""

from django.db import connection

_READ = """SELECT SUM(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
WHERE relname LIKE 'agentflow%' AND relkind IN ('r', 'i')"""
_INSTRUCTIONS = 20  # about what SQLite spends on a row


def rows_read(action):
    """Rows and index entries of our tables on PostgreSQL, and an estimate on SQLite. Call it inside a transaction."""
    if connection.vendor == "postgresql":
        with connection.cursor() as cursor:
            cursor.execute("SET LOCAL max_parallel_workers_per_gather = 0")  # their reads are counted elsewhere
            [before] = cursor.execute(_READ).fetchone()
            action()
            return int(cursor.execute(_READ).fetchone()[0] - before)
    ticks = []
    connection.connection.set_progress_handler(lambda: ticks.append(None), _INSTRUCTIONS)
    try:
        action()
    finally:
        connection.connection.set_progress_handler(None, 0)
    return len(ticks)


def pages_read(action):
    """Pages of our tables and indexes on PostgreSQL. Call it inside a transaction."""
    count = _READ.replace("tuples_returned", "blocks_fetched")
    with connection.cursor() as cursor:
        [before] = cursor.execute(count).fetchone()
        action()
        return int(cursor.execute(count).fetchone()[0] - before)
