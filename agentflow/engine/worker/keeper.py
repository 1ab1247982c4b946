"""Watches over this process's leases: one thread keeps their time, and another renews them in the database."""

import logging
import os
import threading
import time
from collections.abc import Callable
from functools import partial

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.engine.db.connections import aside, borrowed
from agentflow.engine.execution.lease import Lease
from agentflow.engine.queue import claims, heartbeats, places
from agentflow.engine.tree import effects
from agentflow.engine.worker.stalls import Reporter

logger = logging.getLogger("agentflow")
_TICK, _LINGER_TICKS = 0.05, 40


class Keeper:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._leases: set[Lease] = set()
        self._lock = threading.Lock()
        self._awake: set[Callable[[list[Lease]], None]] = set()
        self._stalls = Reporter()

    def keep(self, lease: Lease) -> None:
        with self._lock:
            self._leases.add(lease)
            for duty in {self._keep_time, self._renew} - self._awake:
                self._awake.add(duty)
                threading.Thread(target=self._repeat, args=[duty], name="agentflow-keeper", daemon=True).start()

    def drop(self, lease: Lease) -> None:
        with self._lock:
            self._leases.discard(lease)
        if lease.was_renewed and not db.is_postgres():
            lease.was_renewed = False
            heartbeats.stop(lease.run.pk.hex)

    def _repeat(self, duty: Callable[[list[Lease]], None]) -> None:
        idle = 0
        while True:
            time.sleep(_TICK)
            with self._lock:
                leases = list(self._leases)
                idle = 0 if leases else idle + 1
                if idle > _LINGER_TICKS:
                    self._awake.discard(duty)
                    return
            try:
                duty(leases)
            except Exception as error:
                logger.warning("Could not keep leases (%s).", type(error).__name__)

    def _keep_time(self, leases: list[Lease]) -> None:
        """It never waits for the database, so timeouts hold while that is away."""
        now = time.monotonic()
        for lease in leases:
            lease.supervise(now)
            if attempt := lease.attempt:
                attempt.journal.flush_soon()
        if ends := [end for lease in leases if (held := lease.places) for end in held.take_report()]:
            aside(partial(places.report, ends))
        self._stalls.report([lease.watch for lease in leases if lease.loan], now)

    def _renew(self, leases: list[Lease]) -> None:
        now = time.monotonic()
        if not any(lease.renew_at <= now for lease in leases):
            return
        period = setting("LEASE") / 3
        due = [lease for lease in leases if lease.renew_at <= now + period / 2]
        for lease in due:
            lease.renew_at = now + period / 5  # soon again, if its row is locked or the database is away
        if in_doubt := [attempt.effect for lease in due if (attempt := lease.attempt) and attempt.effect]:
            aside(partial(effects.renew, in_doubt))
        with borrowed():
            renewed = claims.renew([lease.run for lease in due])
            places.renew([held for lease in due if (held := lease.places)])
        for lease in due:
            if lease.run.pk in renewed:
                lease.renew_at, lease.was_renewed = now + period, True


keeper = Keeper()
os.register_at_fork(after_in_child=keeper.reset)
