"""Makes many runs quickly, by copying a real one in SQL with all its rows in every table."""

from concurrent.futures import ThreadPoolExecutor

from django.apps import apps
from django.db import connection

from agentflow.engine.queue import turns
from agentflow.models import Run
from tests.benchmarks.workloads import connect, expect

INDEXES = """SELECT indexrelid::regclass::text, pg_get_indexdef(indexrelid) FROM pg_index
WHERE indrelid = %s::regclass AND indexrelid NOT IN (SELECT conindid FROM pg_constraint)"""
OWN_COLUMNS = {"id", "root_id", "head_id", "thread", "created_at", "due", "in_line_since"}


def fill(url, counts, *, lanes=()):
    """Makes `counts[run]` copies of each run, dealt to `lanes` in turn if there are any. No cluster may be running."""

    def fill_table(model):
        table = model._meta.db_table
        with connect(url) as db:
            indexes = db.execute(INDEXES, [table]).fetchall()
            db.execute("SET maintenance_work_mem = '256MB'")
            db.execute("SET session_replication_role = replica")  # queues no foreign-key check for each copy
            for name, _ in indexes:  # building an index once is much quicker than growing it
                db.execute(f"DROP INDEX {name}")
            first = 1
            for run, count in counts.items():
                _insert(db, model, run, range(first, first + count), lanes)
                first += count
            for _, definition in indexes:
                db.execute(definition)
            db.execute(f"VACUUM ANALYZE {table}")

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(fill_table, filter(_owner, apps.get_app_config("agentflow").get_models())))
    connection.cursor().execute("CHECKPOINT")


def expect_alike(copy, real):
    """They may differ in their ids and times alone."""
    one, other = (Run.objects.values().get(pk=run.pk) for run in (copy, real))
    expect({name: (one[name], other[name]) for name in one.keys() - OWN_COLUMNS if one[name] != other[name]}, {})
    expect({name for name in OWN_COLUMNS if (one[name] is None) != (other[name] is None)}, set())


def _owner(model):
    columns = {field.column for field in model._meta.concrete_fields}
    return next((name for name in ("root_id", "run_id") if name in columns), None)


def _insert(db, model, run, numbers, lanes):
    table = model._meta.db_table
    values = {
        field.column: _copied(field) for field in model._meta.concrete_fields if field is not model._meta.auto_field
    }
    source = "(SELECT generate_series(%(first)s::int, %(last)s::int)) AS copies (copy)"
    params = {"first": numbers[0], "last": numbers[-1], "run": run.pk}
    if model is Run:  # a queue and a line are in order of arrival, and the copies came a microsecond apart
        values |= {name: f"{name} - (%(last)s + 1 - copy) * 1e-6" for name in ("due", "in_line_since")}
    if model is Run and lanes:
        source += """ JOIN unnest(%(lanes)s::text[], %(ranks)s::bigint[]) WITH ORDINALITY
            AS lanes (name, its_rank, number) ON number = mod(copy, %(count)s) + 1"""
        values |= {
            "lane": "name",
            "rank": "its_rank",
            "turn": "CASE turn WHEN 0 THEN 0 ELSE turn - rank + its_rank END",
        }
        ranks = [turns.rank(run.priority, lane, run.graph) for lane in lanes]
        params |= {"lanes": lanes, "ranks": ranks, "count": len(lanes)}
    columns = ", ".join(f'"{column}"' for column in values)
    select = f"SELECT {', '.join(values.values())} FROM {source}, {table} WHERE {_owner(model)} = %(run)s"
    db.execute(f"INSERT INTO {table} ({columns}) {select}" + " ORDER BY copy" * bool(lanes), params)


def _copied(field):
    """An id starts with its time. A copy has its number there, so its rows still point at each other."""
    column = f'"{field.column}"'
    renumbered = f"(lpad(to_hex(copy), 12, '0') || substr({column}::text, 14))"
    if field.db_type(connection) == "uuid":
        return f"{renumbered}::uuid"
    return renumbered if field.name == "thread" else column
