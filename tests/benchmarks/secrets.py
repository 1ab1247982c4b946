"""What secrets cost, on a throwaway PostgreSQL: a step that writes one, and `agentflow rekey` beside a live cluster.

    python -m tests.benchmarks.secrets [--threads 100000]

It exits with 1 if a figure passes its target, or a run does not complete.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from statistics import median
from subprocess import PIPE
from typing import TypedDict

import django
from cryptography.fernet import Fernet

from agentflow import END, START, Graph, Secret, register
from tests.support.cluster import Cluster, django_env, migrate
from tests.support.databases import postgres_database
from tests.support.postgres import PostgresServer
from tests.support.processes import ROOT

MOST_RATIO, MOST_MB = 1.2, 150
STEPS, ROUNDS = 100, 40
CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}


def loop(name, kind, step):
    graph = Graph(name, TypedDict("Account", {"n": int, "iban": kind}))
    graph.add("step", step)
    graph.edge(START, "step")
    graph.route("step", lambda n: "step" if n < STEPS else END, ["step", END])
    return register(graph)


def write(n):
    return {"n": n + 1, "iban": f"DE{n:020}"}


def read_and_write(n, iban):
    return {"n": n + 1, "iban": f"{iban[:2]}{n:020}"}


def pair(step):
    return loop(f"plain {step.__name__}", str, step), loop(f"secret {step.__name__}", Secret[str], step)


PAIRS = {step.__name__: pair(step) for step in (write, read_and_write)}
GIVEN = {"n": 0, "iban": "DE"}


def step_cost(graphs):
    """The two take turns, so that both meet the same load."""
    from agentflow import runs

    def microseconds(graph):
        began = [clock() for clock in CLOCKS.values()]
        assert runs.invoke(graph, GIVEN).status == "completed"
        return {name: (CLOCKS[name]() - at) / STEPS * 1e6 for name, at in zip(CLOCKS, began, strict=True)}

    rounds = [list(map(microseconds, graphs)) for _ in range(ROUNDS)]
    return {
        name: {
            "plain_us": round(median(plain[name] for plain, _ in rounds)),
            "secret_us": round(median(secret[name] for _, secret in rounds)),
            "ratio": round(median(secret[name] / plain[name] for plain, secret in rounds), 2),
        }
        for name in CLOCKS
    }


def rekey(url, threads, old):
    """Only the data keys of the idle threads are made, since `rekey` reads no other table."""
    from agentflow import runs
    from agentflow.models import Run, keyring
    from agentflow.models.base import new_id
    from agentflow.models.data_key import DataKey

    DataKey.objects.bulk_create((keyring.new_key(new_id()) for _ in range(threads)), batch_size=5000)
    new = Fernet.generate_key().decode()
    both, graph, live = {"KEYS": [new, old]}, PAIRS["read_and_write"][1], []

    def command():
        arguments, env = [sys.executable, "manage.py", "agentflow", "rekey"], django_env(url, agentflow=both)
        return subprocess.Popen(arguments, cwd=ROOT, env=os.environ | env, stdout=PIPE, stderr=PIPE, text=True)

    with Cluster(url, flows=["tests.benchmarks.secrets"], agentflow=both):
        interrupted = command()
        interrupted.stderr.readline()
        interrupted.send_signal(signal.SIGKILL)
        interrupted.wait()
        began, process, peak_kb = time.monotonic(), command(), 0
        while process.poll() is None:
            with open(f"/proc/{process.pid}/status") as status:  # ru_maxrss would count this process's memory too
                peak_kb = max([peak_kb, *(int(line.split()[1]) for line in status if line.startswith("VmHWM"))])
            live.append(runs.start(graph, GIVEN).pk)
            time.sleep(0.25)
        seconds = time.monotonic() - began
        while runs.incomplete().filter(status__in=["queued", "running"]).exists():
            time.sleep(0.1)
    assert command().wait() == 0  # for the runs that this process, which has only the old key, started last
    wrapped = DataKey.objects.values_list("wrapped", flat=True)
    return {
        "opened_by_the_new_key": sum(bool(Fernet(new).decrypt(one)) for one in wrapped.iterator()),
        "seconds": round(seconds, 1),
        "peak_mb": peak_kb // 1024,
        "runs_beside_it": len(live),
        "not_completed": Run.objects.filter(pk__in=live).exclude(status="completed").count(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--threads", type=int, default=100_000)
    threads, old = parser.parse_args().threads, Fernet.generate_key().decode()
    with PostgresServer(fsync=True) as postgres, postgres_database(postgres.url) as url:
        migrate(url)
        os.environ.update(django_env(url, agentflow={"KEYS": [old]}))
        django.setup()
        steps = {name: step_cost(graphs) for name, graphs in PAIRS.items()}
        print(json.dumps(steps, indent=2), flush=True)
        rekeyed = rekey(url, threads, old)
    print(json.dumps(rekeyed, indent=2))
    is_slow = steps["write"]["wall"]["ratio"] > MOST_RATIO
    return is_slow or rekeyed["peak_mb"] > MOST_MB or rekeyed["not_completed"] > 0


if __name__ == "__main__":
    sys.exit(main())
