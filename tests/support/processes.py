"""Child processes that a test can signal as a whole, and that never outlive it."""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.waiting import wait_until

ROOT = Path(__file__).resolve().parents[2]


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


class ProcessGroup:
    """A command in a process group of its own. `start` returns once it has printed `ready`."""

    def __init__(self, command, *, ready, env=None, cwd=ROOT):
        self.command, self.ready, self.cwd = [str(part) for part in command], ready, cwd
        self.env = {**os.environ, "PYTHONUNBUFFERED": "1", **(env or {})}
        self.process = None
        self._log = tempfile.NamedTemporaryFile("ab", suffix=".log")  # noqa: SIM115 - close() closes it

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *exception):
        self.close()

    @property
    def pid(self):
        return self.process.pid

    def output(self):
        """All that it has printed, through every restart."""
        return Path(self._log.name).read_text(errors="replace")

    def start(self, *, wait=True):
        assert self.process is None, "It is running already."
        seen = self.output().count(self.ready)
        self.process = subprocess.Popen(
            self.command,
            cwd=self.cwd,
            env=self.env,
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

        def is_ready():
            assert self.process.poll() is None, f"{self.command} ended:\n{self.output()}"
            return self.output().count(self.ready) > seen

        if wait:
            wait_until(is_ready, timeout=120, what=lambda: f"{self.ready!r} in:\n{self.output()}")
        return self

    def signal(self, number):
        """Signals the whole group: SIGSTOP freezes it and SIGCONT thaws it."""
        os.killpg(self.pid, number)

    def kill(self):
        """SIGKILL for the whole group."""
        if self.process is not None:
            with suppress(ProcessLookupError):
                self.signal(signal.SIGKILL)
            self.process.wait()
            self.process = None

    def stop(self, *, timeout=60):
        """SIGTERM for the parent alone, as a service manager sends it. Returns the exit status."""
        try:
            self.process.terminate()
            return self.process.wait(timeout)
        finally:
            self.kill()

    def restart(self):
        self.kill()
        return self.start()

    def close(self):
        self.kill()
        self._log.close()
