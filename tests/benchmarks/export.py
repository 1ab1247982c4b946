"""The time and peak memory of `agentflow export`, in a process of its own, on a throwaway PostgreSQL.

    python -m tests.benchmarks.export [--decisions 200000]

It exits with 1 if a row is missing, or the memory passes its target.
"""

import argparse
import json
import os
import subprocess
import sys
import time

import django

from tests.support.cluster import django_env, migrate
from tests.support.databases import postgres_database
from tests.support.postgres import PostgresServer
from tests.support.processes import ROOT

MOST_MB = 150


def fill(url, count):
    from django.db import connection

    from agentflow import reviews, runs
    from tests.benchmarks import copies, flows

    run = runs.invoke(flows.gated)
    reviews.answer(run.pending.get(), by=None, comment="As agreed with the supplier by phone. " * 5)
    copies.fill(url, {runs.advance(run): count - 1})
    columns = "username, decision, comment, created_at, changed"
    connection.cursor().execute(
        f"""INSERT INTO agentflow_decision (pending_id, {columns}) SELECT question, {columns}
        FROM agentflow_decision, (SELECT id FROM agentflow_pendingresponse) AS asked (question)
        WHERE question <> pending_id; ANALYZE agentflow_decision"""
    )


def export(kind):
    command, began = [sys.executable, "manage.py", "agentflow", "export", "--format", kind], time.monotonic()
    process = subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)
    rows = sum(b"As agreed" in line for line in process.stdout)
    usage = os.wait4(process.pid, 0)[2]
    return {"rows": rows, "seconds": round(time.monotonic() - began, 1), "peak_mb": usage.ru_maxrss // 1024}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--decisions", type=int, default=200_000)
    count = parser.parse_args().decisions
    with PostgresServer() as postgres, postgres_database(postgres.url) as url:
        migrate(url)
        os.environ.update(django_env(url))
        django.setup()
        fill(url, count)
        figures = {kind: export(kind) for kind in ("csv", "jsonl")}
    print(json.dumps(figures, indent=2))
    return any(one["rows"] != count or one["peak_mb"] > MOST_MB for one in figures.values())


if __name__ == "__main__":
    sys.exit(main())
