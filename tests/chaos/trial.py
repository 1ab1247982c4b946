"""One setup's trial: traffic on this thread, faults on others, then calm, then the verdict."""

import json
import random
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from django.core.management import call_command
from django.db import connection

from agentflow import runs
from agentflow.engine.queue import broker
from agentflow.models import Checkpoint
from agentflow.models.notice import Notice
from tests.chaos import faults, figures
from tests.chaos.hooks import file
from tests.chaos.later_flows import clock
from tests.chaos.promises import PROMISES
from tests.chaos.promises.clock import recorded_ticks
from tests.chaos.setups import WORKERS
from tests.chaos.traffic import Traffic
from tests.chaos.watching import Watch
from tests.support.waiting import wait_until

MOST_IN_FLIGHT, FAULTS_AT_ONCE = 30, 6
_BETWEEN_STARTS, _LONGEST_DROUGHT = 0.35, 60


class Trial:
    def __init__(self, options, setup, site):
        self._options, self._setup, self.site = options, setup, site
        self.traffic = Traffic(random.Random(f"traffic {options.seed} {setup}"), site, options.graphs)
        self.faults, self.watch = faults.Faults(site, options.graphs), Watch()
        self.deaf_clusters = set(site.clusters)
        self.calm_since, self.missed = None, []
        self._last_start = 0

    def run(self):
        """Returns the report, as plain data."""
        began = time.monotonic()
        for cluster in self.site.clusters.values():
            wait_until(lambda cluster=cluster: cluster.ready in cluster.output(), timeout=120, what=cluster.output)
        self._storm()
        print(f"{self._setup}: calm after {time.monotonic() - began:.0f} s", flush=True)
        self._settle()
        print(f"{self._setup}: settled after {time.monotonic() - began:.0f} s", flush=True)
        self.faults.note_stalls()
        breaches = {promise.__name__.replace("_", " "): list(promise(self)) for promise in PROMISES}
        title = f"{self._setup}, seed {self._options.seed}, {time.monotonic() - began:.0f} s"
        if any(breaches.values()) and not self._options.without:
            title += f". Its logs, ledger and tables are in {self._keep_evidence()}"
        found = {"title": title, "figures": figures.of(self), "breaches": breaches}
        connection.close()
        return found

    def _storm(self):
        """A fault that finds no target gives way to another. Each kind is tried until it has struck once."""
        options, rng = self._options, random.Random(f"faults {self._options.seed} {self._setup}")
        kinds = faults.possible(options.only, self._setup, options.graphs)
        needed, deck = rng.sample(kinds, len(kinds))[: options.faults], faults.deal(kinds, random.Random(rng.random()))
        going, struck, began, shown = {}, self.faults.struck, time.time(), 0
        with ThreadPoolExecutor(FAULTS_AT_ONCE) as saboteurs:
            while len(struck) < options.faults and time.time() < max([(began,), *struck[-1:]])[0] + _LONGEST_DROUGHT:
                for fault in [fault for fault in going if fault.done()]:
                    del going[fault]
                    fault.result()
                owed = [kind for kind in needed if kind not in self.faults.tally() and kind not in going.values()]
                count = len(struck) + len(going)
                is_due = len(going) < FAULTS_AT_ONCE and len(struck) <= (time.time() - began) / options.pace
                if is_due and count < options.faults and (kind := owed[0] if owed else next(deck)):
                    needed.sort(key=kind.__eq__)  # if it finds no target, the others go first
                    going[saboteurs.submit(self.faults.strike, kind, random.Random(rng.random()))] = kind
                if len(struck) >= shown + 50:
                    shown += 50
                    print(
                        f"{self._setup}: {shown} of {options.faults} faults in {time.time() - began:.0f} s", flush=True
                    )
                self._keep_busy()
        for fault in going:
            fault.result()
        if len(struck) < options.faults:
            self.missed = [kind for kind in needed if kind not in self.faults.tally()] or ["any fault"]
        self.calm_since = time.time()

    def _keep_busy(self):
        if time.monotonic() - self._last_start > _BETWEEN_STARTS:
            self._last_start = time.monotonic()
            with self.traffic.through_outages():
                if runs.incomplete().count() < MOST_IN_FLIGHT:
                    self.traffic.start()
        self._go_on()

    def _go_on(self):
        self.traffic.act()
        with self.traffic.through_outages():
            self.watch.look()
        time.sleep(0.15)

    def _settle(self):
        """Until all is done, or nothing but the clock has moved for too long."""
        for name in self.site.clusters:
            file("took a task", name).unlink(missing_ok=True)
        count, moved, told = 0, time.monotonic(), time.monotonic()
        while time.monotonic() - moved < self._options.patience:
            self._go_on()
            self.deaf_clusters -= {marker.name for marker in file("took a task").iterdir()}
            with self.traffic.through_outages():
                if max(recorded_ticks(), default=0) > self.calm_since:
                    file("no more ticks").touch()
                if self.deaf_clusters:
                    for _ in range(2 * WORKERS):  # more than the quicker cluster can take at once
                        broker.send("")
                elif file("no more ticks").exists() and not self._has_work():
                    time.sleep(0.3)  # for a tick under way, and for the late commits of cancelled and thawed steps
                    if not self._has_work():
                        break
                if (now := Checkpoint.objects.exclude(run__graph=clock.name).count()) != count:
                    count, moved = now, time.monotonic()
                if time.monotonic() - told > 15:
                    told, left = time.monotonic(), Counter(runs.incomplete().values_list("graph", "status"))
                    print(f"{self._setup}: waiting for {[*left.items(), *self.deaf_clusters]}", flush=True)
        for cluster in self.site.clusters.values():
            cluster.kill()  # so that the checks all see the same rows
        self.watch.look()

    def _has_work(self):
        busy = self.traffic.has_plans or self.site.gateway.in_progress()
        return busy or runs.incomplete().exists() or Notice.objects.exists()

    def _keep_evidence(self):
        folder = Path(tempfile.mkdtemp(prefix="agentflow-chaos-evidence-"))
        for name, cluster in self.site.clusters.items():
            (folder / f"{name}.log").write_text(cluster.output())
        notes = {"faults": self.faults.struck, "silences": self.faults.silences, "calls": self.site.gateway.calls}
        for name, rows in notes.items():
            (folder / f"{name}.jsonl").write_text("".join(json.dumps(row, default=vars) + "\n" for row in rows))
        call_command("dumpdata", "agentflow", "bank", format="jsonl", output=folder / "tables.jsonl", verbosity=0)
        return folder
