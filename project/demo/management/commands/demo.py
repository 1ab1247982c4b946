import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.management import BaseCommand, CommandError, CommandParser, call_command
from django.db import OperationalError, connections
from django.urls import reverse

from project.demo.seeding import make_logins, seed_demos

HOST = "127.0.0.1"
GRACE_SECONDS = 10
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Command(BaseCommand):
    help = "Migrates, makes logins and sample work, then runs workers and the web server until Ctrl-C."
    requires_system_checks = ()  # migrate runs them

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--port", type=int, default=8000, help="the web server's port; 0 picks a free one")

    def handle(self, *args: Any, port: int, **options: Any) -> None:
        port = free_port(port)
        # For the links in mail, from this process and from its children.
        settings.AGENTFLOW["BASE_URL"] = os.environ.setdefault("BASE_URL", f"http://{HOST}:{port}")
        for stop_signal in STOP_SIGNALS:
            signal.signal(stop_signal, interrupt)
        with suppress(KeyboardInterrupt):
            self.serve(port, self.prepare())
        self.stdout.write("The demo has stopped.")

    def prepare(self) -> list[str]:
        self.stdout.write("Preparing the database...")
        try:
            call_command("migrate", verbosity=0, skip_checks=False)
        except OperationalError as error:
            raise CommandError(f"The database cannot be used. Check DATABASE_URL. {error}") from error
        logins = [
            f"Log in as {user} with the password {password} ({', '.join(map(str, user.groups.all())) or 'a customer'})"
            for user, password in make_logins()
        ]
        seed_demos()
        connections.close_all()
        return logins

    def serve(self, port: int, logins: list[str]) -> None:
        with child("qcluster") as workers, child("runserver", "--noreload", f"{HOST}:{port}") as web:
            announced = False
            while workers.poll() is None and web.poll() is None:
                if not announced and is_listening(port):
                    self.announce(port, logins)
                    announced = True
                time.sleep(0.2)
            ended = "web server" if workers.poll() is None else "worker cluster"
            raise CommandError(f"The {ended} ended by itself. Its output is above.")

    def announce(self, port: int, logins: list[str]) -> None:
        pages = {
            "Inbox": "agentflow:inbox",
            "Runs": "admin:agentflow_run_changelist",
            "Orders": "admin:shop_order_changelist",
            "Purchases, for the employee erin": "purchases",
        }
        if apps.is_installed("project.support"):
            pages["Support chat, for the customer carol"] = "support:chat"
        lines = [
            *(f"{title}: http://{HOST}:{port}{reverse(name)}" for title, name in pages.items()),
            *logins,
            'To ship an order, tick it under Orders and choose "Play the carrier". To refund it, cancel its run.',
            "Mail is printed here. To play a supplier, open the link in the mail to them.",
            "Press Ctrl-C to stop.",
        ]
        self.stdout.write("\n" + "\n".join(lines) + "\n\n", self.style.SUCCESS)
        self.stdout.flush()


def interrupt(*_: object) -> None:
    """Only the first signal counts, or a second Ctrl-C would cut short the stopping of the children."""
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, signal.SIG_IGN)
    raise KeyboardInterrupt


def free_port(wanted: int) -> int:
    try:
        with socket.create_server((HOST, wanted)) as listener:
            return int(listener.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise CommandError(f"Port {wanted} cannot be used: {error}. Choose another with --port.") from error


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@contextmanager
def child(*arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    """A management command in a process group of its own, so that nothing it forks outlives the demo."""
    command = [sys.executable, str(settings.BASE_DIR / "manage.py"), *arguments, "--skip-checks"]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    try:
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        # A step that is cut off here rolls back, and runs again the next time.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
