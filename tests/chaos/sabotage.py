"""The faults that happen inside a process. The command arms them by making files, which every process can see."""

import os
import signal
import time
from pathlib import Path
from unittest import mock

from django_q.brokers.redis_broker import Redis

from agentflow.engine.execution import commit
from agentflow.engine.queue.broker import _ConsiderateOrm
from agentflow.engine.tree import transaction


def switch(name):
    return Path(os.environ["CHAOS_FOLDER"], name)


def take(name):
    """Whether it was armed. Only one caller is told so."""
    try:
        switch(name).unlink()
    except FileNotFoundError:
        return False
    return True


def die_if_armed(name):
    """A step kills its own worker, so that it dies with work in flight."""
    if take(name):
        os.kill(os.getpid(), signal.SIGKILL)


def report_if_asked():
    """Says which cluster has a step in flight, and keeps that step in flight for long enough to be hit."""
    if take("report"):
        switch("busy cluster").write_text(str(os.getpgrp()))
        time.sleep(0.1)


def unreliable(enqueue):
    def faulty(broker, task):
        for fault, copies in (("drop", 0), ("double", 2)):
            if switch(fault).exists():
                switch(f"{fault} struck").touch()
                for _ in range(copies):
                    enqueue(broker, task)
                return None
        return enqueue(broker, task)

    return faulty


def install():
    for broker in (_ConsiderateOrm, Redis):
        broker.enqueue = unreliable(broker.enqueue)
    if os.environ.get("CHAOS_WITHOUT_FENCE"):
        # The fence has two forms: a condition in the commit's SQL, and the same comparison made under a lock.
        mock.patch.object(commit, "_FENCE", "id = %s AND (token = %s OR head_id = %s OR true)").start()
        mock.patch.object(transaction, "owns", lambda claimed, now: True).start()
