"""Sets up .venv and runs the tests on SQLite, on PostgreSQL and behind PgBouncer, side by side.

`--full` runs every test on every database that it can use. Other arguments go to pytest.
"""

import os
import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from environment import PYTHON, prepare

NOTHING_SELECTED = 5  # pytest's status when, say, only PostgreSQL's tests were asked for on SQLite
SETUPS = ("sqlite", "postgres", "pgbouncer")
# For each setup. Together more than the cores of a small machine, since many tests only wait for another process.
WORKERS = 2


def command(setup: str, arguments: list[str]) -> list[str]:
    spread = [f"--numprocesses={WORKERS}", "--dist=loadfile", "--no-loadscope-reorder"]
    matrix = [] if "--full" in arguments else ["--short"]
    others = [argument for argument in arguments if argument != "--full"]
    return [str(PYTHON), "-m", "pytest", *spread, *matrix, "-o", f"cache_dir=.pytest_cache/{setup}", *others]


def run_all(arguments: list[str]) -> dict[str, int]:
    """Each run's exit status. The first prints as it goes, and the others after it."""
    with ExitStack() as stack:
        logs = {setup: stack.enter_context(tempfile.TemporaryFile()) for setup in SETUPS[1:]}
        started = {
            setup: subprocess.Popen(
                command(setup, arguments),
                env={**os.environ, "TEST_DB": setup},
                stdout=logs.get(setup),
                stderr=subprocess.STDOUT,
            )
            for setup in SETUPS
        }

        def terminate(*_: object) -> None:
            for process in started.values():
                process.terminate()

        # Either way each pytest stops its own servers, and is waited for. Ctrl-C reaches them by itself.
        signal.signal(signal.SIGTERM, terminate)
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for setup, process in started.items():
            process.wait()
            if log := logs.get(setup):
                log.seek(0)
                print(log.read().decode(errors="replace"), end="", flush=True)
        return {setup: process.returncode for setup, process in started.items()}


if __name__ == "__main__":
    prepare("dev")
    statuses = run_all(sys.argv[1:])
    failed = [setup for setup, status in statuses.items() if status not in (0, NOTHING_SELECTED)]
    if failed:
        sys.exit(f"Tests failed on {' and '.join(failed)}.")
    if 0 not in statuses.values():
        sys.exit("No test was selected.")
