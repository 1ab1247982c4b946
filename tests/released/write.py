"""`python -m tests.released.write COMMIT` has that commit's code write its fixture and the list of its interface."""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.support.cluster import django_env
from tests.support.databases import postgres_database, sqlite_database
from tests.support.postgres import PostgresServer
from tests.support.processes import ROOT

HERE = Path(__file__).parent
SECRET_KEY = "released"  # signs the message in the broker


def in_process(module, database_url, *arguments, cwd=ROOT, env=None):
    """Calls the `main` of a module of this folder in a new Django process, and returns its result."""
    with tempfile.NamedTemporaryFile("r") as result:
        code = (
            f"import django, json, sys; django.setup(); from tests.released.{module} import main; "
            "open(sys.argv[1], 'w').write(json.dumps(main(*sys.argv[2:]), default=str))"
        )
        env = {**os.environ, **django_env(database_url), "SECRET_KEY": SECRET_KEY, **(env or {})}
        subprocess.run([sys.executable, "-c", code, result.name, *map(str, arguments)], cwd=cwd, env=env, check=True)
        return json.load(result)


def lines(value, depth):
    """JSON with a line for each item down to `depth`, so that a row is a line."""
    if not depth or not value or not isinstance(value, dict | list):
        return json.dumps(value, separators=(",", ":"))
    if isinstance(value, list):
        return "[\n" + ",\n".join(lines(one, 0) for one in value) + "\n]"
    return "{\n" + ",\n".join(f"{json.dumps(key)}: {lines(one, depth - 1)}" for key, one in value.items()) + "\n}"


def fixture_text(fixture):
    parts = [f"{json.dumps(key)}: {lines(one, 2 if key == 'tables' else 1)}" for key, one in fixture.items()]
    return "{\n" + ",\n".join(parts) + "\n}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--postgres", action="store_true", help="write the runs on PostgreSQL, not on SQLite")
    given = parser.parse_args()
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", given.commit], cwd=ROOT, text=True).strip()
    with ExitStack() as stack:
        export = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        subprocess.run(
            ["tar", "-x"], input=subprocess.check_output(["git", "archive", commit], cwd=ROOT), cwd=export, check=True
        )
        shutil.copytree(HERE, export / "tests/released", dirs_exist_ok=True)
        server = stack.enter_context(PostgresServer()) if given.postgres else None
        url = stack.enter_context(postgres_database(server.url) if server else sqlite_database())
        fixture = in_process("writing", url, cwd=export, env={"WRITING_A_RELEASE": "1", "PYTHONHASHSEED": "0"})
        interface = in_process("interface", url, cwd=export)
    (HERE / f"formats/{commit}.json").write_text(fixture_text(fixture))
    (HERE / f"interfaces/{commit}.json").write_text(lines(interface, 1) + "\n")


if __name__ == "__main__":
    main()
