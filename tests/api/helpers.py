"""A client for the API, and runs in known states."""

import json
from decimal import Decimal

from django.apps import apps
from django.db import connection
from django.test import Client

from agentflow import runs
from tests.api import flows
from tests.api.servers import strict_json
from tests.support.factories import AccountFactory

ROOT = "/agentflow/api/"
EVERY_PERMISSION = [
    "view_run",
    "add_run",
    "change_run",
    "fork_run",
    "delete_run",
    "add_message",
    "change_pendingresponse",
    "answer_pendingresponse",
]


class Api:
    """Each response gets `body`, its strictly parsed JSON. With `expect`, the body alone is returned."""

    def __init__(self, user=None):
        self.user, self.client = user, Client()
        if user:
            self.client.force_login(user)

    def send(self, method, path, data=None, *, expect=None, content_type="application/json", **options):
        content = data if isinstance(data, bytes) else b"" if data is None else json.dumps(data)
        url = path if path.startswith("http") else ROOT + path
        response = self.client.generic(method, url, content, content_type, **options)
        if not response.streaming and response.content:
            assert response["Content-Type"] == "application/json"
            response.body = strict_json(response.content)
        if response.status_code >= 400:
            assert response.body["code"] and response.body["detail"]
            assert ("fields" in response.body) == (response.status_code == 400)
        if expect is None:
            return response
        assert response.status_code == expect, response.content
        return response.body

    def get(self, path, expect=200, **options):
        return self.send("GET", path, expect=expect, **options)

    def post(self, path, data=None, expect=200, **options):
        return self.send("POST", path, data, expect=expect, **options)

    def pages(self, path, link="next"):
        while path:
            yield (page := self.get(path))
            path = page[link]

    def all(self, path):
        return [row for page in self.pages(path) for row in page["results"]]

    def stream(self, path, **headers):
        return self.send("GET", path, headers={"Accept": "text/event-stream", **headers})


def waiting_payment(**options):
    return runs.invoke(flows.payment, {"account": AccountFactory(), "amount": Decimal("750.00")}, **options)


def every_row():
    """All that the tables hold, to show that a refusal wrote nothing."""
    models = [*apps.get_app_config("agentflow").get_models(), *apps.get_app_config("bank").get_models()]
    with connection.cursor() as cursor:  # the ORM would take longer than the requests that this surrounds

        def rows(options):
            key = ", ".join(field.column for field in options.pk_fields)
            cursor.execute(f"SELECT * FROM {options.db_table} ORDER BY {key}")
            return cursor.fetchall()

        return {model.__name__: rows(model._meta) for model in models}


def hide_by_thread(user, found):
    """A VISIBLE_RUNS: outsiders see only the threads that begin with "outside"."""
    return found.filter(thread__startswith="outside") if user.username.startswith("outsider") else found
