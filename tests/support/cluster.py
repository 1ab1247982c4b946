"""A real `qcluster`, and other Django processes, on a test database."""

import json
import os
import subprocess
import sys

from django.utils import translation

from tests.support.processes import ROOT, ProcessGroup


def django_env(database_url, *, flows=(), agentflow=None, q_cluster=None, settings=None):
    """The variables that point tests/settings.py at a database, extra flows modules and overridden settings."""
    return {
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "TEST_DATABASE_URL": database_url,
        "TEST_FLOWS": " ".join(getattr(module, "__name__", module) for module in flows),
        "TEST_AGENTFLOW": json.dumps(agentflow or {}),
        "TEST_Q_CLUSTER": json.dumps(q_cluster or {}),
        "TEST_SETTINGS": json.dumps(settings or {}),
    }


def manage(database_url, *arguments, **overrides):
    """Runs a management command in a new process, and returns the `CompletedProcess`."""
    env = {**os.environ, **django_env(database_url, **overrides)}
    command = [sys.executable, "manage.py", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300, check=False)


def migrate(database_url):
    done = manage(database_url, "migrate", "--run-syncdb", "--skip-checks")
    assert done.returncode == 0, done.stderr


def _last_words_of_starting(language):
    """Some versions of django-q translate their log."""
    if not language:
        return " running."
    with translation.override(language):
        return translation.gettext("Q Cluster %(cluster_name)s running.").rpartition(")s")[2]


class Cluster(ProcessGroup):
    """`manage.py qcluster`. It takes the overrides of `django_env`, and any other variables as `env`."""

    def __init__(self, database_url, *, env=None, **overrides):
        super().__init__(
            [sys.executable, "manage.py", "qcluster", "--skip-checks"],
            ready=_last_words_of_starting(overrides.get("settings", {}).get("LANGUAGE_CODE")),
            env={**django_env(database_url, **overrides), **(env or {})},
        )
