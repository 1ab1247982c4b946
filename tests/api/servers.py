"""Real web servers on a test database, and a reader of server-sent events. None of it needs pytest."""

import json
import sys

from tests.support.cluster import django_env
from tests.support.processes import ProcessGroup, free_port

COMMANDS = {
    "gunicorn": ("gunicorn project.wsgi --threads 8 --bind 127.0.0.1:{port}", "Booting worker"),
    "uvicorn": ("uvicorn project.asgi:application --no-access-log --port {port}", "Uvicorn running"),
}


class Server(ProcessGroup):
    def __init__(self, name, database_url, *, settings="tests.api.host", flows=("tests.api.flows",), overrides=None):
        port = free_port()
        command, ready = COMMANDS[name]
        env = django_env(database_url, flows=flows, settings=overrides)
        env |= {"DJANGO_SETTINGS_MODULE": settings, "TEST_SERVER": name}
        super().__init__([sys.executable, "-m", *command.format(port=port).split()], ready=ready, env=env)
        self.port, self.url = port, f"http://127.0.0.1:{port}"
        self.api = f"{self.url}/agentflow/api"


def frames(chunks):
    """Each frame of a stream, as a dict of its fields. A comment is under the name ""."""
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n\n")
        for frame in whole:
            yield dict(line.decode().split(": ", 1) for line in frame.splitlines())
    assert not rest


def events(chunks):
    for frame in frames(chunks):
        if "data" in frame:
            event = strict_json(frame["data"])
            assert (frame["id"], frame["event"]) == (str(event["seq"]), event["kind"])
            yield event


def strict_json(text):
    def refuse(name):
        raise AssertionError(f"{name} is not JSON")

    return json.loads(text, parse_constant=refuse)
