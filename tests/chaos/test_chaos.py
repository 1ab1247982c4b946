"""A short version of `python -m tests.chaos`, on the suite's kind of database."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.chaos.faults import WEIGHTS
from tests.chaos.sabotage import GUARDS
from tests.support.databases import chosen_vendor
from tests.support.postgres import find_programs
from tests.support.processes import ROOT

QUICK = """--faults 7 --graphs order content payment booking payout
--only kill-before-commit kill-after-charge kill-idle-worker kill-cluster freeze-worker restart-postgres drop"""
"""The short matrix has no time to wait for the rarer moments, or for each process to import the agent."""


def chaos(*arguments):
    """The command's exit status and output."""
    command = [sys.executable, "-m", "tests.chaos", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    return done.returncode, done.stdout + done.stderr


def require(program, found):
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"{program} was not found")


def test_the_promises_hold_under_faults():
    setup = "sqlite-orm"
    if chosen_vendor() == "postgres":
        require("PostgreSQL's initdb", find_programs())
        setup = "postgres-redis" if shutil.which("redis-server") else "postgres-orm"
    size = QUICK.split() if os.environ.get("TEST_SHORT") else ["--faults", len(WEIGHTS)]

    status, output = chaos("--setup", setup, "--pace", 0.3, *size)

    assert status == 0, output


@pytest.mark.postgres
@pytest.mark.parametrize("guard", GUARDS)
def test_the_chaos_command_fails_without_the_fence_or_another_guard(guard):
    require("PostgreSQL's initdb", find_programs())

    status, output = chaos("--setup", "postgres-orm", "--without", guard)

    assert status == 1
    assert f"{GUARDS[guard].promise}: BROKEN" in output, output
