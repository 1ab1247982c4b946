"""Kills a worker once, at the end of a task, where django-q2 holds a lock that its sentinel needs."""

import os
import signal
from pathlib import Path

from django_q.signals import post_execute_in_worker

from tests.engine.worker import flows  # noqa: F401


def die_once(**_):
    if not (marker := Path(os.environ["DIED"])).exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


post_execute_in_worker.connect(die_once)
