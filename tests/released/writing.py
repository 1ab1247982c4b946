"""Runs inside an export of a released commit, and leaves every story half told."""

import logging
import os
import random
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

from django.contrib.auth.models import Group, User
from django.core.management import call_command
from django.utils import timezone
from django_q.models import OrmQ
from pydantic_ai import _utils

import agentflow
from agentflow.models import Run
from tests.bank.models import Account
from tests.released import reading, rows
from tests.released.stories import STORIES

BEGINNING = datetime(2025, 1, 1, tzinfo=UTC).timestamp()


class Clock:
    """Stands in for time and chance, so that a commit writes the same bytes each time."""

    def __init__(self):
        self.chance = random.Random()  # the shared one is seeded anew by a fork
        self.set(0)
        time.time = lambda: self.milliseconds / 1000
        time.time_ns = lambda: self.tick() * 10**6
        time.perf_counter_ns = lambda: self.milliseconds * 10**6
        time.perf_counter = time.monotonic = time.time
        timezone.now = lambda: datetime.fromtimestamp(self.tick() / 1000, UTC)
        _utils.datetime = SimpleNamespace(now=lambda tz: timezone.now())  # pydantic-ai's clock
        os.urandom = self.chance.randbytes

    def set(self, seconds):
        self.milliseconds = int(BEGINNING + seconds) * 1000
        self.chance.seed(seconds)
        random.seed(seconds)

    def tick(self):
        self.milliseconds += threading.current_thread() is threading.main_thread()
        return self.milliseconds


def main():
    assert Path(agentflow.__file__).is_relative_to(Path.cwd()), "This is not the export's agentflow."
    call_command("migrate", run_syncdb=True, verbosity=0)
    logging.disable()
    clock = Clock()
    for name, group in {"clerk": "clerks", "ana": "managers", "ben": "managers", "cfo": "directors"}.items():
        user = User.objects.create(username=name, is_staff=True, date_joined=timezone.now())
        user.groups.add(Group.objects.get_or_create(name=group)[0])
    Account.objects.create(name="Acme")
    for second, (thread, story) in enumerate(STORIES.items(), 1):
        clock.set(second)
        story.begin(thread)
    assert reading.statuses(STORIES) == {thread: story.left for thread, story in STORIES.items()}, reading.statuses(
        STORIES
    )
    OrmQ.objects.exclude(pk=OrmQ.objects.earliest("pk").pk).delete()  # they are all alike
    for run in Run.objects.exclude(traceback=""):  # which names folders of this machine
        last_line = run.traceback.splitlines()[-1]
        Run.objects.filter(pk=run.pk).update(traceback=f"Traceback (most recent call last):\n{last_line}\n")
    return {
        "migration": rows.newest_migration(),
        "threads": [*STORIES],
        "tables": rows.dump(),
        "read": reading.read(STORIES),
    }
