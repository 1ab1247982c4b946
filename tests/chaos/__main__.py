"""Drives runs on two real clusters while breaking them, then checks the promises against the business tables."""

import argparse
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

import django

from tests.support.cluster import Cluster, django_env, migrate
from tests.support.databases import postgres_database, sqlite_database
from tests.support.postgres import PostgresServer
from tests.support.processes import ROOT, ProcessGroup, free_port

SETUPS = ("postgres-orm", "postgres-redis", "sqlite-orm")
FAULTS = ("kill-before-commit", "freeze", "kill-cluster", "drop", "kill-after-commit", "double", "restart-postgres")
LEASE = 2


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--setup", choices=SETUPS, help="a database and a broker (default: each in turn)")
    parser.add_argument("--seed", type=int, default=1, help="fixes the inputs and the order of faults, not the timing")
    parser.add_argument("--runs", type=int, default=700, help="for each setup")
    parser.add_argument("--faults", type=int, default=70, help="for each setup")
    parser.add_argument("--only", choices=FAULTS, nargs="+", default=FAULTS, help="the kinds of fault")
    parser.add_argument("--patience", type=float, default=60, help="seconds without progress that count as stranded")
    parser.add_argument("--without-fence", action="store_true", help="break the engine, to show that this can fail")
    options = parser.parse_args()
    if options.runs < 1 or options.faults < 1:
        parser.error("--runs and --faults must be 1 or more.")
    if options.setup:
        return run(options)
    # django-q2 reads its broker once, at import, so each setup needs a process of its own.
    command = [sys.executable, "-m", "tests.chaos", *sys.argv[1:], "--setup"]
    failed = [setup for setup in SETUPS if subprocess.run([*command, setup], cwd=ROOT, check=False).returncode]
    return 1 if failed else 0


def run(options):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="agentflow-chaos-"))
        postgres = None if options.setup.startswith("sqlite") else stack.enter_context(PostgresServer())
        url = stack.enter_context(postgres_database(postgres.url) if postgres else sqlite_database())
        broker = start_redis(stack, folder) if options.setup.endswith("redis") else {}
        migrate(url)
        settings = {
            "flows": ["tests.chaos.flows"],
            "agentflow": {"LEASE": LEASE, "CONCURRENCY": 4},
            "q_cluster": {"workers": 2, "log_level": "ERROR", **broker},
        }
        os.environ.update(django_env(url, **settings), CHAOS_FOLDER=folder)
        settings["q_cluster"]["log_level"] = "INFO"  # a cluster is known to be ready by its log
        env = {"CHAOS_WITHOUT_FENCE": "1" if options.without_fence else ""}
        clusters = [Cluster(url, env=env, **settings) for _ in range(2)]
        for cluster in clusters:
            stack.callback(cluster.close)
            cluster.start(wait=cluster is clusters[-1])
        django.setup()
        from tests.chaos.trial import trial

        return trial(options, clusters, postgres)


def start_redis(stack, folder):
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]
    stack.enter_context(ProcessGroup(command, ready="Ready to accept connections"))
    return {"orm": None, "redis": {"host": "127.0.0.1", "port": port}}


if __name__ == "__main__":
    sys.exit(main())
