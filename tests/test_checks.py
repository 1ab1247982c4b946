"""Each system check fires on the settings that it describes, and on no others."""

import re
import sqlite3

import pytest
from django.core.checks import run_checks
from django.db import connection
from django.db.utils import ConnectionHandler
from django.test.utils import override_script_prefix
from django.urls import include, path, re_path

from agentflow import checks
from agentflow.conf import DEFAULTS
from project.database import database_from_url
from tests.support.kit import chain, deploy, flow, node
from tests.support.processes import ROOT

MANUAL = (ROOT / "docs/reference/checks.md").read_text()
SQLITE = database_from_url("sqlite:///never-opened.sqlite3")
POSTGRES = database_from_url("postgresql:///never_opened")


def findings(tags=("agentflow",), **options):
    messages = run_checks(tags=tags, **options)
    assert all(message.hint for message in messages)
    return messages


def ids(**options):
    return [message.id.removeprefix("agentflow.") for message in findings(**options)]


@pytest.fixture(autouse=True)
def no_secrets(monkeypatch):
    """Or each setting without KEYS would also be warned about."""
    for name in [name for name, graph in checks.GRAPHS.items() if graph._plan.secrets]:
        monkeypatch.delitem(checks.GRAPHS, name)


@pytest.fixture
def databases(monkeypatch):
    return lambda **aliases: monkeypatch.setattr(checks, "connections", ConnectionHandler(aliases))


def test_the_demo_settings_pass_on_a_live_database(db):
    assert ids(tags=None, databases=["default"]) == []


def test_the_manuals_settings_pass(settings, databases):
    example = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], example)
    settings.Q_CLUSTER = example["Q_CLUSTER"]
    databases(**example["DATABASES"])
    assert ids() == []


def test_the_manual_lists_every_check():
    pattern = re.compile(r"agentflow\.[EW]\d{3}")
    source = "".join(path.read_text() for path in (ROOT / "agentflow").glob("*checks.py"))
    assert set(pattern.findall(MANUAL)) == set(pattern.findall(source))


@pytest.mark.parametrize("app", ["django_q", "rest_framework"])
def test_a_missing_app_is_named(monkeypatch, app):
    monkeypatch.setattr(checks.apps, "is_installed", lambda name: name != app)
    [message] = findings()
    assert message.id == "agentflow.E001"
    assert app in message.hint


@pytest.mark.parametrize(
    ("cluster", "expected"),
    [
        ({}, ["E002"]),
        ({"name": "site", "orm": ""}, ["E002"]),
        ({"redis": {}}, []),
        ({"django_redis": "default"}, []),
        ({"broker_class": "site.Broker"}, []),
        ({"orm": "default", "sync": True}, ["W001"]),
        ({"orm": "default", "sync": False}, []),
    ],
)
def test_the_cluster_needs_a_broker_and_real_workers(settings, cluster, expected):
    settings.Q_CLUSTER = cluster
    assert ids() == expected


def test_having_no_cluster_setting_is_having_no_broker(settings):
    del settings.Q_CLUSTER
    assert ids() == ["E002"]


@pytest.mark.parametrize(
    ("database", "changes", "expected"),
    [
        (POSTGRES, {}, []),
        (POSTGRES, {"OPTIONS": {"pool": True}, "CONN_MAX_AGE": 0}, ["E003"]),
        (POSTGRES, {"CONN_MAX_AGE": 0}, ["W002"]),
        (POSTGRES, {"CONN_MAX_AGE": None}, []),
        (POSTGRES, {"OPTIONS": {"isolation_level": 2}}, []),
        (POSTGRES, {"OPTIONS": {"isolation_level": 3}}, ["E005"]),
        (POSTGRES, {"OPTIONS": {"isolation_level": 4}}, ["E005"]),
        (POSTGRES, {"AUTOCOMMIT": False}, ["E007"]),
        (POSTGRES, {"ENGINE": "django.db.backends.dummy"}, ["E004"]),
        (SQLITE, {}, []),
        (SQLITE, {"OPTIONS": {}}, ["W003", "W004"]),
        (SQLITE, {"OPTIONS": {"transaction_mode": "immediate"}}, ["W003"]),
        (SQLITE, {"OPTIONS": {"init_command": "PRAGMA synchronous=1; pragma journal_mode = 'wal';"}}, ["W004"]),
        (SQLITE, {"OPTIONS": {}, "NAME": ":memory:"}, []),
    ],
)
def test_database_settings_are_judged_without_connecting(databases, database, changes, expected):
    databases(default={**database, **changes})
    assert ids() == expected


def test_a_pool_on_another_alias_is_refused_too(databases):
    databases(default={**SQLITE}, reports={**POSTGRES, "OPTIONS": {"pool": {"max_size": 4}}})
    [message] = findings()
    assert message.id == "agentflow.E003"
    assert "'reports'" in message.msg


def test_short_lived_connections_matter_only_to_the_orm_broker(settings, databases):
    settings.Q_CLUSTER = {"redis": {}}
    databases(default={**POSTGRES, "CONN_MAX_AGE": 0})
    assert ids() == []


def test_the_database_judged_is_the_one_that_routers_choose(settings, databases):
    class Router:
        def db_for_write(self, model, **hints):
            return "flows"

    settings.DATABASE_ROUTERS = [Router()]
    databases(default={**SQLITE}, flows={"ENGINE": "django.db.backends.dummy"})
    assert ids() == ["E004"]


@pytest.mark.postgres
def test_the_servers_own_isolation_level_is_found_when_queries_are_allowed(db):
    with connection.cursor() as cursor:
        cursor.execute("SET LOCAL default_transaction_isolation = 'repeatable read'")
    assert ids(tags=None) == []
    assert ids(tags=None, databases=["default"]) == ["E005"]


@pytest.mark.parametrize(("version", "expected"), [((3, 34, 1), ["E006"]), ((3, 35, 0), [])])
def test_sqlite_must_have_returning(monkeypatch, databases, version, expected):
    databases(default={**SQLITE})
    monkeypatch.setattr(sqlite3, "sqlite_version_info", version)
    assert ids() == expected


@pytest.mark.parametrize(("key", "nearest"), [("CONCURENCY", "CONCURRENCY"), ("lease", "LEASE")])
def test_an_unknown_key_is_shown_its_nearest_name(settings, key, nearest):
    settings.AGENTFLOW = {key: 4}
    [message] = findings()
    assert (message.id, message.hint) == ("agentflow.E008", f"Did you mean {nearest!r}?")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        *((key, [None]) for key in DEFAULTS if key != "KEYS"),
        ("CONCURRENCY", 0),
        ("CONCURRENCY", "8"),
        ("CONCURRENCY", True),
        ("MAX_DEPTH", None),
        ("MAX_BRANCHES", 1.5),
        ("LEASE", -1),
        ("LEASE", float("nan")),
        ("VISIBLE_RUNS", "tests.nowhere.visible"),
        ("VISIBLE_RUNS", "math.pi"),
        ("BASE_URL", "example.com"),
        ("BASE_URL", "https://example.com\n"),
        ("BASE_URL", "https://[example"),
        ("MODEL", " "),
    ],
)
def test_a_bad_value_is_refused_by_name(settings, key, value):
    settings.AGENTFLOW = {key: value}
    [message] = findings()
    assert message.id == "agentflow.E009"
    assert key in message.msg


def test_the_setting_must_be_a_dict(settings):
    settings.AGENTFLOW = [("LEASE", 5)]
    assert ids() == ["E009"]


def test_defaults_and_good_values_pass(settings):
    settings.AGENTFLOW = DEFAULTS
    assert ids() == []
    settings.AGENTFLOW = {
        "LEASE": 0.5,
        "VISIBLE_RUNS": "operator.getitem",
        "BASE_URL": "https://example.com/office/",
        "MODEL": "openai:small",
    }
    assert ids() == []


OURS = path("agent flow/", include("agentflow.urls"))
CATCH_ALL = re_path(r"^((?:[\w\- ]+/)*)$", lambda request: None)


@pytest.mark.parametrize("script_name", ["/", "/site/"])
@pytest.mark.parametrize(
    ("patterns", "found"),
    [
        ([CATCH_ALL, OURS], ["W005"]),
        ([path("agent flow/api/<path:rest>", lambda request: None), OURS], ["W005"]),
        ([OURS, CATCH_ALL], []),
        ([path("flows/", include("agentflow.urls", namespace="other")), CATCH_ALL], []),
        ([path("<slug:tenant>/", include("agentflow.urls"))], []),
        ([CATCH_ALL], []),
    ],
)
def test_an_earlier_pattern_that_hides_our_urls_is_named(settings, patterns, found, script_name):
    settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": patterns})
    with override_script_prefix(script_name):
        assert ids() == found
        assert all(str(patterns[0].pattern) in message.msg for message in findings())


def test_a_schedule_on_a_subgraph_that_is_not_registered():
    inner = chain("a", name="inner", schedule=60)
    flow(node("middle", chain(node("inner", inner), name="middle")))
    assert ids() == ["W006"]
    deploy(inner)
    assert ids() == []
