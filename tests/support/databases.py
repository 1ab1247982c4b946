"""Empty databases that belong to one test run alone."""

import os
import tempfile
import uuid
from contextlib import contextmanager

VENDORS = {"sqlite": "sqlite", "postgres": "postgres", "pgbouncer": "postgres"}


def chosen_setup():
    setup = os.environ.get("TEST_DB", "sqlite")
    if setup not in VENDORS:
        raise ValueError(f"TEST_DB is {setup!r}. Set it to sqlite, postgres or pgbouncer.")
    return setup


def chosen_vendor():
    return VENDORS[chosen_setup()]


def given_server_url():
    """DATABASE_URL, when it names a PostgreSQL server."""
    url = os.environ.get("DATABASE_URL", "").strip()
    return url if url.startswith("postgres") else None


@contextmanager
def sqlite_database():
    """Yields the URL of a new SQLite file."""
    with tempfile.TemporaryDirectory(prefix="agentflow-sqlite-") as folder:
        yield f"sqlite:///{folder}/test.sqlite3"


@contextmanager
def postgres_database(server_url):
    """Yields the URL of a new database on that server. The database that `server_url` names is left untouched."""
    name = f"test_agentflow_{uuid.uuid4().hex}"
    address, mark, query = server_url.partition("?")
    scheme, _, rest = address.partition("://")
    _execute(server_url, f"CREATE DATABASE {name}")
    try:
        yield f"{scheme}://{rest.partition('/')[0]}/{name}{mark}{query}"
    finally:
        _execute(server_url, f"DROP DATABASE {name} WITH (FORCE)")


def _execute(url, statement):
    import psycopg

    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(statement)
