"""All that one setup runs: its servers and its two clusters."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.chaos.gateway import Gateway
from tests.chaos.hooks import LEASE
from tests.support.cluster import Cluster, django_env, migrate
from tests.support.databases import postgres_database, sqlite_database
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import PostgresServer
from tests.support.processes import ROOT, ProcessGroup, free_port
from tests.support.smtp import MailServer

SETUPS = ("postgres-orm", "postgres-redis", "pgbouncer-orm", "sqlite-orm")
WORKERS, CONCURRENCY = 2, 4
OLD = "old"
_POOL = 2 * WORKERS * CONCURRENCY + 10 + 1  # as docs/production.md says, with one for the users


@dataclass
class Site:
    clusters: dict[str, Cluster]
    postgres: PostgresServer | None
    pgbouncer: PgBouncer | None
    gateway: Gateway
    mail: MailServer


@contextmanager
def running(setup, *, beside, without, has_agent):
    """Also points this process's environment at it. The clusters may still be starting."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="agentflow-chaos-")))
        for name in ("wanted", "held", "idle", "steps", "took a task"):
            (folder / name).mkdir()
        postgres = None if setup.startswith("sqlite") else stack.enter_context(PostgresServer())
        url = stack.enter_context(postgres_database(postgres.url) if postgres else sqlite_database())
        migrate(url)
        pgbouncer = None
        if setup.startswith("pgbouncer"):
            pgbouncer = stack.enter_context(PgBouncer(postgres.url, pool_size=_POOL))
            url = pgbouncer.url_for(url)
        broker = _start_redis(stack, folder) if setup.endswith("redis") else {}
        gateway, mail = stack.enter_context(Gateway()), stack.enter_context(MailServer())

        engine = {"LEASE": LEASE, "CONCURRENCY": CONCURRENCY}
        q_cluster = {"workers": WORKERS, "poll": 0.05, **broker}
        flows = ["tests.chaos.agent_flows" if has_agent else "tests.chaos.flows"]
        new = {
            "flows": [*flows, "tests.chaos.later_flows"],
            "agentflow": {**engine, "BASE_URL": "https://chaos.example"},
        }
        os.environ.update(
            django_env(url, **new, q_cluster={**q_cluster, "log_level": "ERROR"}),
            CHAOS_FOLDER=str(folder),
            CHAOS_GATEWAY=str(gateway.server_address[1]),
            CHAOS_WITHOUT=without or "",
        )
        clusters = {}
        for name in ("first", OLD if beside else "second"):
            env = {"CHAOS_CLUSTER": name}
            if name == OLD:
                env["PYTHONPATH"] = str(tree := _export(beside, folder / "export"))
                cluster = Cluster(url, env=env, q_cluster=q_cluster, flows=flows, agentflow=engine)
                cluster.cwd = tree
            else:
                cluster = Cluster(url, env=env, q_cluster=q_cluster, settings=mail.settings, **new)
            stack.callback(cluster.close)
            clusters[name] = cluster.start(wait=False)
        yield Site(clusters, postgres, pgbouncer, gateway, mail)


def _start_redis(stack, folder):
    port = free_port()
    command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]
    stack.enter_context(ProcessGroup(command, ready="Ready to accept connections"))
    return {"orm": None, "redis": {"host": "127.0.0.1", "port": port}}


def _export(commit, tree):
    """That commit's code, with today's chaos graphs and hooks."""
    tree.mkdir()
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=tree, check=True)
    shutil.copytree(ROOT / "tests/chaos", tree / "tests/chaos", dirs_exist_ok=True)
    shutil.copy(ROOT / "project/database.py", tree / "project")  # which reads a PgBouncer's URL
    return tree
