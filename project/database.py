"""Turns a database URL into the settings that agentflow's workers want."""

from importlib.util import find_spec
from typing import Any

from django.core.exceptions import ImproperlyConfigured

KEEP_CONNECTIONS = {"CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True}
POOLED = "pgbouncer=true"


def database_from_url(url: str) -> dict[str, Any]:
    """A DATABASES entry for `sqlite:///PATH` or `postgresql://USER:PASSWORD@HOST:PORT/NAME`.

    `?pgbouncer=true` says that the address is a pool in transaction mode, where a cursor cannot outlive a transaction.
    """
    if url.startswith("sqlite:///"):
        return _sqlite(url.removeprefix("sqlite:///"))
    if url.startswith(("postgres://", "postgresql://")):
        return _postgresql(url)
    raise ImproperlyConfigured("DATABASE_URL must start with postgresql:// or sqlite:///.")


def _sqlite(path: str) -> dict[str, Any]:
    options = {"init_command": "PRAGMA journal_mode=WAL", "transaction_mode": "IMMEDIATE", "timeout": 30}
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": path, "OPTIONS": options, **KEEP_CONNECTIONS}


def _postgresql(url: str) -> dict[str, Any]:
    if not find_spec("psycopg"):
        raise ImproperlyConfigured('DATABASE_URL names PostgreSQL, which needs: pip install ".[postgres]"')
    from psycopg.conninfo import conninfo_to_dict

    url, _, query = url.partition("?")
    parameters = [one for one in query.split("&") if one != POOLED]
    pooled = {"DISABLE_SERVER_SIDE_CURSORS": True} if POOLED in query.split("&") else {}
    options = conninfo_to_dict(f"{url}?{'&'.join(parameters)}")
    names = {"NAME": "dbname", "USER": "user", "PASSWORD": "password", "HOST": "host", "PORT": "port"}
    address = {setting: options.pop(parameter, "") for setting, parameter in names.items()}
    return {"ENGINE": "django.db.backends.postgresql", **address, "OPTIONS": options, **pooled, **KEEP_CONNECTIONS}
