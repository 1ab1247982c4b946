"""A short version of `python -m tests.chaos`, on the suite's kind of database."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.databases import chosen_vendor
from tests.support.postgres import find_programs
from tests.support.processes import ROOT


def chaos(*arguments):
    """The command's exit status and output."""
    command = [sys.executable, "-m", "tests.chaos", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def require(program, found):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{program} was not found")


def test_the_promises_hold_under_every_kind_of_fault():
    setup = "sqlite-orm"
    if chosen_vendor() == "postgres":
        require("PostgreSQL's initdb", find_programs())
        setup = "postgres-redis" if shutil.which("redis-server") else "postgres-orm"

    status, output = chaos("--setup", setup, "--runs", "40", "--faults", "7")

    assert status == 0, output


@pytest.mark.postgres
def test_the_chaos_command_fails_without_the_fence():
    require("PostgreSQL's initdb", find_programs())

    size = ["--runs", "20", "--faults", "3", "--only", "freeze", "--patience", "3"]

    status, output = chaos("--setup", "postgres-orm", *size, "--without-fence")

    assert status == 1
    assert "nothing doubled: BROKEN" in output, output
