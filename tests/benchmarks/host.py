"""The Django project that agentflow is measured in."""

import logging
import os
import signal

import django
from django.core.management import call_command

from tests.support.cluster import Cluster, django_env

FLOWS = ["tests.benchmarks.flows"]
SETTINGS = {"DJANGO_SETTINGS_MODULE": "tests.benchmarks.settings"}
CLUSTER_NAME = "benchmark-cluster"
"""Marks the cluster's connections in pg_stat_activity."""


def set_up(url):
    os.environ.update(django_env(url, flows=FLOWS) | SETTINGS)
    django.setup()
    logging.getLogger("django-q").addFilter(lambda record: record.levelno > logging.INFO)  # a line for each wake
    call_command("migrate", run_syncdb=True, verbosity=0)


def with_cluster(url, trials, **agentflow):
    """Yields from `trials(cluster)`. The cluster has its own process group, so it is frozen between turns here."""
    with Cluster(url, flows=FLOWS, agentflow=agentflow, env=SETTINGS | {"PGAPPNAME": CLUSTER_NAME}) as cluster:
        try:
            for numbers in trials(cluster):
                cluster.signal(signal.SIGSTOP)
                yield numbers
                cluster.signal(signal.SIGCONT)
        except Exception as error:
            error.add_note(f"The end of the cluster's log:\n{cluster.output()[-3000:]}")
            raise
