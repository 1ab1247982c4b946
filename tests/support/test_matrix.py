"""The matrix loses no test, and PgBouncer really stands between other processes and the server."""

import os
import subprocess
import sys

import pytest

from project.database import database_from_url
from tests.support import matrix
from tests.support.processes import ROOT

EVERYTHING = {"sqlite", "postgres", "pgbouncer"}
WORKER = "tests/engine/worker/test_steps.py::test"


@pytest.mark.parametrize(
    ("test", "marks", "installed", "expected"),
    [
        ("tests/engine/queue/test_new.py::test", [], EVERYTHING, {"sqlite", "postgres"}),
        ("tests/admin/test_travel.py::test", [], EVERYTHING, {"sqlite"}),
        ("tests/admin/test_travel.py::test", ["postgres"], EVERYTHING, {"postgres"}),
        ("tests/chaos/test_chaos.py::test", [], {"sqlite"}, {"sqlite"}),
        (WORKER, [], EVERYTHING, {"sqlite", "pgbouncer"}),
        (WORKER, ["postgres"], EVERYTHING, {"pgbouncer"}),
        (WORKER, ["direct"], EVERYTHING, {"sqlite", "postgres"}),
        (WORKER, [], {"sqlite", "postgres"}, {"sqlite", "postgres"}),
    ],
)
def test_the_short_matrix_finds_every_test_a_database(test, marks, installed, expected):
    assert matrix.short_setups(test, marks, installed) == expected


def test_the_tests_of_a_new_folder_are_dealt_between_the_vendors():
    tests = [f"tests/new_folder/test_new.py::test_{number}" for number in range(20)]
    dealt = {frozenset(matrix.short_setups(test, [], EVERYTHING)) for test in tests}
    assert dealt == {frozenset({"sqlite"}), frozenset({"postgres"})}
    assert all(matrix.short_setups(test, [], {"sqlite"}) == {"sqlite"} for test in tests)


def test_every_path_in_the_matrix_exists():
    paths = [*matrix.POOLED, *matrix.SHORT, *matrix.SLOW]
    paths += [test.partition("::")[0] for test in matrix.FULL_ONLY]
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.sqlite
@pytest.mark.parametrize(("setup", "hidden"), [("postgres", "find_programs"), ("pgbouncer", "find_pgbouncer")])
def test_a_missing_database_program_fails_ci(setup, hidden):
    hide = f"from tests.support import matrix; matrix.{hidden} = lambda: None"
    code = f"{hide}; import pytest; raise SystemExit(pytest.main(['--collect-only', 'tests/display']))"
    env = {**os.environ, "CI": "true", "TEST_DB": setup, "DATABASE_URL": ""}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == 1
    assert "was not found" in done.stdout + done.stderr


@pytest.mark.postgres
def test_two_clients_of_the_pool_share_a_server_session(pgbouncer, new_database):
    import psycopg

    with new_database() as url:
        database = database_from_url(pgbouncer.url_for(url))
        address = {"host": database["HOST"], "port": database["PORT"], "dbname": database["NAME"], "user": "any"}
        with psycopg.connect(**address, autocommit=True) as one, psycopg.connect(**address, autocommit=True) as other:
            sessions = [
                {client.execute("SELECT pg_backend_pid()").fetchone() for _ in range(4)} for client in (one, other)
            ]
    assert sessions[0] & sessions[1]
    assert database["DISABLE_SERVER_SIDE_CURSORS"]
