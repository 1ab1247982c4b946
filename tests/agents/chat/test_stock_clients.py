"""npm's `ai` and `@ag-ui/client` talk to a real server and cluster, behind GZip, CSRF and ATOMIC_REQUESTS."""

import hashlib
import shutil
import subprocess
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from agentflow import reviews
from agentflow.models import Run
from tests.agents.chat import flows
from tests.api.servers import Server
from tests.bank.models import Account
from tests.conftest import missing
from tests.support.factories import AccountFactory, UserFactory

CLIENTS = Path(__file__).parent / "clients"


@pytest.fixture
def scripts(request, tmp_path):
    """A folder with the scripts and their packages, which are installed once into pytest's cache."""
    if not (shutil.which("node") and shutil.which("npm")):
        missing("Node")
    cache = request.config.cache.mkdir("chat-clients") if hasattr(request.config, "cache") else tmp_path
    installed = cache / hashlib.sha256((CLIENTS / "package.json").read_bytes()).hexdigest()[:16]
    if not installed.exists():
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            shutil.copy(CLIENTS / "package.json", folder)
            command = ["npm", "install", "--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
            subprocess.run(command, cwd=folder, check=True, timeout=600)
            with suppress(OSError):  # another run was first
                Path(folder, "node_modules").rename(installed)
    folder = shutil.copytree(CLIENTS, tmp_path / "clients")
    (folder / "node_modules").symlink_to(installed)
    return folder


def converse(script, url, session, manager):
    command = ["node", "--preserve-symlinks", script, url, session]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as node:
        patience, said = threading.Timer(180, node.kill), []
        patience.start()
        try:
            for line in node.stdout:
                said.append(line)
                match line.split():
                    case ["please", "cue", name]:
                        AccountFactory(name=name)
                    case ["please", "approve"]:
                        reviews.answer(reviews.waiting_for(manager).get(), by=manager)
            assert node.wait() == 0, "".join(said)
        finally:
            patience.cancel()
            node.kill()


@pytest.mark.parametrize(("server", "kind"), [("uvicorn", "wrapped"), ("gunicorn", "own")])
def test_a_conversation_with_calls_approvals_drops_and_reloads(server, kind, scripts, qcluster, database_url, client):
    client.force_login(UserFactory(username="ada"))
    manager = UserFactory(groups=["managers"])
    qcluster(flows=[flows])
    with Server(server, database_url, settings="tests.agents.chat.host", flows=[flows]) as web:
        for protocol in ("vercel", "ag-ui"):
            converse(scripts / f"{protocol}.mjs", f"{web.url}/{kind}/{protocol}", client.session.session_key, manager)
            acted = Account.objects.filter(name__endswith="ada")
            assert sorted(acted.values_list("name", flat=True)) == ["confirmed ada", "refunded ada"]
            acted.delete()
        assert "Traceback" not in web.output(), web.output()
    assert Run.objects.filter(parent=None).count() == 14
