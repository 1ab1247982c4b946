"""The demo project's settings, adapted for pytest and for the processes that tests start."""

import json
import os

from project import settings as demo
from project.database import database_from_url
from project.settings import *  # noqa: F403
from tests.support.databases import chosen_vendor

DEBUG = False
INSTALLED_APPS = [*demo.INSTALLED_APPS, "tests.bank", "tests.agents.store"]
# Django's default has none, and it would leave each request's language active in the test's thread.
MIDDLEWARE = [name for name in demo.MIDDLEWARE if not name.endswith("LocaleMiddleware")]
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
EMAIL_BACKEND = "django.core.mail.backends.locmem.EmailBackend"
LOGIN_URL = "/accounts/login/"  # Django's default, which leads nowhere, as in a new project

# Under pytest only the vendor is known this early: conftest.py makes the database and fills in its address.
NOT_MADE_YET = {"sqlite": "sqlite:///:memory:", "postgres": "postgresql:///not_made_yet"}
DATABASES = {"default": database_from_url(os.environ.get("TEST_DATABASE_URL") or NOT_MADE_YET[chosen_vendor()])}

AGENTFLOW = {"KEYS": demo.AGENTFLOW["KEYS"], **json.loads(os.environ.get("TEST_AGENTFLOW", "{}"))}
Q_CLUSTER = {
    **demo.Q_CLUSTER,
    "name": "tests",
    "workers": 1,
    "poll": 0.02,
    "guard_cycle": 0.1,
    "scheduler": False,
    "log_level": "INFO",
    **json.loads(os.environ.get("TEST_Q_CLUSTER", "{}")),
}
globals().update(json.loads(os.environ.get("TEST_SETTINGS", "{}")))

LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"console": {"class": "logging.StreamHandler"}},
    "loggers": {"agentflow": {"handlers": ["console"], "level": "INFO"}},
}
