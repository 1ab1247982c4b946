"""Drives runs on two real clusters while breaking them, then checks the promises against our tables and a gateway's."""

import argparse
import multiprocessing
import sys
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

import django

from tests.chaos import faults, setups
from tests.chaos.sabotage import GUARDS

OLD_GRAPHS = ("order", "content", "payment", "support")
GRAPHS = (*OLD_GRAPHS, "booking", "payout")
USUAL, SABOTAGED = {"faults": 100, "pace": 1, "patience": 60}, {"faults": 8, "pace": 2, "patience": 12}


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add(
        "--setup", choices=setups.SETUPS, nargs="+", default=setups.SETUPS, help="these run side by side (default: all)"
    )
    add("--seed", type=int, default=1, help="fixes the order of faults and the users' dice, not the timing")
    add("--faults", type=int, help="for each setup (default: 100)")
    add("--pace", type=float, help="mean seconds between a setup's faults, if targets allow (default: 1)")
    add("--only", choices=faults.WEIGHTS, nargs="+", metavar="FAULT", help=f"of: {', '.join(faults.WEIGHTS)}")
    add("--graphs", choices=GRAPHS, nargs="+", help="what the users start (default: all that both clusters have)")
    add("--patience", type=float, help="seconds without progress that count as stranded (default: 60)")
    add("--beside", metavar="COMMIT", help="one of the two clusters runs that commit, as in a rolling deploy")
    add("--without", choices=GUARDS, metavar="GUARD", help=f"to show that a check can fail: {', '.join(GUARDS)}")
    options = parser.parse_args()
    parser.set_defaults(**SABOTAGED if options.without else USUAL)
    options = parser.parse_args()
    if min(options.faults, options.pace, options.patience) <= 0:
        parser.error("--faults, --pace and --patience must be more than 0.")
    guard = GUARDS.get(options.without)
    options.graphs = options.graphs or (guard.graphs if guard else OLD_GRAPHS if options.beside else GRAPHS)
    options.only = options.only or (guard.faults if guard else list(faults.WEIGHTS))
    for setup in options.setup:
        if not faults.possible(options.only, setup, options.graphs):
            parser.error(f"{setup} has no target for these faults. Change --only, --setup or --graphs.")
    return options


def main():
    options, began = parse(), time.monotonic()
    if len(options.setup) == 1:
        return show(run(options, *options.setup))
    # django-q2 reads its broker once, at import, so each setup needs a process of its own.
    with ProcessPoolExecutor(len(options.setup), multiprocessing.get_context("fork")) as pool:
        trials = [pool.submit(run, options, setup) for setup in options.setup]
        for trial in trials:
            if not trial.exception():
                show(trial.result())
    figures, breaches = defaultdict(Counter), defaultdict(list)
    for report in [trial.result() for trial in trials]:
        for topic, counts in report["figures"].items():
            figures[topic].update(counts)
        for promise, found in report["breaches"].items():
            breaches[promise] += found
    return show({"title": f"In all, {time.monotonic() - began:.0f} s", "figures": figures, "breaches": breaches})


def run(options, setup):
    with setups.running(
        setup, beside=options.beside, without=options.without, has_agent="support" in options.graphs
    ) as site:
        django.setup()
        from tests.chaos.trial import Trial

        return Trial(options, setup, site).run()


def show(report):
    """Returns the command's exit status."""
    print(f"\n{report['title']}")
    for topic, counts in report["figures"].items():
        total = f"{sum(counts.values())} " if topic in ("faults", "runs", "ticks") else ""
        print(f"  {total}{topic}: {', '.join(f'{count} {name}' for name, count in sorted(counts.items()))}")
    broken = {promise: found for promise, found in report["breaches"].items() if found}
    print(f"  held: {', '.join(promise for promise in report['breaches'] if promise not in broken)}", flush=True)
    for promise, found in broken.items():
        print(f"  {promise}: BROKEN {len(found)} times", *found[:5], sep="\n    ", flush=True)
    return int(bool(broken))


if __name__ == "__main__":
    sys.exit(main())
