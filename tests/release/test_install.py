"""The package, installed as users install it, takes a project outside the checkout through the tutorial."""

import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.browser import log_in
from tests.support.processes import ROOT, ProcessGroup, free_port
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.release, pytest.mark.sqlite]

# What the host had before: an app, and a single-page front end that takes every other address.
SETTINGS = """
INSTALLED_APPS += ["bank"]
"""
URLS = """
from django.http import HttpResponse
from django.urls import re_path
urlpatterns += [re_path(r"^.*$", lambda request: HttpResponse("The front end"))]
"""
LEDGER = "from bank.models import Ledger; print(*(f'{row.amount} to {row.account}' for row in Ledger.objects.all()))"
ISOLATED = {"DJANGO_SETTINGS_MODULE": "host.settings", "PYTHONPATH": ""}


def run(*command, cwd):
    env = {**os.environ, **ISOLATED}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def from_the_tutorial(label):
    text = (ROOT / "docs/tutorial.md").read_text()
    return re.search(rf"^```python\n# {re.escape(label)}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)[1]


def built_wheel(folder):
    # By way of the source distribution, as a package index would have it built.
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """The last commit, without uncommitted changes."""
    return f"git+{ROOT.as_uri()}"


def make_host(folder, requirement):
    python = folder / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", "venv", cwd=folder)
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", requirement, cwd=folder)
    run(python, "-m", "django", "startproject", "host", ".", cwd=folder)
    manage = [python, "manage.py"]
    run(*manage, "startapp", "bank", cwd=folder)
    additions = {
        "host/settings.py": SETTINGS + from_the_tutorial("settings.py"),
        "host/urls.py": URLS + from_the_tutorial("urls.py"),
        "bank/models.py": from_the_tutorial("bank/models.py"),
        "bank/flows.py": from_the_tutorial("bank/flows.py"),
    }
    for name, addition in additions.items():
        with (folder / name).open("a") as file:
            file.write(addition)
    run(*manage, "makemigrations", "bank", cwd=folder)
    run(*manage, "check", "--fail-level", "WARNING", cwd=folder)
    run(*manage, "migrate", cwd=folder)
    return manage


@pytest.mark.parametrize("source", [built_wheel, git_url])
def test_a_refund_is_approved_in_the_inbox_and_paid_by_a_worker(source, tmp_path, page):
    manage = make_host(tmp_path, source(tmp_path))
    address = f"127.0.0.1:{free_port()}"
    broken = []
    page.on("response", lambda got: got.status >= 400 and "favicon" not in got.url and broken.append(got.url))

    def shell(code):
        return run(*manage, "shell", "--no-imports", "--command", code, cwd=tmp_path)

    def statuses():
        with closing(sqlite3.connect(tmp_path / "db.sqlite3", timeout=30)) as database:
            return [status for (status,) in database.execute("SELECT status FROM agentflow_run")]

    with (
        ProcessGroup([*manage, "qcluster"], ready=" running.", env=ISOLATED, cwd=tmp_path) as workers,
        ProcessGroup([*manage, "runserver", "--noreload", address], ready=address, env=ISOLATED, cwd=tmp_path),
    ):
        shell(from_the_tutorial("In the shell"))
        wait_until(lambda: statuses() == ["waiting"], what=workers.output)
        log_in(page, f"http://{address}/agentflow/inbox/", "ana", "tutorial")
        page.get_by_role("link", name="Refund $750 to Acme?").click()
        page.get_by_label("Amount").fill("700")
        page.get_by_role("button", name="Approve").click()
        wait_until(lambda: statuses() == ["completed"], what=workers.output)

    assert shell(LEDGER) == "700.00 to Acme"
    assert not broken
