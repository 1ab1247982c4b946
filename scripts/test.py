"""Sets up .venv and runs the tests on SQLite, then on PostgreSQL if it is there. Arguments go to pytest."""

import os
import subprocess
import sys

from environment import PYTHON, prepare

NOTHING_SELECTED = 5  # pytest's status when, say, only PostgreSQL's tests were asked for on SQLite

if __name__ == "__main__":
    prepare("dev")
    pytest = [str(PYTHON), "-m", "pytest", "--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile"]
    statuses = {
        vendor: subprocess.run([*pytest, *sys.argv[1:]], env={**os.environ, "TEST_DB": vendor}, check=False).returncode
        for vendor in ("sqlite", "postgres")
    }
    failed = [vendor for vendor, status in statuses.items() if status not in (0, NOTHING_SELECTED)]
    if failed:
        sys.exit(f"Tests failed on {' and '.join(failed)}.")
    if 0 not in statuses.values():
        sys.exit("No test was selected.")
