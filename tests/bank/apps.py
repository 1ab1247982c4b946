import os
from importlib import import_module

from django.apps import AppConfig

from agentflow.graph.registry import GRAPHS


class BankConfig(AppConfig):
    """Business tables for steps to write to."""

    name = "tests.bank"

    def ready(self):
        # The demo's schedule would add queries to idle clusters, and a run to whichever test was going at its tick.
        if digest := GRAPHS.get("weekly_digest"):
            digest._plan.schedule = None
        # A worker process has not imported the test that started it, so it is told where that test's graphs are.
        for module in os.environ.get("TEST_FLOWS", "").split():
            import_module(module)
