"""The package, installed as users install it, does its main job in a new Django project outside the checkout."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.browser import log_in
from tests.support.processes import ROOT, ProcessGroup, free_port
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.release, pytest.mark.sqlite]

# All that the manual asks a host to add.
SETTINGS = """
INSTALLED_APPS += ["django_q", "rest_framework", "agentflow", "shop"]
Q_CLUSTER = {"orm": "default", "workers": 1, "timeout": 600, "retry": 660}
"""
URLS = """
from django.urls import include
urlpatterns += [path("agentflow/", include("agentflow.urls"))]
"""
START = """
from decimal import Decimal
from django.contrib.auth.models import Group, User
from agentflow import runs
from shop.flows import refund
from shop.models import Order

manager = User.objects.create_user("manager", password="password", is_staff=True)
manager.groups.add(Group.objects.create(name="managers"))
order = Order.objects.create()
runs.start(refund, {"order": order, "amount": Decimal("750")}, thread=f"order-{order.pk}")
"""
REFUNDS = "from shop.models import Refund; print(*Refund.objects.all())"
ISOLATED = {"DJANGO_SETTINGS_MODULE": "host.settings", "PYTHONPATH": ""}


def run(*command, cwd):
    env = {**os.environ, **ISOLATED}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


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
    shutil.copytree(Path(__file__).parent / "shop", folder / "shop")
    for name, addition in (("settings.py", SETTINGS), ("urls.py", URLS)):
        with (folder / "host" / name).open("a") as file:
            file.write(addition)
    manage = [python, "manage.py"]
    run(*manage, "makemigrations", "shop", cwd=folder)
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
        shell(START)
        wait_until(lambda: statuses() == ["waiting"], what=workers.output)
        log_in(page, f"http://{address}/agentflow/inbox/", "manager")
        page.get_by_role("link", name="Refund $750 on order 1?").click()
        page.get_by_label("Amount").fill("700")
        page.get_by_role("button", name="Approve").click()
        wait_until(lambda: statuses() == ["completed"], what=workers.output)

    assert shell(REFUNDS) == "$700.00 on order 1"
    assert not broken
