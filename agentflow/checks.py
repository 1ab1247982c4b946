"""System checks for the host's settings. docs/reference/checks.md explains each one."""

import re
import sqlite3
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from django.apps import apps
from django.conf import settings
from django.core import checks
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.urls import NoReverseMatch, Resolver404, get_script_prefix, resolve, reverse

from agentflow.conf import setting
from agentflow.conf_checks import MAKE_A_KEY, check_settings
from agentflow.graph.registry import GRAPHS

_Messages = Iterator[checks.CheckMessage]

_BROKERS = ("orm", "django_redis", "broker_class", "iron_mq", "mongo")
_BROKERS_WITH_DEFAULTS = ("redis", "sqs")
_OLDEST_SQLITE = (3, 35)  # the first with RETURNING
_SETS_WAL = re.compile(r"""journal_mode\s*[=(]\s*['"]?wal\b""", re.IGNORECASE)


@checks.register("agentflow")
def check_host(**_: Any) -> list[checks.CheckMessage]:
    """Reads settings alone, since every command runs it, even where no database can be reached."""
    return [
        *_check_apps(),
        *_check_cluster(getattr(settings, "Q_CLUSTER", {})),
        *_check_database(_our_connection()),
        *check_settings(getattr(settings, "AGENTFLOW", {})),
    ]


@checks.register(checks.Tags.database)
def check_server(*, databases: Collection[str] | None = None, **_: Any) -> list[checks.CheckMessage]:
    """Django names `databases` for `migrate` and `check --database`."""
    connection = _our_connection()
    if connection.vendor != "postgresql" or connection.alias not in (databases or ()):
        return []
    with connection.cursor() as cursor:
        cursor.execute("SHOW default_transaction_isolation")
        if cursor.fetchone() == ("read committed",):
            return []
    return [_wrong_isolation(connection, "Set default_transaction_isolation to 'read committed' for this database.")]


@checks.register("agentflow")
def check_schedules(**_: Any) -> list[checks.CheckMessage]:
    level = plans = {graph._plan for graph in GRAPHS.values()}
    while level := {node.action for plan in level for node in plan.nodes.values() if node.kind == "subgraph"} - plans:
        plans = plans | level
    return [
        checks.Warning(
            f"The subgraph {name!r} has a schedule, which never ticks.",
            hint="Register that graph too, or move the schedule to the graph that holds it.",
            id="agentflow.W006",
        )
        for name in sorted({plan.name for plan in plans if plan.schedule is not None} - GRAPHS.keys())
    ]


@checks.register("agentflow")
def check_secrets(**_: Any) -> list[checks.CheckMessage]:
    """Not an error, which would stop the workers of every other graph too."""
    names = sorted(name for name, graph in GRAPHS.items() if graph._plan.secrets)
    if not names or not isinstance(getattr(settings, "AGENTFLOW", {}), Mapping) or setting("KEYS"):
        return []
    return [
        checks.Warning(
            f"AGENTFLOW['KEYS'] is empty, so graphs with a Secret cannot start or go on: {', '.join(names)}.",
            hint=f"Install django-agentflow[secrets], and list a key there. {MAKE_A_KEY}",
            id="agentflow.W007",
        )
    ]


@checks.register("agentflow", checks.Tags.urls)
def check_urls(**_: Any) -> list[checks.CheckMessage]:
    if not getattr(settings, "ROOT_URLCONF", None):
        return []
    for name in ("agentflow:inbox", "agentflow:api-runs"):
        try:
            address = unquote("/" + reverse(name).removeprefix(get_script_prefix()))
            found = resolve(address)
        except (NoReverseMatch, Resolver404):  # not included, or under a prefix that takes arguments
            continue
        if "agentflow" not in found.app_names:
            message = f"{address} never reaches agentflow.urls, because the earlier pattern '{found.route}' matches it."
            hint = "Move include('agentflow.urls') above that pattern in urlpatterns."
            return [checks.Warning(message, hint=hint, id="agentflow.W005")]
    return []


def _our_connection() -> BaseDatabaseWrapper:
    return connections[router.db_for_write(apps.get_model("agentflow", "Run"))]


def _check_apps() -> _Messages:
    for app in ("django_q", "rest_framework"):
        if not apps.is_installed(app):
            yield checks.Error(
                f"agentflow needs the app {app!r}.", hint=f"Add {app!r} to INSTALLED_APPS.", id="agentflow.E001"
            )


def _check_cluster(cluster: Mapping[str, Any]) -> _Messages:
    if not any(map(cluster.get, _BROKERS)) and all(cluster.get(key) is None for key in _BROKERS_WITH_DEFAULTS):
        yield checks.Error(
            "Q_CLUSTER names no broker, so django-q2 would try Redis on localhost.",
            hint="Add 'orm': 'default' to Q_CLUSTER to queue through the database, or a 'redis' entry.",
            id="agentflow.E002",
        )
    if cluster.get("sync"):
        yield checks.Warning(
            "Q_CLUSTER has sync=True, so no worker takes up retries, timers or crashed runs.",
            hint="Remove 'sync'. To run without workers, call runs.invoke(), or agentflow.testing.drain() in tests.",
            id="agentflow.W001",
        )
    # Any alias counts: a step's own queries would be mixed up just as ours would.
    for alias, database in connections.settings.items():
        if database["OPTIONS"].get("pool"):
            yield checks.Error(
                f"The database {alias!r} has a connection pool. qcluster's workers would share its connections, "
                "and one could receive another's results.",
                hint="Remove OPTIONS['pool'] and set CONN_MAX_AGE. A web server with settings of its own may keep "
                "the pool and silence this check.",
                id="agentflow.E003",
            )
        elif alias == cluster.get("orm") and database["CONN_MAX_AGE"] == 0:
            yield checks.Warning(
                f"The ORM broker's database {alias!r} has CONN_MAX_AGE=0, so every poll opens a new connection.",
                hint=f"Set CONN_MAX_AGE to 600 and CONN_HEALTH_CHECKS to True in DATABASES[{alias!r}].",
                id="agentflow.W002",
            )


def _check_database(connection: BaseDatabaseWrapper) -> _Messages:
    if connection.vendor == "sqlite":
        yield from _check_sqlite(connection)
    elif connection.vendor == "postgresql":
        yield from _check_isolation(connection)
    else:
        yield checks.Error(
            f"agentflow's database {connection.alias!r} is {connection.display_name}, which it does not support.",
            hint="Use PostgreSQL or SQLite.",
            id="agentflow.E004",
        )
    if not connection.settings_dict["AUTOCOMMIT"]:
        yield checks.Error(
            f"agentflow's database {connection.alias!r} has AUTOCOMMIT=False, so its steps would never commit.",
            hint=f"Remove AUTOCOMMIT from DATABASES[{connection.alias!r}].",
            id="agentflow.E007",
        )


def _check_isolation(connection: BaseDatabaseWrapper) -> _Messages:
    from django.db.backends.postgresql.psycopg_any import IsolationLevel

    options = connection.settings_dict["OPTIONS"]
    if options.get("isolation_level", IsolationLevel.READ_COMMITTED) != IsolationLevel.READ_COMMITTED:
        yield _wrong_isolation(connection, f"Remove 'isolation_level' from DATABASES[{connection.alias!r}]['OPTIONS'].")


def _wrong_isolation(connection: BaseDatabaseWrapper, hint: str) -> checks.Error:
    return checks.Error(
        f"agentflow's database {connection.alias!r} is not at READ COMMITTED, so renewing a step's lease would "
        "stop that step from committing.",
        hint=hint,
        id="agentflow.E005",
    )


def _check_sqlite(connection: BaseDatabaseWrapper) -> _Messages:
    options = connection.settings_dict["OPTIONS"]
    place = f"DATABASES[{connection.alias!r}]['OPTIONS']"
    if sqlite3.sqlite_version_info < _OLDEST_SQLITE:
        yield checks.Error(
            f"agentflow needs SQLite 3.35 or later, and this Python has {sqlite3.sqlite_version}.",
            hint="Use a Python built with a newer SQLite, or PostgreSQL.",
            id="agentflow.E006",
        )
    if connection.is_in_memory_db():  # type: ignore[attr-defined]  # only SQLite's wrapper has it
        return  # No worker can open it, so nothing competes for it.
    if not _SETS_WAL.search(options.get("init_command", "")):
        yield checks.Warning(
            f"The SQLite database {connection.alias!r} does not set WAL mode, so workers and requests will block "
            "each other.",
            hint=f"Add 'init_command': 'PRAGMA journal_mode=WAL' to {place}.",
            id="agentflow.W003",
        )
    if (options.get("transaction_mode") or "").upper() not in ("IMMEDIATE", "EXCLUSIVE"):
        yield checks.Warning(
            f"The SQLite database {connection.alias!r} defers its write lock, so a transaction that reads and then "
            "writes can fail at once with 'database is locked' while workers are busy.",
            hint=f"Add 'transaction_mode': 'IMMEDIATE' and 'timeout': 30 to {place}.",
            id="agentflow.W004",
        )
