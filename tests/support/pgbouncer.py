"""A throwaway PgBouncer in transaction mode."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

from tests.support.processes import ProcessGroup, free_port


def find_pgbouncer():
    """The program, or None. Debian keeps it in /usr/sbin, which only root has on PATH."""
    return shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")


class PgBouncer:
    """Listens on a free loopback port, in front of every database of the server that `server_url` names.

    The clients of one database share `pool_size` server sessions. `settings` are PgBouncer's own.
    """

    def __init__(self, server_url, *, pool_size=20, **settings):
        self.program = find_pgbouncer()
        if self.program is None:
            raise RuntimeError("pgbouncer was not found. Install it, or put it on PATH.")
        self.server_url = server_url
        self.port = free_port()
        self.settings = {
            "listen_addr": "127.0.0.1",
            "listen_port": self.port,
            "unix_socket_dir": "",
            "auth_type": "any",
            "pool_mode": "transaction",
            "default_pool_size": pool_size,
            "max_client_conn": 500,
            # By default a client tends to get the same session back, which would hide code that relies on that.
            "server_round_robin": 1,
            "server_login_retry": 0.1,  # tests restart the server
            "log_connections": 0,
            "log_disconnections": 0,
            **settings,
        }
        if os.geteuid() == 0:
            self.settings["user"] = "nobody"  # it refuses to run as root

    def __enter__(self):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agentflow-pgbouncer-")))
            lines = ["[databases]", f"* = {self._server()}", "[pgbouncer]"]
            lines += [f"{name} = {value}" for name, value in self.settings.items()]
            (folder / "pgbouncer.ini").write_text("\n".join(lines) + "\n")
            self.process = stack.enter_context(
                ProcessGroup([self.program, folder / "pgbouncer.ini"], ready="process up")
            )
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.close()

    def url_for(self, database_url):
        """The URL of that database through the pool. With it, `database_from_url` turns server-side cursors off."""
        parts = urlsplit(database_url)
        query = {name: value for name, value in parse_qsl(parts.query) if name == "application_name"}
        query["pgbouncer"] = "true"
        return f"postgresql://pooled@127.0.0.1:{self.port}{parts.path}?{urlencode(query)}"

    def output(self):
        return self.process.output()

    def _server(self):
        from psycopg.conninfo import conninfo_to_dict

        given = {"user": os.environ.get("USER", "postgres"), **conninfo_to_dict(self.server_url)}
        kept = {name: given[name].replace("'", "''") for name in ("host", "port", "user", "password") if name in given}
        return " ".join(f"{name}='{value}'" for name, value in kept.items())
