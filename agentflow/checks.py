"""System checks for the host's settings. docs/reference/checks.md explains each one."""

import math
import re
import sqlite3
from collections.abc import Callable, Collection, Iterator, Mapping
from importlib.util import find_spec
from typing import Any
from urllib.parse import unquote, urlsplit

from django.apps import apps
from django.conf import settings
from django.core import checks
from django.db import connections, router
from django.db.backends.base.base import BaseDatabaseWrapper
from django.urls import NoReverseMatch, Resolver404, get_script_prefix, resolve, reverse
from django.utils.module_loading import import_string

from agentflow.conf import DEFAULTS, setting
from agentflow.errors import _suggest
from agentflow.graph.registry import GRAPHS

_Messages = Iterator[checks.CheckMessage]

_BROKERS = ("orm", "django_redis", "broker_class", "iron_mq", "mongo")
_BROKERS_WITH_DEFAULTS = ("redis", "sqs")
_MAKE_A_KEY = "Make a key with cryptography.fernet.Fernet.generate_key()."
_OLDEST_SQLITE = (3, 35)  # the first with RETURNING
_SETS_WAL = re.compile(r"""journal_mode\s*[=(]\s*['"]?wal\b""", re.IGNORECASE)


@checks.register("agentflow")
def check_host(**_: Any) -> list[checks.CheckMessage]:
    """Reads settings alone, since every command runs it, even where no database can be reached."""
    return [
        *_check_apps(),
        *_check_cluster(getattr(settings, "Q_CLUSTER", {})),
        *_check_database(_our_connection()),
        *_check_settings(getattr(settings, "AGENTFLOW", {})),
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
            hint=f"Install django-agentflow[secrets], and list a key there. {_MAKE_A_KEY}",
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


def _check_settings(given: object) -> _Messages:
    if not isinstance(given, Mapping):
        yield checks.Error(
            f"AGENTFLOW is a {type(given).__name__}.", hint="Make it a dict, or remove it.", id="agentflow.E009"
        )
        return
    for key, value in given.items():
        if key not in DEFAULTS:
            yield checks.Error(
                f"AGENTFLOW has the unknown key {key!r}.",
                hint=_suggest(str(key).upper(), DEFAULTS),
                id="agentflow.E008",
            )
        elif key == "KEYS":
            yield from _check_keys(value)
        elif not (value is None and DEFAULTS[key] is None) and (hint := _ADVISERS[key](value)):
            yield checks.Error(f"AGENTFLOW[{key!r}] cannot be {value!r}.", hint=hint, id="agentflow.E009")


def _check_keys(keys: object) -> _Messages:
    """Its messages reach logs, so they never quote the value."""

    def fault(what: str, hint: str = _MAKE_A_KEY) -> checks.Error:
        return checks.Error(f"AGENTFLOW['KEYS']{what}.", hint=hint, id="agentflow.E010")

    if not isinstance(keys, list | tuple):
        yield fault(f" is a {type(keys).__name__}, not a list", f"Give a list of keys, newest first. {_MAKE_A_KEY}")
    elif keys and not find_spec("cryptography"):
        yield fault(" needs the package cryptography", "Install django-agentflow[secrets].")
    elif keys:
        from cryptography.fernet import Fernet

        for index, key in enumerate(keys):
            try:
                Fernet(key)
            except (TypeError, ValueError):
                yield fault(f"[{index}] is not a Fernet key, which is 32 bytes in URL-safe base64")


def _advise_on_count(value: object) -> str | None:
    return None if type(value) is int and value > 0 else "Give a whole number, 1 or more."


def _advise_on_seconds(value: object) -> str | None:
    is_valid = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
    return None if is_valid else "Give a number of seconds above 0."


def _advise_on_filter(value: object) -> str | None:
    return _unless_a_function(value, "Give the dotted path of a function that takes a user and a queryset of runs.")


def _advise_on_notifiers(value: object) -> str | None:
    hint = "Give a list of dotted paths, each of a function that takes a notice."
    if not isinstance(value, list | tuple):
        return hint
    return next(filter(None, (_unless_a_function(path, hint) for path in value)), None)


def _advise_on_storage(value: object) -> str | None:
    is_known = isinstance(value, str) and value in settings.STORAGES
    return None if is_known else f"Give an alias in STORAGES: {', '.join(settings.STORAGES)}."


def _unless_a_function(path: object, hint: str) -> str | None:
    try:
        return None if isinstance(path, str) and callable(import_string(path)) else hint
    except ImportError as error:
        return f"{hint} Importing it failed: {error}"


def _advise_on_url(value: object) -> str | None:
    hint = "Give the site's address, such as 'https://example.com'."
    try:
        url = urlsplit(value) if isinstance(value, str) and value.split() == [value] else None
    except ValueError:
        return hint
    return None if url and url.scheme in ("http", "https") and url.hostname and not url.query + url.fragment else hint


def _advise_on_model(value: object) -> str | None:
    # Asking pydantic-ai would add seconds of importing to every command.
    is_model = bool(value.strip()) if isinstance(value, str) else hasattr(value, "request")
    return None if is_model else "Give a pydantic-ai model, or its 'provider:name' string."


# Each returns a hint for a bad value, and None for a good one.
_ADVISERS: dict[str, Callable[[object], str | None]] = {
    "CONCURRENCY": _advise_on_count,
    "LEASE": _advise_on_seconds,
    "MAX_CRASHES": _advise_on_count,
    "MAX_STATE_BYTES": _advise_on_count,
    "MAX_EMITTED_BYTES": _advise_on_count,
    "MAX_BRANCHES": _advise_on_count,
    "MAX_MESSAGES": _advise_on_count,
    "MAX_DEPTH": _advise_on_count,
    "MAX_FILE_BYTES": _advise_on_count,
    "STORAGE": _advise_on_storage,
    "NOTIFY": _advise_on_notifiers,
    "VISIBLE_RUNS": _advise_on_filter,
    "BASE_URL": _advise_on_url,
    "MODEL": _advise_on_model,
}
