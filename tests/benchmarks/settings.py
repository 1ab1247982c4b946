"""The test settings without the demos, and with a cluster tuned for quick pickup."""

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
    "workers": 2,
    "poll": 0.01,
    "queue_limit": 1,
    "timeout": 600,
    "retry": 660,
}
