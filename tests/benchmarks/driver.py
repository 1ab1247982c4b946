"""The floor: what psycopg alone takes for the same commits."""

from psycopg.types.json import Jsonb

from tests.benchmarks.workloads import LEDGER, TOKENS, connect, expect, scalar, step_trials, timed

SCHEMA = """CREATE TABLE run (id bigserial PRIMARY KEY, fence int NOT NULL, seq int NOT NULL);
CREATE TABLE checkpoint (id bigserial PRIMARY KEY, run_id bigint NOT NULL REFERENCES run,
    seq int NOT NULL, data jsonb NOT NULL, UNIQUE (run_id, seq))"""


def steps(url, insert=False):
    db = connect(url)
    db.execute(f"{SCHEMA}; {LEDGER}")

    def run(n):
        pk = scalar(db, "INSERT INTO run (fence, seq) VALUES (1, 0) RETURNING id")
        for seq in range(1, n + 1):
            state = Jsonb({"n": seq})
            with db.transaction():
                if insert:
                    db.execute("INSERT INTO ledger (amount) VALUES (%s)", [seq])
                db.execute("INSERT INTO checkpoint (run_id, seq, data) VALUES (%s, %s, %s)", [pk, seq, state])
                db.execute("UPDATE run SET seq = %s WHERE id = %s AND fence = 1", [seq, pk])
        return pk

    yield from step_trials(
        run,
        count=lambda pk: db.execute("SELECT seq FROM run WHERE id = %s", [pk]).fetchone()[0],
        inserted=(lambda: scalar(db, "SELECT count(*) FROM ledger")) if insert else None,
    )


def tokens(url):
    db = connect(url)
    db.execute("CREATE TABLE event (seq bigserial PRIMARY KEY, payload text NOT NULL)")

    def run():
        for number in range(TOKENS):
            db.execute("INSERT INTO event (payload) VALUES (%s)", [f"{number} "])

    while True:
        db.execute("TRUNCATE event")
        wall, _ = timed(run)
        expect(scalar(db, "SELECT count(*) FROM event"), TOKENS)
        yield {"ms": wall}
