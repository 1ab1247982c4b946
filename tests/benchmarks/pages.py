"""Times the pages on a large database: `python -m tests.benchmarks.pages [sqlite|postgres] [SHRINK]`.

It holds 100,000 runs, 10,000 open and 200,000 answered questions, and one run of 5,000 checkpoints. Equal shares of the
open questions are put to a group, to a named person and a guest, to whoever has the permission, and to a group after an
edit and one approval of two. All are in the inbox of the user who loads the pages, one of 5,000 users. Another has been
asked nothing. SHRINK divides those numbers, for a quick look.

The engine makes the long run and one run of each other sort, whose rows are then copied under new ids. Of the answered
questions, 190,000 belong to one run. A time covers the whole request through Django's test client, with rendering and
without a network, and a POST is rolled back. It exits with 1 if a median passes 300 ms.
"""

import os
import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from statistics import median
from urllib.parse import urlencode
from uuid import UUID

import django

from tests.support.cluster import django_env, migrate
from tests.support.databases import postgres_database, sqlite_database
from tests.support.postgres import PostgresServer

SHRINK = int(sys.argv[2]) if __name__ == "__main__" and sys.argv[2:] else 1
RUNS, QUESTIONS, ANSWERED, CHECKPOINTS, USERS = (size // SHRINK for size in (100_000, 10_000, 200_000, 5_000, 5_000))
REPEATS, LIMIT_MS, BATCH = 9, 300, 1000
GUEST = "ann@example.com"


def graphs():
    from decimal import Decimal
    from typing import Annotated, TypedDict

    from django.contrib.auth import get_user_model

    from agentflow import END, START, Graph, Guest, Review, append, register

    class State(TypedDict, total=False):
        amount: Decimal
        turns: int
        log: Annotated[list[str], append]

    for name, how in {
        "payment": {"assign": "managers"},
        "named": {"assign": lambda: [*get_user_model().objects.filter(is_superuser=True), Guest(GUEST)]},
        "unassigned": {},
        "seconded": {"assign": "managers", "quorum": 2},
    }.items():
        ask = Review("Pay ${amount}?", edit=["amount"], when=lambda amount: amount > 100, allow_starter=False,
                     deadline=timedelta(days=30), bulk=True, **how)  # fmt: skip
        graph = Graph(name, State, inputs=["amount"])
        graph.add("check", lambda: {"log": ["checked"]})
        graph.add("pay", lambda amount: {"log": ["paid"]}, approval=ask)
        graph.edge(START, "check", "pay", END)
        register(graph)

    long = Graph("long", State, max_steps=2 * CHECKPOINTS)
    long.add("turn", lambda turns=0: {"turns": turns + 1, "log": [f"Turn {turns} went well."]})
    long.edge(START, "turn")
    long.route("turn", lambda turns: END if turns == CHECKPOINTS else "turn", ["turn", END])
    register(long)


def multiply(run, count, *, only_questions=False):
    """Copies every row of a run, or adds copies of its questions to it."""
    from agentflow.models import Checkpoint, PendingResponse, Run, Tag
    from agentflow.models.assignee import Assignee
    from agentflow.models.base import new_id
    from agentflow.models.decision import Decision
    from agentflow.models.editor import Editor
    from agentflow.models.event import Event

    roots = {Run: "root", Checkpoint: "root", Event: "root", PendingResponse: "root", Tag: "run"}
    roots |= {Assignee: "pending__root", Decision: "pending__root", Editor: "root"}
    if only_questions:
        roots = {model: roots[model] for model in (PendingResponse, Assignee, Decision)}
    rows = {model: list(model.objects.filter(**{root: run}).order_by("pk").values()) for model, root in roots.items()}
    ids = [row["id"] for found in rows.values() for row in found if isinstance(row["id"], UUID)]
    for done in range(0, count, BATCH):
        copies = {model: [] for model in rows}
        for number in range(done, min(count, done + BATCH)):
            renamed = {pk: new_id() for pk in ids}
            for model, found in rows.items():
                for row in found:
                    copy = {name: renamed.get(value, value) for name, value in row.items()}
                    copy["id"] = renamed.get(row["id"])
                    for name in ("created_at", "closed_at"):
                        if copy.get(name):
                            copy[name] += timedelta(microseconds=number)
                    if "thread" in copy:
                        copy["thread"] = f"{run.thread}-{number}"
                    copies[model].append(model(**copy))
        for model, instances in copies.items():
            model.objects.bulk_create(instances)


def fill():
    from django.contrib.auth import get_user_model
    from django.db import connection, transaction

    from agentflow import reviews, runs
    from tests.support.factories import SuperuserFactory, UserFactory

    graphs()
    get_user_model().objects.bulk_create(UserFactory.build_batch(USERS - 22))
    manager, clerk = SuperuserFactory(groups=["managers"]), UserFactory()
    editor, approver, *_ = UserFactory.create_batch(20, groups=["managers"])

    def start(graph, thread, amount=500):
        return runs.invoke(graph, {"amount": amount}, thread=thread, by=clerk)

    small, decided = start("payment", "small", 5), start("payment", "decided")
    reviews.answer(decided.pending.get(), by=manager)
    runs.advance(decided)
    waiting = [start(graph, "waiting") for graph in ("payment", "named", "unassigned", "seconded")]
    seconded = runs.advance(runs.edit(waiting[-1], {"amount": 600}, by=editor))
    reviews.answer(seconded.pending.get(), by=approver)
    with transaction.atomic():
        multiply(small, RUNS - 2 * QUESTIONS - 2)
        multiply(decided, QUESTIONS - 1)
        multiply(decided, ANSWERED - QUESTIONS, only_questions=True)
        for run in waiting:
            multiply(run, QUESTIONS // len(waiting) - 1)
    looped = runs.invoke("long", thread="long")
    assert reviews.waiting_for(manager).count() == QUESTIONS
    if connection.vendor == "postgresql":  # which gathers statistics by itself, as SQLite does not
        with connection.cursor() as cursor:
            cursor.execute("ANALYZE")
    return manager, clerk, waiting[1], looped


def addresses(manager, clerk, waiting, looped):
    """Each is a URL, or a URL with who sends it and what they post."""
    from agentflow import Guest, reviews

    pending = waiting.pending.get()
    ids = list(reviews.waiting_for(manager).filter(graph="payment").values_list("pk", flat=True)[:25])
    middle = looped.checkpoints.order_by("pk")[CHECKPOINTS // 2]
    inbox, admin = "/agentflow/inbox/", "/admin/agentflow/"
    return {
        "Admin index": "/admin/",
        "Inbox": inbox,
        "Inbox, last page": f"{inbox}?page={QUESTIONS // 25}",
        "Inbox, search": f"{inbox}?q=pay&workflow=payment",
        "Inbox, decided": f"{inbox}?tab=decided",
        "Inbox, all open": f"{inbox}?tab=open",
        "Inbox, all open, last page": f"{inbox}?tab=open&page={QUESTIONS // 25}",
        "Inbox, all open, search": f"{inbox}?tab=open&q=pay&workflow=payment",
        "Inbox of someone never asked": (inbox, clerk, None),
        "Review": f"{inbox}{pending.pk}/",
        "Review, claiming": (f"{inbox}{pending.pk}/", manager, {"claim": "take"}),
        "Review, approving": (f"{inbox}{pending.pk}/", manager, {"decision": "approve"}),
        "Reassign": f"{inbox}{pending.pk}/reassign/",
        "25 together": f"{inbox}together/?{urlencode({'id': ids}, True)}",
        "A guest's review": (reviews.link(pending, Guest(GUEST)), None, None),
        "Run list": f"{admin}run/",
        "Run list, filtered": f"{admin}run/?status__exact=waiting&graph=payment",
        "Run list, search": f"{admin}run/?q=small-4242",
        "Run list, search for an amount": f"{admin}run/?q=3720",
        "Response list": f"{admin}pendingresponse/",
        "Response list, search": f"{admin}pendingresponse/?q=warranty",
        "Response list, nobody can answer": f"{admin}pendingresponse/?answerers=nobody",
        "Tag list": f"{admin}tag/",
        "Tag list, search": f"{admin}tag/?q=small-4242",
        "Overview": f"{admin}run/overview/",
        "Overview of a graph": f"{admin}run/overview/?graph=payment",
        "Waiting run": f"{admin}run/{waiting.pk}/change/",
        "Long run": f"{admin}run/{looped.pk}/change/",
        "Long run, rewound": f"{admin}run/{looped.pk}/change/?at={middle.pk}&before={middle.pk}",
        "Long run, fork form": f"{admin}run/{looped.pk}/fork/{middle.pk}/",
    }


def measure(manager, clerk, waiting, looped):
    from django.db import connection, transaction
    from django.test import Client
    from django.test.utils import CaptureQueriesContext

    clients, medians = {user: Client(SERVER_NAME="localhost") for user in (manager, clerk, None)}, []
    for user in (manager, clerk):
        clients[user].force_login(user)

    def load(url, user=manager, data=None):
        if data is None:
            assert clients[user].get(url).status_code == 200, url
            return
        with transaction.atomic():
            assert clients[user].post(url, data).status_code == 302, url
            transaction.set_rollback(True)

    print(f"| Page ({connection.vendor}) | Queries | Median, ms | Slowest, ms |\n|---|--:|--:|--:|")
    for name, given in addresses(manager, clerk, waiting, looped).items():
        request = given if isinstance(given, tuple) else (given,)
        with CaptureQueriesContext(connection) as queries:
            load(*request)
        count, times = len(queries), []
        for _ in range(REPEATS):
            began = time.perf_counter()
            load(*request)
            times.append(1000 * (time.perf_counter() - began))
        medians.append(median(times))
        print(f"| {name} | {count} | {medians[-1]:.0f} | {max(times):.0f} |", flush=True)
    print(f"\nLoad average at the end: {os.getloadavg()[0]:.1f}, on {os.cpu_count()} cores.")
    connection.close()
    return max(medians) < LIMIT_MS


def main(vendor="sqlite"):
    with ExitStack() as stack:
        if vendor == "postgres":
            url = stack.enter_context(postgres_database(stack.enter_context(PostgresServer()).url))
        else:
            url = stack.enter_context(sqlite_database())
        migrate(url)
        os.environ.update(django_env(url))
        django.setup()
        return 0 if measure(*fill()) else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:2]))
