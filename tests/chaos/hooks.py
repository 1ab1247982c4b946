"""The workers' side of the faults. It talks with the command through files, which every process can see.

An earlier release runs this module too, so it imports from the engine only in `install_in_engine`.
"""

import os
import threading
import time
from functools import wraps
from pathlib import Path

LEASE = 2
LONGEST_HOLD = 1
CLUSTER = os.environ.get("CHAOS_CLUSTER")
"""This cluster's name, or None in the command's own process."""


def file(*path):
    return Path(os.environ["CHAOS_FOLDER"], *path)


def reach(moment):
    """If a fault is waiting for this moment, one worker stays in it until it has been struck."""
    if CLUSTER is None:
        return
    held = file("held", f"{moment} {CLUSTER} {os.getpid()}")
    try:
        file("wanted", moment).rename(held)
    except FileNotFoundError:
        return
    until = time.monotonic() + LONGEST_HOLD
    while held.exists() and time.monotonic() < until:
        time.sleep(0.005)
    held.unlink(missing_ok=True)


def note_step(run):
    with file("steps", CLUSTER).open("a") as steps:
        steps.write(f"{run}\n")


def _idle(**_):
    file("idle", f"{CLUSTER} {os.getpid()}").touch()


def _busy(**_):
    file("idle", f"{CLUSTER} {os.getpid()}").unlink(missing_ok=True)
    file("took a task", CLUSTER).touch()


def _watch_for_stalls(**_):
    """A busy machine can freeze a worker as surely as a fault does."""

    def watch():
        since = time.time()
        while True:
            time.sleep(0.1)
            if (now := time.time()) - since > LEASE / 2:
                with file("stalls").open("a") as stalls:
                    stalls.write(f"{os.getpid()} {since} {now}\n")
            since = now

    threading.Thread(target=watch, daemon=True).start()


def _make_unreliable(broker):
    enqueue = broker.enqueue

    def faulty(self, task):
        for fault, copies in (("drop", 0), ("double", 2)):
            if file(fault).exists():
                file(f"{fault} struck").touch()
                for _ in range(copies):
                    enqueue(self, task)
                return None
        return enqueue(self, task)

    broker.enqueue = faulty


def _reach_after(owner, name, moment):
    function = getattr(owner, name)

    @wraps(function)
    def reaching(*arguments, **options):
        result = function(*arguments, **options)
        reach(moment)
        return result

    setattr(owner, name, reaching)


def install():
    from django_q import signals
    from django_q.brokers.orm import ORM
    from django_q.brokers.redis_broker import Redis

    _make_unreliable(ORM)
    _make_unreliable(Redis)
    signals.post_spawn.connect(_idle)
    signals.post_spawn.connect(_watch_for_stalls)
    signals.post_execute_in_worker.connect(_idle)
    signals.pre_execute.connect(_busy)


def install_in_engine():
    from django.core.mail.backends.smtp import EmailBackend

    from agentflow.engine.queue import broker, lines
    from agentflow.engine.waits import messages
    from agentflow.engine.worker import mail, notices, scheduler

    _make_unreliable(broker._ConsiderateOrm)
    _reach_after(messages, "take", "taking-message")
    _reach_after(lines, "give", "in-line")
    _reach_after(scheduler, "_fire", "in-tick")
    _reach_after(mail, "compose", "before-mail")
    _reach_after(EmailBackend, "send_messages", "after-mail")
    # No setting shortens these as LEASE shortens the rest.
    notices.CLAIMED_FOR, notices._FIRST_DELAY, notices._LONGEST_DELAY = 2 * LEASE, LEASE / 4, LEASE
    scheduler.KEPT_TICKS = 100_000  # so that each can be checked at the end
    scheduled = scheduler.scheduled
    scheduler.scheduled = lambda: {} if file("no more ticks").exists() else scheduled()
