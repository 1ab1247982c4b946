"""Each fault waits for its target, strikes, and returns once whatever it broke has been started again."""

import os
import signal
import threading
import time
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from math import inf

from tests.chaos.hooks import LEASE, file
from tests.chaos.setups import OLD

_WRITING, _CALLING = "order content payment support booking", "payment booking payout"
MOMENTS = {
    **dict.fromkeys(("before-write", "before-commit", "after-commit"), _WRITING),
    **dict.fromkeys(("before-call", "after-charge"), _CALLING),
    **dict.fromkeys(("in-undo", "after-refund", "taking-message", "before-mail", "after-mail"), "booking"),
    "in-line": "booking payout",
    "in-tick": f"{_WRITING} payout",
}
"""Where a worker can be caught, and the graphs that take it there. The schedule always ticks."""
IN_A_STEP = ("before-write", "before-commit", "before-call", "after-charge")
WEIGHTS = {
    **{f"kill-{moment}": 2 for moment in MOMENTS if moment not in ("before-write", "before-call")},
    "kill-idle-worker": 3,
    "kill-cluster": 1,
    "freeze-worker": 4,
    "freeze-idle-worker": 2,
    "freeze-cluster": 1,
    "restart-postgres": 1,
    "restart-pgbouncer": 1,
    "stop-mail": 1,
    "drop": 2,
    "double": 2,
}
_IDLE_FOR, _LONGEST_WAIT = 0.05, 3


def _reached(moments, graphs):
    return [moment for moment in moments if {*MOMENTS[moment].split()} & {*graphs}]


def possible(kinds, setup, graphs):
    exists = {
        **{moment: bool(_reached([moment], graphs)) for moment in MOMENTS},
        "mail": "booking" in graphs,
        "postgres": not setup.startswith("sqlite"),
        "pgbouncer": setup.startswith("pgbouncer"),
    }
    return [kind for kind in kinds if exists.get(kind.partition("-")[2], True)]


def deal(kinds, rng):
    """For ever, each kind as often as its weight."""
    deck = [kind for kind in kinds for _ in range(WEIGHTS[kind])]
    while True:
        yield from rng.sample(deck, len(deck))


@dataclass
class Silence:
    """A time in which a worker, a cluster or (with None) everyone could renew no lease."""

    of: int | str | None
    start: float
    end: float = inf


class _NoTarget(Exception):
    pass


class Faults:
    def __init__(self, site, graphs):
        self._site, self._graphs, self._locks = site, graphs, defaultdict(threading.Lock)
        self.struck, self.silences = [], []

    def strike(self, kind, rng):
        """Several threads may call it at once. It does nothing if no target comes soon."""
        verb, _, target = kind.partition("-")
        try:
            if target in MOMENTS:
                self._kill(self._worker_at([target], rng))
            elif verb in ("drop", "double"):
                self._upset_broker(kind, rng)
            else:
                getattr(self, "_" + kind.replace("-", "_"))(rng)
        except _NoTarget:
            return
        self.struck.append((time.time(), kind))

    def note_stalls(self):
        """Adds the silences that workers found in themselves."""
        for line in file("stalls").read_text().splitlines() if file("stalls").exists() else ():
            pid, start, end = line.split()
            self.silences.append(Silence(int(pid), float(start), float(end)))

    def tally(self):
        return Counter(kind for _, kind in self.struck)

    def _kill(self, worker):
        with worker as (cluster, pid):
            if not self._signal(cluster, pid, signal.SIGKILL):
                raise _NoTarget

    def _kill_idle_worker(self, rng):
        self._kill(self._idle_worker())

    def _freeze_worker(self, rng):
        self._freeze(self._worker_at(MOMENTS, rng), rng)

    def _freeze_idle_worker(self, rng):
        self._freeze(self._idle_worker(), rng)

    def _freeze(self, worker, rng):
        with worker as (cluster, pid):
            silence = self._silence(pid)
            if not self._signal(cluster, pid, signal.SIGSTOP):
                self.silences.remove(silence)
                raise _NoTarget
        time.sleep(LEASE * rng.uniform(1.5, 2))
        self._signal(cluster, pid, signal.SIGCONT)
        silence.end = time.time()

    def _freeze_cluster(self, rng):
        with self._alone("clusters"):
            with self._worker_at(IN_A_STEP, rng) as (cluster, _):
                silence = self._silence(cluster)
                self._site.clusters[cluster].signal(signal.SIGSTOP)
            time.sleep(LEASE * rng.uniform(1.5, 2))
            self._site.clusters[cluster].signal(signal.SIGCONT)
            silence.end = time.time()

    def _kill_cluster(self, rng):
        with self._alone("clusters"):
            with self._worker_at(IN_A_STEP, rng) as (cluster, _):
                self._site.clusters[cluster].kill()
            self._start_again(self._site.clusters[cluster])

    def _start_again(self, cluster):
        """As a supervisor would. django-q ends if the database is away just as it starts."""
        for _ in range(3):
            with suppress(AssertionError):
                return cluster.start()
            cluster.kill()
        return cluster.start()

    def _restart_postgres(self, rng):
        with self._alone("database"), self._worker_at(MOMENTS, rng), self._outage():
            self._site.postgres.restart(rng.choice(["fast", "immediate"]))

    def _restart_pgbouncer(self, rng):
        with self._alone("database"), self._worker_at(MOMENTS, rng), self._outage():
            self._site.pgbouncer.process.restart()

    def _stop_mail(self, rng):
        with self._alone("mail"):
            with self._worker_at(["before-mail"], rng):
                self._site.mail.stop()
            time.sleep(rng.uniform(0.5, 1.5))
            self._site.mail.start()

    def _upset_broker(self, kind, rng):
        with self._alone("broker"):
            file(f"{kind} struck").unlink(missing_ok=True)
            file(kind).touch()
            try:
                self._wait_for(file(f"{kind} struck").exists)
                time.sleep(rng.uniform(0.2, 1))
            finally:
                file(kind).unlink()

    @contextmanager
    def _worker_at(self, moments, rng):
        """Yields the cluster and id of a worker that stays at one of these moments meanwhile.

        It asks for one at a time, by lot, or else the commonest would get nearly all.
        """
        held = self._wait_for(lambda: self._hold(rng.choice(_reached(moments, self._graphs))))
        try:
            _, cluster, pid = held.name.split()
            yield cluster, int(pid)
        finally:
            held.unlink(missing_ok=True)

    def _hold(self, moment):
        """Waits for a second, and returns the file that holds a worker at that moment, if one came."""
        lock, wanted, until = self._locks[moment], file("wanted", moment), time.monotonic() + 1
        if not lock.acquire(timeout=1):
            return None
        try:
            earlier = set(file("held").iterdir())
            wanted.touch()
            while wanted.exists() and time.monotonic() < until:
                time.sleep(0.01)
            wanted.unlink(missing_ok=True)
            return next((held for held in file("held").glob(f"{moment} *") if held not in earlier), None)
        finally:
            lock.release()

    @contextmanager
    def _idle_worker(self):
        """The one that has been idle longest, since it is first in line for a task."""
        with self._alone("idle"):
            _, cluster, pid = min(self._wait_for(lambda: [one for one in self._idle_workers() if self._is_awake(one)]))
            yield cluster, pid
            time.sleep(0.3)  # for its cluster to bury it, so that it is not struck twice

    def _is_awake(self, worker):
        return not any(silence.end == inf and silence.of in worker[1:] for silence in self.silences)

    def _idle_workers(self):
        """Never the first release's, whose cluster is known to hang when it loses an idle worker."""
        found = []
        for marker in file("idle").iterdir():
            cluster, pid = marker.name.split()
            with suppress(FileNotFoundError):
                if cluster == OLD or not self._is_ours(cluster, int(pid)):
                    marker.unlink()
                elif time.time() - (since := marker.stat().st_mtime) > _IDLE_FOR:
                    found.append((since, cluster, int(pid)))
        return found

    def _is_ours(self, cluster, pid):
        process = self._site.clusters[cluster].process
        with suppress(ProcessLookupError):
            return process is not None and os.getpgid(pid) == process.pid
        return False

    def _signal(self, cluster, pid, number):
        """Another fault may have ended that worker, and its id may be someone else's by now."""
        if self._is_ours(cluster, pid):
            with suppress(ProcessLookupError):
                os.kill(pid, number)
                return True
        return False

    @contextmanager
    def _alone(self, name):
        if not self._locks[name].acquire(timeout=0.5):
            raise _NoTarget
        try:
            yield
        finally:
            self._locks[name].release()

    def _silence(self, of):
        self.silences.append(silence := Silence(of, time.time()))
        return silence

    @contextmanager
    def _outage(self):
        silence = self._silence(None)
        yield
        silence.end = time.time()

    def _wait_for(self, condition):
        until = time.monotonic() + _LONGEST_WAIT
        while not (found := condition()):
            if time.monotonic() > until:
                raise _NoTarget
            time.sleep(0.02)
        return found
