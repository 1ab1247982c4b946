"""Measures agentflow beside LangGraph, DBOS and the bare driver, and prints a Markdown table. Linux only.

    pip install -e ".[postgres]" --group peers
    python -m tests.benchmarks [ROW ...] [--repeat N] [--only agentflow]

Method. The command starts its own PostgreSQL, with fsync and synchronous_commit on. Each contender has a process and a
database of its own, and warms up before it is timed. A row's contenders take turns, one trial each, and are frozen in
between, so that nobody polls beside a rival. Figures are medians of the trials, but a peak, a most or a slowest is the
highest of them. Every result is checked, off the clock: a wrong one fails the row and the command. A missed target only
shows in the table.

LangGraph runs with durability="sync", so that it too commits a step before the next begins. "The cluster" is a real
qcluster: 2 workers, the ORM broker, poll=0.01, queue_limit=1, persistent connections, DEBUG off. CONCURRENCY is the
default, 8, unless a row says otherwise. A copy is a real run's rows in every table, repeated in SQL under new ids.

What is timed:

step      One whole run of a 200-step loop in the caller's process (`runs.invoke`), its start and end included, divided
          by 200. The bare driver inserts a checkpoint and makes a fenced update, in one transaction.
insert    The same, and each step inserts a row in the transaction that records it, under READ COMMITTED. The tables
          have the same columns and indexes. agentflow writes through Django's ORM, and DBOS in plain SQL.
sqlite    The same as `step`, on a file in WAL mode with synchronous=FULL.
queue     From the first of 500 starts, made one by one, until a poll every 20 ms finds all runs finished. agentflow has
          the cluster; DBOS two worker processes that poll every 10 ms. LangGraph has no queue and pays for none: two
          processes each invoke 250 runs.
fanout    From starting a run to having its result: 100 branches sleep 50 ms, and a join adds them up. agentflow starts
          on the idle cluster, CONCURRENCY 25, and is polled every 5 ms. LangGraph runs in the caller's process.
writers   agentflow's side of `fanout` with atomic branches that each insert a row through the ORM and then sleep, so
          they hold a transaction for their 50 ms. Beside it are the same atomic branches with no query.
growth    One run of 1,000 steps that each append 1 KB of English. Size is the growth of all tables with their indexes
          and TOAST. First and last are the median times between the starts of the first and of the last 50 steps.
          A load reads the whole list afresh, at the end or at step 500. DBOS keeps no state, so it reads step outputs.
answer    From the answering call to the first line of the next step, the median of 10. Each answer comes 0.3 to 0.4 s
          after the question, when agentflow's worker has stopped looking and must be woken through the broker. DBOS's
          workflow waits in `recv` on a live thread.
untuned   agentflow's side of `answer`, on a qcluster with django-q2's default workers, queue_limit and polling (0.2 s).
          The median and the slowest of 20 answers, each at a random moment 0.4 to 1.4 s after the question.
fair      Two clusters work on a map of 2,000 and a backlog (copies) of at least 5,000 one-step runs. Each of those
          steps and branches is atomic=False and sleeps 100 ms. A round starts 10 runs of the backlog's graph in a lane
          of their own, approves a waiting run of that graph, and starts a run of 5 trivial steps of another graph. Only
          those 10 have any option. Each of the three is timed from its first call until a poll every 10 ms finds it
          finished. There are 5 rounds from when the map has split, or fewer if half of it or the backlog runs out.
rate      750 one-step runs, committed together, pass Limit(rate=50) on two clusters. Each step's first line reads the
          clock. The most is over every window of 1 s. The mean is 700 over the time from the 50th start to the last.
slow      From the first of 1,000 starts, made one by one, until all are finished: one atomic=False step of 5 s each, on
          the cluster, CONCURRENCY 500. Connections and memory (PSS) are sampled peaks over all the cluster's processes.
clusters  From the commit of 256 runs for each idle cluster until all are finished: one atomic=False step of 0.5 s each,
          so a cluster can do 32 a second at best. The clusters' CPU is that of their own processes meanwhile. The
          machine's is the busy share of all cores, with PostgreSQL and anything else that is running.
claim     A worker's claim of one due run (the median of 50) and of eight (of 15), called in the engine: on tables that
          hold only those runs; beside 100,000 runs (copies) in the line of a rate that is used up; and among 100,000
          due runs (copies) in 10,000 lanes, where each run claimed must be of another lane.
scale     On empty tables, and beside 1,000,000 finished and 100,000 waiting runs (copies): `step`;
          a worker's claim of one due run; the queries that a worker's sweeper repeats; and the full sweep, which
          `manage.py agentflow sweep` makes. Claims and sweeps have no public call, so this row reaches into the engine.
map       One whole `runs.invoke` of a map of trivial steps with its join, over 1,000 and, once, over 10,000 items.
          A branch is the larger run's time divided by 10,000, and the step beside it is that of `step`. The larger map
          also runs once on the cluster, from its start until a poll finds it finished.
agent     See ours_agents.py: a scripted pydantic-ai agent makes 20 and 200 tool calls, wrapped and bare.
tokens    One whole `runs.invoke` of a step that emits 10,000 tokens as fast as it can, and the transactions that wrote
          anything meanwhile. The bare driver commits one insert for each token.
idle      The statements that PostgreSQL receives in 5 s from the cluster with nothing to do, by pg_stat_statements.
          Its code declares limits, so its workers look after their lines too.
"""

import argparse
import os
import platform
import signal
import sys
import time
from importlib.metadata import PackageNotFoundError, version

from tests.benchmarks import report
from tests.benchmarks.rows import ROWS
from tests.benchmarks.turns import ContenderFailed, take_turns
from tests.benchmarks.workloads import connect
from tests.support.postgres import PostgresServer

PEERS = ("langgraph", "langgraph-checkpoint-postgres", "langgraph-checkpoint-sqlite", "dbos")
SERVER_SETTINGS = {
    "synchronous_commit": "on",
    "max_wal_size": "8GB",  # with the next, keeps one contender's checkpoint out of another's turn
    "checkpoint_timeout": "1h",
    "shared_preload_libraries": "pg_stat_statements",
    "pg_stat_statements.track": "none",  # only the idle row turns it on
}


def parse_arguments():
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="the rows to measure (default: all)")
    parser.add_argument(
        "--repeat", type=int, metavar="N", help="trials of each contender (default: 5; slow rows 3 or 1)"
    )
    parser.add_argument("--only", choices=["agentflow"], help="skip the peers and the bare driver")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.rows if name not in ROWS]:
        parser.error(f"There is no row {unknown[0]!r}. Choose from: {', '.join(ROWS)}.")
    if arguments.repeat is not None and arguments.repeat < 1:
        parser.error("--repeat must be 1 or more.")
    packages = ("django", "django-q2", "psycopg", *(() if arguments.only else PEERS))
    try:
        arguments.versions = [f"{name} {version(name)}" for name in packages]
    except PackageNotFoundError as error:
        parser.error(f'{error.name} is not installed. Run: pip install -e ".[postgres]" --group peers')
    return arguments


def silence_peers():
    """Both are silent by default, and the caller's environment must not change that."""
    for name in [name for name in os.environ if name.startswith(("LANGSMITH_", "LANGCHAIN_", "DBOS_", "OTEL_"))]:
        del os.environ[name]
    os.environ["LANGSMITH_TRACING"] = "false"


def unwind(number, frame):
    """Exits by way of the `with` blocks that stop servers and clusters, which a second signal must not cut short."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit(128 + number)


def main():
    arguments = parse_arguments()
    silence_peers()
    signal.signal(signal.SIGTERM, unwind)
    load, durations, failed = os.getloadavg()[0], [], False
    with PostgresServer(fsync=True, **SERVER_SETTINGS) as server:
        with connect(server.url) as db:
            postgres = db.info.parameter_status("server_version").split()[0]
        report.show(report.HEADINGS, report.RULE)
        for name in dict.fromkeys(arguments.rows or ROWS):
            row, began = ROWS[name], time.monotonic()
            contenders = {key: one for key, one in row.contenders.items() if one.is_ours or not arguments.only}
            try:
                samples = take_turns(contenders, server.url, arguments.repeat or row.repeat)
                report.show(*report.lines(name, row, samples))
            except ContenderFailed as error:
                print(error, file=sys.stderr)
                report.show(report.failure(name))
                failed = True
            durations.append(f"{name} {time.monotonic() - began:.0f}")
    print(f"\n{len(os.sched_getaffinity(0))} cores ({platform.machine()}), load {load:.1f} at the start.")
    print(f"Python {platform.python_version()}, PostgreSQL {postgres}, {', '.join(arguments.versions)}.")
    print(f"Seconds taken: {', '.join(durations)}.")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
