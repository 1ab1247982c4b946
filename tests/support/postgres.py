"""A throwaway PostgreSQL server."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

from tests.support.processes import free_port


def find_programs():
    """The folder that holds `initdb` and `pg_ctl`, or None. Debian keeps them off PATH."""
    if on_path := shutil.which("initdb"):
        return Path(on_path).resolve().parent
    installed = Path("/usr/lib/postgresql").glob("*/bin/initdb")
    return max((initdb.parent for initdb in installed), key=lambda folder: float(folder.parent.name), default=None)


class PostgresServer:
    """Listens on a free loopback port, and is deleted on leaving the `with` block. `settings` are server settings."""

    def __init__(self, *, fsync=False, **settings):
        self.programs = find_programs()
        if self.programs is None:
            raise RuntimeError("PostgreSQL's server programs were not found. Install them, or put initdb on PATH.")
        self.port = free_port()
        self.url = f"postgresql://postgres@127.0.0.1:{self.port}/postgres"
        self.settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": "",
            "max_connections": 200,
            "fsync": "on" if fsync else "off",
            **settings,
        }
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="agentflow-postgres-"))
        try:
            if self._user:
                shutil.chown(self.folder, self._user)
            self._run("initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")
            with (self.folder / "postgresql.conf").open("a") as conf:
                conf.writelines(f"{name} = '{value}'\n" for name, value in self.settings.items())
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception):
        if (self.folder / "postmaster.pid").exists():
            self.stop("immediate")
        shutil.rmtree(self.folder)

    def start(self):
        self._run("pg_ctl", "start", "--wait", "--log=server.log")

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash: the next start replays the write-ahead log."""
        self._run("pg_ctl", "stop", "--wait", f"--mode={mode}")

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def output(self):
        log = self.folder / "server.log"
        return log.read_text() if log.exists() else ""

    def _run(self, program, *arguments):
        command = [self.programs / program, *arguments, "--pgdata", self.folder]
        done = subprocess.run(command, cwd=self.folder, user=self._user, capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"{program} {arguments[0]} failed:\n{done.stderr}{self.output()}")
