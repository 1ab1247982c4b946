"""The Django project that agentflow is measured in."""

import logging
import os
import signal
from contextlib import ExitStack

import django
from django.core.management import call_command

from tests.support.cluster import Cluster, django_env

FLOWS = ["tests.benchmarks.flows"]
SETTINGS = {"DJANGO_SETTINGS_MODULE": "tests.benchmarks.settings"}
TUNED = {"workers": 2, "poll": 0.01, "queue_limit": 1}
CLUSTER_NAME = "benchmark-cluster"
"""Marks the cluster's connections in pg_stat_activity."""


def set_up(url):
    os.environ.update(django_env(url, flows=FLOWS, q_cluster=TUNED) | SETTINGS)
    django.setup()
    logging.getLogger("django-q").addFilter(lambda record: record.levelno > logging.INFO)  # a line for each wake
    call_command("migrate", run_syncdb=True, verbosity=0)


def with_clusters(url, trials, *, count=1, q_cluster=TUNED, **agentflow):
    """Yields from `trials(clusters)`. A cluster has its own process group, so it is frozen between turns here."""
    options = {"agentflow": agentflow, "q_cluster": q_cluster, "env": SETTINGS | {"PGAPPNAME": CLUSTER_NAME}}
    with ExitStack() as stack:
        clusters = [stack.enter_context(Cluster(url, flows=FLOWS, **options)) for _ in range(count)]
        try:
            for numbers in trials(clusters):
                for cluster in clusters:
                    cluster.signal(signal.SIGSTOP)
                yield numbers
                for cluster in clusters:
                    cluster.signal(signal.SIGCONT)
        except Exception as error:
            for cluster in clusters:
                error.add_note(f"The end of a cluster's log:\n{cluster.output()[-3000:]}")
            raise
