"""The test settings without the demos. The cluster has django-q2's defaults, but for what `host` passes."""

import json
import os

from tests.settings import *  # noqa: F403

INSTALLED_APPS = [
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django_q",
    "rest_framework",
    "agentflow",
    "tests.bank",
]
Q_CLUSTER = {
    "name": "benchmarks",
    "orm": "default",
    "timeout": 600,
    "retry": 660,
    **json.loads(os.environ.get("TEST_Q_CLUSTER", "{}")),
}
