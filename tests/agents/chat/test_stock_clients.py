"""npm's `ai` and `@ag-ui/client` talk to a real server and cluster, behind GZip, CSRF and ATOMIC_REQUESTS."""

import hashlib
import shutil
import subprocess
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
import requests

from agentflow import reviews
from agentflow.models import Run
from tests.agents.chat import flows
from tests.agents.chat.talking import answer_body, chunks, headers_for, message_body
from tests.agents.test_docs import blocks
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
    for place, (example, name) in enumerate(zip(blocks("how-to/chat.md", "js"), ("options", "agent"), strict=True)):
        (folder / f"example-{place}.mjs").write_text(f"{example}\nexport {{ {name} }};")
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


def send_together(url, session, body, field):
    """Sends one request four times at once. Returns the values of a field, which each response must have."""

    def send(_):
        response = requests.post(url, json=body, headers=headers_for(session), timeout=120)
        assert response.status_code == 200, response.text
        return next(chunk[field] for chunk in chunks([response.content]) if field in chunk)

    with ThreadPoolExecutor(4) as pool:
        return set(pool.map(send, range(4)))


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
        converse(scripts / "how-to.mjs", f"{web.url}/{kind}", client.session.session_key, manager)
        assert Run.objects.filter(parent=None).count() == 16

        url, session = f"{web.url}/{kind}/vercel", client.session.session_key
        [ticket] = send_together(url, session, message_body("vercel", "confirm ada"), "approvalId")
        assert send_together(url, session, answer_body("vercel", ticket, True), "output") == {"Confirmed."}
        assert (Run.objects.filter(parent=None).count(), acted.count()) == (17, 1)
        converse(scripts / "typed.mjs", f"{web.url}/typed/{kind}", session, manager)
        assert "Traceback" not in web.output(), web.output()
