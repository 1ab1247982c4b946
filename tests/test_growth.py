"""What a page or a turn reads does not grow with history. GROWTH=200000 tries the lists at that size, and prints."""

import os
import time
from datetime import timedelta

import pytest
from django.db import connection, transaction
from django.utils import timezone

from agentflow import END, START, Wait, reviews, runs
from agentflow.engine.commands import pruning
from agentflow.engine.db import prepared
from agentflow.engine.queue import claims
from agentflow.models import Checkpoint, PendingResponse, Run, Tag
from agentflow.models.assignee import Assignee
from agentflow.models.decision import Decision
from tests.support.factories import StaffFactory, SuperuserFactory
from tests.support.kit import ask, build, deploy, flow, node
from tests.support.reading import pages_read, rows_read

MANY = int(os.environ.get("GROWTH", "6000"))
INBOX, API = "/agentflow/inbox/", "/agentflow/api/"
ROOTS = {Run: "root", Checkpoint: "root", Tag: "run", PendingResponse: "root"}
ROOTS |= {Assignee: "pending__root", Decision: "pending__root"}
LINKS = {"id", "root_id", "run_id", "pending_id", "head_id", "checkpoint_id", "parent_id"}


@pytest.fixture(params=["no statistics", "fresh statistics"])
def analyse(request, transactional_db):
    """Runs the test in one transaction, on tables whose files and statistics no other test has touched."""
    tables = [model._meta.db_table for model in ROOTS]

    def gather():
        if request.param == "fresh statistics":
            for table in tables:
                connection.cursor().execute(f"ANALYZE {table}")

    with transaction.atomic():
        connection.atomic_blocks[-1]._from_testcase = True
        if connection.vendor == "postgresql":
            connection.cursor().execute(f"TRUNCATE {', '.join(tables)}")
            connection.cursor().execute("DELETE FROM pg_statistic WHERE starelid::regclass::text = ANY(%s)", [tables])
        yield gather
        transaction.set_rollback(True)


def copy(run, numbers, *, same_thread=False):
    """Copies a run's rows in SQL. A copy's ids begin with its number, so they sort in order, before any real one."""
    is_postgres = connection.vendor == "postgresql"

    def value(field):
        name, model = f'"{field.column}"', field.model
        if field.column in LINKS:
            if is_postgres:
                return f"(lpad(to_hex(n), 8, '0') || substr({name}::text, 9))::uuid"
            return f"printf('%%08x', n) || substr({name}, 9)"
        if field.column == "thread" and not same_thread:
            return f"{name} || n"
        if field.column in ("created_at", "closed_at", "ended_at"):
            earlier = "(n - 1000000)"
            return (
                f"{name} + {earlier} * interval '1 s'" if is_postgres else f"datetime({name}, {earlier} || ' seconds')"
            )
        return f"{name} + n" if (model, field.column) in ((Tag, "version"), (Run, "position")) else name

    for model, root in ROOTS.items():
        fields = [field for field in model._meta.concrete_fields if field is not model._meta.auto_field]
        ids = [getattr(pk, "hex", pk) for pk in model.objects.filter(**{root: run}).values_list("pk", flat=True)]
        table, columns = model._meta.db_table, ", ".join(f'"{field.column}"' for field in fields)
        for pk in ids:
            connection.cursor().execute(
                f"WITH RECURSIVE copies (n) AS (SELECT {numbers[0]} UNION ALL SELECT n + 1 FROM copies "
                f"WHERE n < {numbers[-1]}) INSERT INTO {table} ({columns}) "
                f"SELECT {', '.join(map(value, fields))} FROM copies, {table} WHERE id = %s",
                [pk],
            )


def assert_level(small, large):
    for name in small:
        print(f"{name}: {small[name]} then {large[name]}")
    assert {name: (small[name], rows) for name, rows in large.items() if rows > 1.5 * small[name] + 100} == {}


def test_lists_read_no_more_of_a_long_history(analyse, client):
    people = {
        "decider": SuperuserFactory(groups=["managers"]),
        "onlooker": StaffFactory(groups=["managers"]),
        "occasional": StaffFactory(groups=["auditors"]),
        "newcomer": SuperuserFactory(groups=["interns"]),
    }
    common, rare = flow(ask(assign="managers"), name="common"), flow(ask(assign="auditors"), name="rare")

    def answered(graph, by):
        run = runs.invoke(graph, thread="t")
        reviews.answer(run.pending.get(), by=people[by])
        return runs.advance(run)

    def get(url):
        assert client.get(url).status_code == 200

    def measure():
        analyse()
        middle = PendingResponse.objects.filter(status="answered").order_by("pk")[600].pk
        decided = ["", "&workflow=rare", "&workflow=common", f"&page=after.{middle}", f"&page=before.{middle}"]
        urls = ["/admin/", INBOX, *(f"{INBOX}?tab=decided{more}" for more in decided), f"{API}pending/"]
        urls += [f"{API}pending/?status={status}" for status in ("answered", "expired", "open")]
        urls += [f"{API}pending/?status=answered&{only}" for only in ("graph=rare", "thread=t")]
        lists = [f"{API}{kind}/?{only}" for kind in ("runs", "tags") for only in ("graph=rare", "graph=x", "thread=t")]
        lists += [f"{API}runs/?status={status}" for status in ("completed", "waiting", "failed")]
        lists += [f"{API}{kind}/?graph=common" for kind in ("runs", "tags")]
        read = {}
        for name, user in people.items():
            client.force_login(user)
            for url in urls + lists * (name == "decider"):
                read[f"{name} {url.replace(str(middle), 'ID')}"] = rows_read(lambda url=url: get(url))
        return read

    copy(answered(rare, "occasional"), range(1, 30))
    copy(runs.invoke(common), range(100, 200))
    template = answered(common, "decider")
    copy(template, range(200, 2200))
    small = measure()
    copy(template, range(2200, 200 + MANY))
    assert_level(small, measure())


def test_a_newcomer_reads_nothing_of_a_history_that_is_all_one_groups(analyse, client):
    run = runs.invoke(flow(ask(assign="managers")))
    reviews.answer(run.pending.get(), by=StaffFactory(groups=["managers"]))
    copy(run, range(1, 3000))
    analyse()
    client.force_login(SuperuserFactory(groups=["interns"]))
    assert rows_read(lambda: client.get(INBOX, {"tab": "decided"})) < 100


@pytest.mark.parametrize("release", [True, False])
def test_a_turn_on_a_long_thread_reads_what_the_first_did(analyse, client, release):
    graph, user = flow(ask(), inputs=["n"], release=release), StaffFactory(permissions=["add_run"])
    client.force_login(user)

    def post(**more):
        response = client.post(f"{API}runs/", {"graph": "flow", "thread": "t", **more}, "application/json")
        assert response.status_code == 201
        return Run.objects.get(pk=response.json()["id"])

    def finish(run):
        runs.advance(run)
        reviews.answer(reviews.get(graph, "t", "review"), by=None)
        assert runs.advance(run).status == "completed"
        return run

    def measure():
        analyse()
        checkpoint = Run.objects.get(pk=template.pk).history()[0]
        return {
            "turn": rows_read(lambda: finish(post())),
            "fork": rows_read(lambda: finish(runs.fork(checkpoint))),
        }

    template = finish(post())
    small = measure()
    copy(template, range(10, 3010), same_thread=True)
    assert_level(small, measure())


def test_a_long_line_is_joined_and_moves_up_as_cheaply_as_a_short_one(analyse, client):
    graph, user = flow("work", inputs=["n"]), StaffFactory(permissions=["add_run"])
    client.force_login(user)
    body = {"graph": "flow", "thread": "t", "if_busy": "enqueue"}

    def enqueue():
        assert client.post(f"{API}runs/", body, "application/json").status_code == 201

    def measure():
        analyse()
        front = Run.objects.get(due__isnull=False)
        return {"enqueue": rows_read(enqueue), "turn": rows_read(lambda: runs.advance(front))}

    runs.start(graph, thread="t", by=user)
    small = measure()
    copy(runs.start(graph, thread="t", by=user, if_busy="enqueue"), range(1, 3001), same_thread=True)
    assert_level(small, measure())


def test_a_release_does_not_read_what_was_released_before(analyse):
    graph = flow("work", release=False)
    template, read = runs.release(runs.invoke(graph, thread="t")), []
    for numbers in (range(10, 12), range(20, 3020)):
        copy(template, numbers, same_thread=True)
        analyse()
        run = runs.invoke(graph, thread="t")
        read.append({"release": rows_read(lambda run=run: runs.release(run))})
    assert_level(*read)


def test_pruning_a_thread_is_linear(analyse):
    graph, read = flow("work"), []
    for size in (1000, 3000):
        copy(runs.invoke(graph, thread=str(size)), range(1, size), same_thread=True)
        analyse()
        batches = pruning.prune(timezone.now() + timedelta(days=1), 5, dry_run=False)
        read.append(rows_read(lambda batches=batches: list(batches)) / size)
        assert Tag.objects.filter(thread=str(size)).count() == 5
    print(f"prune, for each run: {read}")
    assert read[1] < 1.25 * read[0]


def test_sending_reads_no_more_beside_many_waiting_runs(analyse):
    graph = flow(node("news", Wait("text")))

    def measure(thread):
        runs.invoke(graph, thread=thread)
        analyse()
        return {"send": rows_read(lambda: runs.send(graph, thread, "news", "hello", idempotency_key="event"))}

    small = measure("first")
    copy(runs.invoke(graph, thread="t"), range(1, MANY))
    assert_level(small, measure("second"))


def test_each_undo_reads_no_more_in_a_long_run(analyse):
    graph = build(node("add", lambda: {"total": 1}, undo=lambda: None), ask())
    graph.edge(START, "add")
    graph.route("add", lambda total, n: total < n, {True: "add", False: "review"})
    graph.edge("review", END)
    deploy(graph)

    def measure(visits):
        run = runs.cancel(runs.invoke(graph, {"n": visits}))
        analyse()
        return {"an undo": rows_read(lambda: runs.advance(run)) // visits}

    assert_level(measure(20), measure(300))


@pytest.mark.parametrize("crowd", ["timers", "backlog"])
def test_a_claim_passes_over_no_crowd(analyse, crowd):
    graph = flow(ask(deadline=timedelta(days=30)))
    # PostgreSQL does not count the entries that it skips within an index as read, so count its pages there.
    measure = pages_read if connection.vendor == "postgresql" else rows_read

    def cost():
        runs.start(graph)
        analyse()
        with prepared.wanted():  # as in a worker, where a plan is soon made without the values
            return max(measure(lambda: claims.due_on("", time.time()).look(1, 4)) for _ in range(12))

    first = runs.invoke(graph) if crowd == "timers" else runs.start(graph)
    small = cost()
    copy(first, range(1, MANY))
    assert cost() <= small + 15
