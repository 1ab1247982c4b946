"""Each fault returns once it has struck and whatever it broke has been started again."""

import signal
import time

from agentflow.conf import setting
from tests.chaos.sabotage import switch
from tests.support.waiting import wait_until


class Faults:
    def __init__(self, clusters, postgres, rng):
        self._clusters, self._postgres, self._rng = clusters, postgres, rng

    def strike(self, kind):
        if kind in ("kill-before-commit", "kill-after-commit"):
            self._kill_worker(kind)
        elif kind in ("drop", "double"):
            self._upset_messages(kind)
        else:
            victim = self._busy_cluster()
            if kind == "kill-cluster":
                victim.restart()
            elif kind == "freeze":
                self._freeze(victim)
            else:
                self._postgres.restart(self._rng.choice(["fast", "immediate"]))

    def _kill_worker(self, moment):
        switch(moment).touch()
        wait_until(lambda: not switch(moment).exists(), timeout=120, what=f"a step to meet {moment}")

    def _upset_messages(self, kind):
        struck = switch(f"{kind} struck")
        struck.unlink(missing_ok=True)
        switch(kind).touch()
        wait_until(struck.exists, timeout=120, what=f"a message to {kind}")
        time.sleep(self._rng.uniform(0.2, 1))
        switch(kind).unlink()

    def _busy_cluster(self):
        """Waits for a step, so that the fault meets work in flight."""
        found = switch("busy cluster")
        found.unlink(missing_ok=True)
        switch("report").touch()
        group = wait_until(lambda: found.exists() and found.read_text(), timeout=120, interval=0.002, what="a step")
        return next(cluster for cluster in self._clusters if cluster.pid == int(group))

    def _freeze(self, victim):
        victim.signal(signal.SIGSTOP)
        try:
            time.sleep(setting("LEASE") * self._rng.uniform(1.5, 2))
        finally:
            victim.signal(signal.SIGCONT)
