"""`manage.py demo`, as someone who has just cloned the project meets it."""

import json
import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from project.shop.demo import ORDERS
from tests.support.browser import log_in
from tests.support.processes import ROOT, ProcessGroup, free_port
from tests.support.waiting import wait_until

LARGE_ORDER = "Confirm the $3,720.00 order from Northwind Studio?"
CUSTOMERS = [customer for customer, *_ in ORDERS]


def environment(database_url):
    return {"DJANGO_SETTINGS_MODULE": "project.settings", "DATABASE_URL": database_url}


def manage(database_url, *arguments):
    env = {**os.environ, **environment(database_url)}
    command = [sys.executable, "manage.py", *arguments]
    return subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=120, check=False)


def order_statuses(database_url):
    rows = json.loads(manage(database_url, "dumpdata", "shop.Order").stdout)
    return [row["fields"]["status"] for row in rows if row["fields"]["customer"] in CUSTOMERS]


def descendants(pid):
    table = subprocess.check_output(["ps", "-A", "-o", "pid=,ppid="], text=True).splitlines()
    children = [child for child, parent in (map(int, row.split()) for row in table) if parent == pid]
    return [*children, *(grandchild for child in children for grandchild in descendants(child))]


def is_alive(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True, check=False).stdout
    return bool(state.strip()) and not state.strip().startswith("Z")


class Demo(ProcessGroup):
    def __init__(self, database_url, port, files):
        command = [sys.executable, "manage.py", "demo", "--port", port]
        super().__init__(command, ready="Press Ctrl-C", env={**environment(database_url), "FILES_DIR": str(files)})

    def press_ctrl_c(self):
        self.signal(signal.SIGINT)
        return self.process.wait(60)

    def close(self):
        # Its children have process groups of their own, which only it can stop.
        if self.process and self.process.poll() is None:
            self.press_ctrl_c()
        super().close()

    def open_inbox(self, page, username):
        inbox = re.search(r"Inbox: (\S+)", self.output())[1]
        log_in(page, inbox, username, re.search(rf"{username} with the password (\w+)", self.output())[1])


def wait_for_link(page, name):
    link = page.get_by_role("link", name=name)
    wait_until(lambda: page.reload() and link.count(), interval=0.2, what=f"{name!r} in the inbox")
    return link


def test_an_order_is_approved_in_the_browser_and_the_demo_stops_and_starts_again(
    new_database, for_other_processes, page, tmp_path
):
    port = free_port()
    with new_database() as direct_url:
        url = for_other_processes(direct_url)
        with Demo(url, port, tmp_path) as demo:
            demo.open_inbox(page, "alice")
            assert "Mail to pat@example.com" in demo.output().partition("Log in as")[0]
            for title in ("Pay $12,400.00 to Oakline Timber?", "the formal draft", "the friendly draft"):
                wait_for_link(page, title)
            wait_for_link(page, LARGE_ORDER).click()
            page.get_by_role("button", name="Approve order").click()
            wait_until(lambda: order_statuses(url) == ["confirmed", "confirmed", "new"], what=demo.output)

            page.goto(re.search(r"Orders: (\S+)", demo.output())[1])
            page.get_by_role("row", name="Northwind Studio").get_by_role("checkbox").check()
            page.locator("select[name=action]").select_option("play_the_carrier")
            page.locator("button[name=index]").click()
            wait_until(lambda: order_statuses(url) == ["confirmed", "shipped", "new"], what=demo.output)

            # A buyer who is not staff approves a sample, and the supplier follows the link that the demo printed.
            page.context.clear_cookies()
            demo.open_inbox(page, "pat")
            wait_for_link(page, "Buy printer paper").click()
            page.get_by_role("button", name="Approve purchase").click()
            mail = wait_until(lambda: re.search(r"Mail to orders@foolscap\S+ .*(http\S+) ", demo.output()))
            page.goto(mail[1])
            with page.expect_download() as download:
                page.get_by_role("link", name="quote.txt").click()
            assert "offers printer paper" in download.value.path().read_text()
            assert set(re.findall(r"http://[\d.]+:(\d+)", demo.output())) == {str(port)}

            started = descendants(demo.pid)
            assert len(started) > 2
            assert demo.press_ctrl_c() == 0
            wait_until(lambda: not any(map(is_alive, started)))
            assert "Traceback" not in demo.output()

        page.context.clear_cookies()
        with Demo(url, port, tmp_path) as demo:
            demo.open_inbox(page, "bob")
            wait_for_link(page, "order from Maple Street School")
            assert order_statuses(url) == ["confirmed", "shipped", "new"]


@pytest.mark.sqlite
def test_a_port_in_use_is_refused_in_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = manage(f"sqlite:///{tmp_path}/demo.sqlite3", "demo", "--port", str(taken.getsockname()[1]))
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert "--port" in line
