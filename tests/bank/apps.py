import os
from importlib import import_module

from django.apps import AppConfig


class BankConfig(AppConfig):
    """Business tables for steps to write to."""

    name = "tests.bank"

    def ready(self):
        # A worker process has not imported the test that started it, so it is told where that test's graphs are.
        for module in os.environ.get("TEST_FLOWS", "").split():
            import_module(module)
