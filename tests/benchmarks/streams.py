"""Many open event streams under uvicorn: how many database connections they use, and how late events arrive.

    python -m tests.benchmarks.streams [--streams 200] [--events 2000] [--rate 100]

Each stream follows a run of its own, and all connect at the same moment. The server is one uvicorn process behind
GZipMiddleware, with ATOMIC_REQUESTS, on a throwaway PostgreSQL. Events are committed to random runs at a steady rate.
An event's delay runs from just before its transaction to its arrival at the client.
It exits with 1 if a target is missed.
"""

import argparse
import json
import os
import random
import statistics
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import django
import psycopg
import requests

from tests.api.servers import Server, events
from tests.support.cluster import django_env, migrate
from tests.support.databases import postgres_database
from tests.support.postgres import PostgresServer
from tests.support.waiting import wait_until

MOST_CONNECTIONS, LONGEST_MEDIAN_MS = 20, 300
FLOWS = ["tests.api.flows"]


class Sessions(threading.Thread):
    """Counts the web server's database connections every 5 ms."""

    def __init__(self, url, ours):
        super().__init__(daemon=True)
        self.url, self.ours, self.counts, self.done = url, ours, [], threading.Event()

    def run(self):
        sql = """SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()
                 AND backend_type = 'client backend' AND pid NOT IN (pg_backend_pid(), %s)"""
        with psycopg.connect(self.url, autocommit=True) as connection:
            while not self.done.wait(0.005):
                self.counts.append(connection.execute(sql, [self.ours]).fetchone()[0])


def listen(url, auth, barrier, opened):
    """Follows a run to its end, reconnecting as an EventSource would. Returns the delays of its emitted events."""
    last, delays = 0, []
    barrier.wait()
    while True:
        headers = {"Accept": "text/event-stream", "Last-Event-ID": str(last)}
        with requests.get(url, auth=auth, headers=headers, stream=True, timeout=120) as response:
            assert response.status_code == 200, response.text
            for event in events(response.iter_content(None)):
                assert event["seq"] == last + 1
                last = event["seq"]
                opened.add(url)
                if event["kind"] == "custom":
                    delays.append(time.time() - event["data"]["sent"])
                if event["kind"] == "cancelled":
                    return delays


def publish(followed, count, rate):
    """Commits events as a step's `emit` would, with no worker to compete for the processors."""
    from agentflow.engine.tree.transaction import locked

    chosen, began = random.Random(1).choices(followed, k=count), time.monotonic()
    for number, run in enumerate(chosen):
        time.sleep(max(0, began + number / rate - time.monotonic()))
        sent = time.time()
        with locked(run) as (tree, current):
            tree.log(current, "custom", {"sent": sent})
    return count / (time.monotonic() - began)


def measure(url, options):
    from django.db import connection

    from agentflow import runs
    from tests.support.factories import PASSWORD, UserFactory

    auth = (UserFactory(permissions=["view_run"]).username, PASSWORD)
    followed = [runs.start("api_chat") for _ in range(options.streams)]
    sessions, opened = Sessions(url, connection.connection.info.backend_pid), set()
    with ThreadPoolExecutor(options.streams) as pool, Server("uvicorn", url) as server:
        sessions.start()
        barrier = threading.Barrier(options.streams)
        clients = [
            pool.submit(listen, f"{server.api}/runs/{run.pk}/events/", auth, barrier, opened) for run in followed
        ]
        wait_until(lambda: len(opened) == options.streams, timeout=120)
        connecting = len(sessions.counts)
        rate = publish(followed, options.events, options.rate)
        steady = sessions.counts[connecting:]
        for run in followed:
            runs.cancel(run)
        delays = [1000 * delay for client in clients for delay in client.result()]
        sessions.done.set()
        sessions.join()
    connection.close()
    assert len(delays) == options.events
    return {
        "streams": options.streams,
        "events": len(delays),
        "events_per_second": round(rate),
        "peak_connections": max(sessions.counts),
        "median_connections_once_open": statistics.median(steady),
        "median_delay_ms": round(statistics.median(delays)),
        "p95_delay_ms": round(statistics.quantiles(delays, n=20)[-1]),
        "load_average": round(os.getloadavg()[0], 1),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=200)
    parser.add_argument("--events", type=int, default=2000)
    parser.add_argument("--rate", type=float, default=100, help="events a second, over all runs")
    options = parser.parse_args()
    with PostgresServer(fsync=True) as postgres, postgres_database(postgres.url) as url:
        migrate(url)
        os.environ.update(django_env(url, flows=FLOWS, q_cluster={"log_level": "WARNING"}))
        django.setup()
        figures = measure(url, options)
    print(json.dumps(figures, indent=2))
    return figures["peak_connections"] > MOST_CONNECTIONS or figures["median_delay_ms"] > LONGEST_MEDIAN_MS


if __name__ == "__main__":
    sys.exit(main())
