"""What a step, a claim and a sweep cost beside many other runs."""

from concurrent.futures import ThreadPoolExecutor
from statistics import median

from django.apps import apps
from django.db import connection

from agentflow import runs, upkeep
from agentflow.engine.commands import reconcile
from agentflow.engine.queue import claims
from agentflow.models import Run
from tests.benchmarks import flows, ours_inline
from tests.benchmarks.workloads import connect, expect, median_ms, timed

CLAIMS = 50
INDEXES = """SELECT indexrelid::regclass::text, pg_get_indexdef(indexrelid) FROM pg_index
WHERE indrelid = %s::regclass AND indexrelid NOT IN (SELECT conindid FROM pg_constraint)"""


def costs(url, finished=0, waiting=0):
    if finished or waiting:
        _fill(url, finished, waiting)
    for step in ours_inline.steps(url):
        expect(upkeep.sweep(), 0)
        yield {
            "step": step["ms"],
            "claim": _claim_ms(),
            "sweep": median_ms(lambda: (claims.next_due(""), reconcile.unblock()), 100),
            "full_sweep": median_ms(upkeep.sweep, 5),
        }


def _claim_ms():
    started = [runs.start(flows.counter, {"n": 0, "stop": 1}) for _ in range(CLAIMS)]
    claims = [timed(claims.claim, 1, queue="") for _ in started]
    expect([run.pk for _, claimed in claims for run in claimed], [run.pk for run in started])
    for run in started:
        runs.cancel(run)
    return median(wall for wall, _ in claims)


def _fill(url, finished, waiting):
    """Copies one real finished run and one real waiting run, with all their rows in every table."""
    copies = [
        (runs.invoke(flows.counter, {"n": 0, "stop": 1}).pk, 2, finished),
        (runs.invoke(flows.gated).pk, finished + 2, finished + waiting),
    ]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda model: _copy(url, model, copies), apps.get_app_config("agentflow").get_models()))
    connection.cursor().execute("CHECKPOINT")
    expect([Run.objects.filter(status=status).count() for status in ("completed", "waiting")], [finished, waiting])
    expect(ours_inline.final_state(Run.objects.filter(status="completed").earliest("pk"))["n"], 1)
    expect(Run.objects.filter(status="waiting").earliest("pk").pending.count(), 1)


def _copy(url, model, copies):
    table = model._meta.db_table
    fields = [field for field in model._meta.concrete_fields if field is not model._meta.auto_field]
    owner = next((name for name in ("root_id", "run_id") if name in {field.column for field in fields}), None)
    if owner is None:
        return
    columns = ", ".join(f'"{field.column}"' for field in fields)
    insert = f"""INSERT INTO {table} ({columns}) SELECT {", ".join(map(_copied, fields))}
        FROM (SELECT generate_series(%s::int, %s::int)) AS copies (copy), {table} WHERE {owner} = %s"""
    with connect(url) as db:
        indexes = db.execute(INDEXES, [table]).fetchall()
        db.execute("SET maintenance_work_mem = '256MB'")
        db.execute("SET session_replication_role = replica")  # queues no foreign-key check for each copy
        for name, _ in indexes:  # building an index once is much quicker than growing it
            db.execute(f"DROP INDEX {name}")
        for root, first, last in copies:
            db.execute(insert, [first, last, root])
        for _, definition in indexes:
            db.execute(definition)
        db.execute(f"VACUUM ANALYZE {table}")


def _copied(field):
    """An id starts with its time. A copy has its number there, so its rows still point at each other."""
    column = f'"{field.column}"'
    renumbered = f"(lpad(to_hex(copy), 12, '0') || substr({column}::text, 14))"
    if field.db_type(connection) == "uuid":
        return f"{renumbered}::uuid"
    return renumbered if field.name == "thread" else column
