"""Loads a fixture, migrates it, and reports all that today's code makes of it. The tests judge the report."""

import json
import os
import time
from pathlib import Path

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, transaction
from django.db.models import Q
from django.test import Client
from django.urls import reverse
from django_q.models import Failure, OrmQ

from agentflow import runs
from agentflow.models import Checkpoint, PendingResponse, Run
from agentflow.testing import drain
from tests.bank.models import Ledger
from tests.released import flows, reading, rows
from tests.released.stories import STORIES, approve_what_is_open, first_run
from tests.support.cluster import Cluster
from tests.support.matrix import rounds
from tests.support.waiting import wait_until


def main(path):
    fixture = json.loads(Path(path).read_text())
    threads = fixture["threads"]
    rows.load(fixture["migration"], fixture["tables"])
    call_command("migrate", verbosity=0)
    report = {"read": reading.read(threads), "pages": dict(visit_pages())}

    asked = list(PendingResponse.objects.values_list("pk", flat=True))
    message = OrmQ.objects.get()
    with Cluster(os.environ["TEST_DATABASE_URL"], flows=[flows]) as cluster:
        try:
            # The broker forgets a message once its task has ended.
            wait_until(lambda: not OrmQ.objects.filter(pk=message.pk).exists(), what="the old message to be taken")
            call_command("agentflow", "sweep")
            settle()
            report["rests"] = reading.statuses(threads)
            for thread in threads:
                STORIES[thread].act(first_run(thread))
            settle()
            while approve_what_is_open():
                settle()
        finally:
            print(cluster.output())
        report["message"] = [line for line in cluster.output().splitlines() if message.name() in line]
    report["failed tasks"] = list(Failure.objects.values_list("result", flat=True))
    drain(advance=flows.AGES)

    report["ends"] = reading.statuses(threads)
    report["errors"] = [f"{run.thread}: {run.error or run.reason}" for run in runs.incomplete()]
    report["rows"] = {thread: sorted(map(describe, Ledger.objects.filter(key=thread))) for thread in threads}
    new = PendingResponse.objects.exclude(pk__in=asked).exclude(kind="interrupt")
    report["asks"] = {thread: new.filter(run__thread=thread).count() for thread in threads}
    erased = map(runs.erase, Run.objects.filter(parent=None))
    report["erased"] = sorted({(str(run.state), run.reason, run.thread in threads) for run in erased})
    return report


def describe(entry):
    return f"{entry.note} {entry.amount}" if entry.amount else entry.note


def settle():
    wait_until(lambda: not Run.objects.filter(Q(leased=True) | Q(due__lte=time.time())).exists(), what="an idle worker")


def status_of(client, address):
    """A child's page leads to its top-level run's. Any other redirect, such as to the login page, is reported."""
    response = client.get(address)
    if response.status_code == 302 and response.url.startswith(reverse("admin:agentflow_run_changelist")):
        response = client.get(response.url)
    return response.status_code


def some_keys(model):
    """All of them, except that the short matrix takes a third on PostgreSQL."""
    keys = list(model.objects.order_by("pk").values_list("pk", flat=True))
    return keys if connection.vendor == "sqlite" else keys[: rounds(len(keys))]


@transaction.atomic
def visit_pages():
    """Each address with its status. The sessions and the superuser are rolled back."""
    root = Client(SERVER_NAME="localhost")
    root.force_login(User.objects.create(username="root", is_staff=True, is_superuser=True))
    visits = [(root, reverse(f"admin:agentflow_{page}")) for page in ("run_changelist", "run_graphs")]
    visits += [(root, reverse(f"agentflow:api-{page}")) for page in ("runs", "tags", "graphs")]
    for pk in some_keys(Run):
        pages = ("admin:agentflow_run_change", "agentflow:api-run", "agentflow:api-history", "agentflow:api-events")
        visits += [(root, reverse(page, args=[pk])) for page in pages]
    visits += [(root, reverse("agentflow:api-checkpoint", args=[pk])) for pk in some_keys(Checkpoint)]
    for user in User.objects.filter(username__in=["ben", "cfo"]):
        client = Client(SERVER_NAME="localhost")
        client.force_login(user)
        visits += [(client, reverse(page)) for page in ("agentflow:inbox", "agentflow:api-questions")]
        for status in ("open", "answered", "withdrawn"):
            for question in client.get(reverse("agentflow:api-questions"), {"status": status}).json()["results"]:
                visits += [
                    (client, reverse(f"agentflow:{page}", args=[question["id"]])) for page in ("review", "api-question")
                ]
    found = [(address, status_of(client, address)) for client, address in visits]
    transaction.set_rollback(True)
    return found
