"""Waiting for other processes without fixed sleeps."""

import time


def wait_until(condition, *, timeout=60, interval=0.02, what=None):
    """Polls `condition()` and returns its first true value. `what`, text or a function, explains a timeout."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            wanted = what() if callable(what) else what or repr(condition)
            raise AssertionError(f"Waited {timeout} s for {wanted}")
        time.sleep(interval)
    return value


def wait_for_status(run, *statuses, timeout=60):
    """Reloads `run` in place until it has one of `statuses`, and returns it."""

    def arrived():
        run.refresh_from_db()
        return run.status in statuses

    def found():
        return f"{' or '.join(statuses)}, but the run is {run.status} (reason {run.reason!r}, error {run.error!r})"

    wait_until(arrived, timeout=timeout, what=found)
    return run
