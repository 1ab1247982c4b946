"""One setup's trial: traffic on this thread, faults on others, then calm, then the verdict."""

import json
import random
import tempfile
import time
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
from tests.chaos.promises import PROMISES
from tests.chaos.traffic import Traffic
from tests.chaos.watching import Watch
from tests.support.waiting import wait_until

MOST_IN_FLIGHT, FAULTS_AT_ONCE = 40, 8
_BETWEEN_STARTS = 0.4


class Trial:
    def __init__(self, options, setup, site):
        self._options, self._setup, self.site = options, setup, site
        self.traffic = Traffic(random.Random(f"traffic {options.seed} {setup}"), site, options.graphs)
        self.faults, self.watch = faults.Faults(site, options.patience), Watch()
        self.deaf_clusters = set(site.clusters)
        self.calm_since = None

    def run(self):
        """Returns the report, as plain data."""
        began = time.monotonic()
        for cluster in self.site.clusters.values():
            wait_until(lambda cluster=cluster: cluster.ready in cluster.output(), timeout=120, what=cluster.output)
        self._storm()
        self._settle()
        breaches = {promise.__name__.replace("_", " "): list(promise(self)) for promise in PROMISES}
        title = f"{self._setup}, seed {self._options.seed}, {time.monotonic() - began:.0f} s"
        if any(breaches.values()) and not self._options.without:
            title += f". Its logs, ledger and tables are in {self._keep_evidence()}"
        found = {"title": title, "figures": figures.of(self), "breaches": breaches}
        connection.close()
        return found

    def _storm(self):
        options, rng = self._options, random.Random(f"faults {self._options.seed} {self._setup}")
        plan = faults.plan(options.only, options.faults, self._setup, rng)
        going, launched, last_start, last_fault = [], 0, 0, 0
        with ThreadPoolExecutor(FAULTS_AT_ONCE) as saboteurs:
            while going or launched < len(plan):
                now = time.monotonic()
                if launched < len(plan) and len(going) < FAULTS_AT_ONCE and now - last_fault > options.pace:
                    going.append(saboteurs.submit(self.faults.strike, plan[launched], random.Random(rng.random())))
                    launched, last_fault = launched + 1, now
                    if launched % 50 == 0:
                        print(f"{self._setup}: fault {launched} of {len(plan)}", flush=True)
                for fault in [fault for fault in going if fault.done()]:
                    going.remove(fault)
                    fault.result()
                if now - last_start > _BETWEEN_STARTS and not self.faults.wants_lull:
                    last_start = now
                    with self.traffic.through_outages():
                        if runs.incomplete().count() < MOST_IN_FLIGHT:
                            self.traffic.start()
                self._go_on()
        self.calm_since = time.time()

    def _go_on(self):
        if not self.faults.wants_lull:
            self.traffic.act()
        with self.traffic.through_outages():
            self.watch.look()
        time.sleep(0.1)

    def _settle(self):
        """Until all is done, or nothing but the clock has moved for too long."""
        for name in self.site.clusters:
            file("took a task", name).unlink(missing_ok=True)
        count, moved = 0, time.monotonic()
        while time.monotonic() - moved < self._options.patience:
            self._go_on()
            if max(self.watch.ticks, default=0) > self.calm_since:
                file("no more ticks").touch()
            self.deaf_clusters -= {marker.name for marker in file("took a task").iterdir()}
            with self.traffic.through_outages():
                if self.deaf_clusters:
                    broker.send("")
                elif file("no more ticks").exists() and not self._has_work():
                    time.sleep(0.3)  # for a tick under way, and for the late commits of cancelled and thawed steps
                    if not self._has_work():
                        break
                if (now := Checkpoint.objects.exclude(run__graph="chaos_clock").count()) != count:
                    count, moved = now, time.monotonic()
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
