"""Chats under uvicorn, on a tuned cluster: the time before the first token, and the connections of open chats.

    python -m tests.benchmarks.chats [--turns 30] [--chats 200]

The server is one uvicorn process behind GZipMiddleware, with ATOMIC_REQUESTS, on a throwaway PostgreSQL. The model
gives its first token at once and its second much later, so all the time from the request to that token is ours.
Then every chat sends a message at the same moment, and stays open until a manager's answer comes. The target for
connections counts the web server's and the cluster's together.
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

from tests.api.servers import Server
from tests.benchmarks.host import TUNED
from tests.support.cluster import Cluster, django_env, migrate
from tests.support.databases import postgres_database
from tests.support.postgres import PostgresServer
from tests.support.waiting import wait_until

MOST_CONNECTIONS, LONGEST_MEDIAN_MS = 25, 150
FLOWS = ["tests.agents.chat.flows"]
WARM_UP = 4


class Sessions(threading.Thread):
    """Counts the web server's and the cluster's database connections every 5 ms."""

    def __init__(self, url):
        super().__init__(daemon=True)
        self.url, self.counts, self.done = url, [], threading.Event()

    def run(self):
        # All but this process's own count, since a worker's listener gives itself another name.
        sql = """SELECT count(*) FILTER (WHERE application_name = 'web'),
                 count(*) FILTER (WHERE application_name NOT IN ('web', 'benchmark'))
                 FROM pg_stat_activity WHERE backend_type = 'client backend'"""
        with psycopg.connect(self.url, autocommit=True) as connection:
            while not self.done.wait(0.005):
                self.counts.append(connection.execute(sql).fetchone())


def signed_in():
    from django.test import Client

    from tests.agents.chat.talking import headers_for
    from tests.support.factories import UserFactory

    client = Client()
    client.force_login(UserFactory())
    return headers_for(client.session.session_key)


def say(url, headers, text, chat):
    from tests.agents.chat.talking import chunks, message_body

    body = message_body("vercel", text, chat=chat)
    with requests.post(url, json=body, headers=headers, stream=True, timeout=300) as response:
        assert response.status_code == 200, response.text
        yield from chunks(response.iter_content(None))


def first_tokens(url, turns):
    """One conversation, so that the history grows."""
    headers, to_model, to_client, pauses = signed_in(), [], [], random.Random(1)
    for _ in range(WARM_UP + turns):
        time.sleep(pauses.uniform(0.2, 0.4))  # out of step with every poll
        began = time.time()
        reply = say(url, headers, "time 0.4", "timed")
        token = next(chunk["delta"] for chunk in reply if chunk["type"] == "text-delta")
        to_client.append(1000 * (time.time() - began))
        to_model.append(1000 * (float(token.split()[0]) - began))
        assert list(reply)[-1]["type"] == "finish"
    return {
        "median_ms": round(statistics.median(to_client[WARM_UP:])),
        "p95_ms": round(statistics.quantiles(to_client[WARM_UP:], n=20)[-1]),
        "median_ms_before_the_model": round(statistics.median(to_model[WARM_UP:])),
    }


def open_chats(url, database_url, count):
    from agentflow import reviews
    from tests.support.factories import UserFactory

    manager, users = UserFactory(groups=["managers"]), [signed_in() for _ in range(count)]
    barrier, waiting = threading.Barrier(count), []

    def chat(headers):
        barrier.wait()
        results = []
        for chunk in say(url, headers, "refund it", "open"):
            if chunk.get("messageMetadata", {}).get("state") == "waiting":
                waiting.append(headers)
            results += [chunk["output"]] if "output" in chunk else []
        return results

    sessions = Sessions(database_url)
    sessions.start()
    with ThreadPoolExecutor(count) as pool:
        chats = [pool.submit(chat, headers) for headers in users]
        wait_until(lambda: len(waiting) == count, timeout=200)
        opened = len(sessions.counts)
        time.sleep(3)
        quiet = sessions.counts[opened:]
        for pending in list(reviews.waiting_for(manager)):
            reviews.answer(pending, by=manager)
        assert [one.result() for one in chats] == [["Refunded."]] * count
    sessions.done.set()
    sessions.join()
    web, cluster = zip(*sessions.counts, strict=True)
    assert max(web) and max(cluster), "The connections were not told apart."
    return {
        "chats": count,
        "peak_connections": max(web),
        "median_while_waiting": statistics.median(own for own, _ in quiet),
        "clusters_peak": max(cluster),
        "peak_of_both": max(map(sum, sessions.counts)),
    }


def measure(database_url, options):
    from django.db import connection

    web = Server("uvicorn", database_url, settings="tests.agents.chat.host", flows=FLOWS)
    web.env["PGAPPNAME"] = "web"
    with web, Cluster(database_url, flows=FLOWS, q_cluster=TUNED, env={"PGAPPNAME": "cluster"}):
        tokens = {kind: first_tokens(f"{web.url}/{kind}/vercel", options.turns) for kind in ("own", "wrapped")}
        load = round(os.getloadavg()[0], 1)
        opened = open_chats(f"{web.url}/own/vercel", database_url, options.chats)
    connection.close()
    return {"first_token": tokens, "load_average": load, "open": opened}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--turns", type=int, default=30, help="how many first tokens to time, for each kind of agent")
    parser.add_argument("--chats", type=int, default=200)
    options = parser.parse_args()
    with PostgresServer(fsync=True) as postgres, postgres_database(postgres.url) as url:
        migrate(url)
        os.environ.update(django_env(url, flows=FLOWS, q_cluster={"log_level": "WARNING"}), PGAPPNAME="benchmark")
        django.setup()
        figures = measure(url, options)
    print(json.dumps(figures, indent=2))
    is_slow = any(kind["median_ms"] > LONGEST_MEDIAN_MS for kind in figures["first_token"].values())
    return is_slow or figures["open"]["peak_of_both"] > MOST_CONNECTIONS


if __name__ == "__main__":
    sys.exit(main())
