"""One setup's trial: traffic on this thread, faults on another, then calm, then the verdict."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from django.db import connection

from agentflow import runs
from agentflow.models import Checkpoint, Run
from tests.bank.models import Ledger
from tests.chaos.faults import Faults
from tests.chaos.promises import PROMISES
from tests.chaos.traffic import Traffic

MOST_IN_FLIGHT = 40


def trial(options, clusters, postgres):
    """Prints what happened, and returns the command's exit status."""
    began = time.monotonic()
    rng = random.Random(f"faults {options.seed} {options.setup}")
    kinds = [kind for kind in options.only if postgres or kind != "restart-postgres"]
    plan = [kinds[number % len(kinds)] for number in range(options.faults)]
    rng.shuffle(plan)
    traffic = Traffic(random.Random(f"traffic {options.seed} {options.setup}"))
    faults = Faults(clusters, postgres, rng)

    with ThreadPoolExecutor(1) as saboteur:
        for number, kind in enumerate(plan, 1):
            print(
                f"{options.setup}: fault {number} of {len(plan)}, {kind}, after {len(traffic.started)} runs", flush=True
            )
            keep_busy(traffic, saboteur.submit(faults.strike, kind), until=options.runs * number // len(plan))
    settle(traffic, options.patience)

    print(f"\n{options.setup}, seed {options.seed}, {time.monotonic() - began:.0f} s")
    summarise(traffic, plan)
    is_broken = judge(traffic)
    connection.close()
    return int(is_broken)


def keep_busy(traffic, fault, *, until):
    """Starts this fault's share of the runs, and one more each second for as long as the fault waits or lasts."""
    last = time.monotonic()
    while not fault.done() or len(traffic.started) < until:
        with traffic.through_outages():
            has_room = len(traffic.started) < until and runs.incomplete().count() < MOST_IN_FLIGHT
            if has_room or time.monotonic() - last > 1:
                traffic.start()
                last = time.monotonic()
        traffic.act()
        time.sleep(0.03)
    fault.result()


def settle(traffic, patience):
    count, moved = 0, time.monotonic()
    while time.monotonic() - moved < patience:
        traffic.act()
        with traffic.through_outages():
            if not (traffic.has_plans or runs.incomplete().exists()):
                break
            if (now := Checkpoint.objects.count()) != count:
                count, moved = now, time.monotonic()
        time.sleep(0.05)
    time.sleep(1)  # for the steps of cancelled runs, and of thawed workers, to try their commits


def summarise(traffic, plan):
    def listed(counter):
        return ", ".join(f"{count} {name}" for name, count in sorted(counter.items()))

    statuses = Counter(Run.objects.filter(parent=None).values_list("status", flat=True))
    repeated = Checkpoint.objects.filter(kind="step", attempt__gt=1).exclude(node="transfer").count()
    print(f"  {len(plan)} faults: {listed(Counter(plan))}")
    print(f"  {len(traffic.started)} runs and {len(traffic.forks)} forks: {listed(statuses)}")
    print(f"  {Checkpoint.objects.count()} checkpoints, {Ledger.objects.count()} business rows")
    print(f"  {repeated} steps committed on a later attempt, not counting the flaky gateway's")
    print(f"  {listed({'answers': len(traffic.answers), **traffic.counts})}")


def judge(traffic):
    is_broken = False
    for promise in PROMISES:
        breaches = list(promise(traffic))
        is_broken |= bool(breaches)
        print(f"  {promise.__name__.replace('_', ' ')}: {f'BROKEN {len(breaches)} times' if breaches else 'held'}")
        for breach in breaches[:5]:
            print(f"    {breach}")
    return is_broken
