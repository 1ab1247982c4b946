"""Every route, against every kind of user."""

from dataclasses import dataclass

import pytest
from django.db import connection, transaction
from django.test import Client
from django.urls import resolve

from agentflow import runs
from agentflow.api.urls import urlpatterns
from tests.api import flows
from tests.api.helpers import EVERY_PERMISSION, ROOT, Api, every_row, waiting_payment
from tests.files import flows as file_flows
from tests.support.factories import PASSWORD, SuperuserFactory, UserFactory

pytestmark = pytest.mark.django_db
SIGNED_IN = ["nobody", "assignee", "outsider", "superuser", *EVERY_PERMISSION]


@dataclass
class Case:
    method: str
    path: str
    allowed: list
    body: dict | None = None
    success: int = 200
    others: int = 403
    outsider: int = 404
    """The outsider has every permission and is an assignee, but VISIBLE_RUNS hides these runs."""


VIEW, CHANGE, FORK = (["superuser", name] for name in ("view_run", "change_run", "fork_run"))
CASES = [
    Case("GET", "graphs/", VIEW, outsider=200),
    Case("GET", "graphs/api_payment/", VIEW, outsider=200),
    Case("GET", "health/", VIEW, outsider=200),
    Case("GET", "runs/", VIEW, outsider=200),
    Case("GET", "tags/", VIEW, outsider=200),
    Case("POST", "runs/", ["superuser", "add_run"], {"graph": "api_chat"}, success=201, outsider=201),
    Case("POST", "messages/", ["superuser", "add_message"], {"graph": "api_listening", "thread": "t", "name": "news"}),
    Case("GET", "runs/{waiting}/", VIEW),
    Case("GET", "runs/{child}/", VIEW),
    Case("GET", "runs/{waiting}/checkpoints/", VIEW),
    Case("GET", "runs/{waiting}/events/", VIEW),
    Case("STREAM", "runs/{waiting}/events/", VIEW),
    Case("GET", "runs/{purchase}/files/{file}/", VIEW),
    Case("GET", "checkpoints/{checkpoint}/", VIEW),
    Case("POST", "runs/{waiting}/pause/", CHANGE),
    Case("POST", "runs/{paused}/resume/", CHANGE),
    Case("POST", "runs/{failed}/retry/", CHANGE),
    Case("POST", "runs/{waiting}/cancel/", CHANGE),
    Case("POST", "runs/{failed}/release/", CHANGE),
    Case("POST", "runs/{paused}/resume/", FORK, {"update": {"blob": "AA=="}}),
    Case("POST", "runs/{waiting}/edit/", FORK, {"changes": {"amount": "1"}}),
    Case("POST", "checkpoints/{checkpoint}/fork/", FORK, success=201),
    Case("POST", "runs/{ended}/erase/", ["superuser", "delete_run"]),
    Case("GET", "pending/", SIGNED_IN, outsider=200),
    Case("GET", "pending/{assigned}/", ["assignee"], others=404),
    Case("GET", "pending/{quoted}/files/{file}/", ["assignee"], others=404),
    Case("POST", "pending/{assigned}/answer/", ["assignee"], {"decision": "approve"}, others=404),
    Case("GET", "pending/{unassigned}/", ["superuser", "answer_pendingresponse"], others=404),
    Case(
        "POST",
        "pending/{unassigned}/answer/",
        ["superuser", "answer_pendingresponse"],
        {"decision": "reject"},
        others=404,
    ),
    Case("POST", "pending/{assigned}/claim/", ["assignee"], others=404),
    Case("POST", "pending/{assigned}/unclaim/", ["assignee"], others=404),
    Case("POST", "pending/{assigned}/reassign/", ["superuser", "change_pendingresponse"], {"users": ["nobody"]}),
]


@pytest.fixture
def ids(scoped, settings):
    settings.STORAGES = {**settings.STORAGES, "default": {"BACKEND": "django.core.files.storage.InMemoryStorage"}}
    purchase = runs.invoke(file_flows.purchase, file_flows.order())
    waiting, paused = waiting_payment(), runs.invoke(flows.nested)
    runs.invoke(flows.private)
    runs.invoke(flows.listening, thread="t")
    return {
        "purchase": purchase.pk,
        "quoted": purchase.pending.get().pk,
        "file": purchase.state["quote"]._id,
        "waiting": waiting.pk,
        "checkpoint": waiting.head_id,
        "assigned": waiting.pending.get().pk,
        "unassigned": runs.invoke(flows.survey).pending.get().pk,
        "paused": paused.pk,
        "child": paused.children.get().pk,
        "ended": runs.cancel(waiting_payment()).pk,
        "failed": runs.invoke(flows.fragile).pk,
    }


@pytest.fixture
def users():
    everything = {"permissions": EVERY_PERMISSION, "groups": ["managers"]}
    return [
        *(UserFactory(username=name, permissions=[name]) for name in EVERY_PERMISSION),
        UserFactory(username="nobody", is_staff=True),
        UserFactory(username="assignee", groups=["managers"]),
        UserFactory(username="outsider", **everything),
        UserFactory(username="inactive", is_active=False, **everything),
        SuperuserFactory(username="superuser"),
    ]


@pytest.fixture
def people(users):
    return {"anonymous": Api(), **{user.username: Api(user) for user in users}}


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.method} {case.path} {case.allowed[-1]}")
def test_a_route_admits_only_those_with_its_permission(case, ids, users, settings):
    settings.AUTHENTICATION_BACKENDS = ["django.contrib.auth.backends.AllowAllUsersModelBackend"]
    path, before, found = case.path.format(**ids), every_row(), {}
    for user in [None, *users]:
        name, api = user.username if user else "anonymous", Api(user)
        with transaction.atomic():
            response = api.stream(path) if case.method == "STREAM" else api.send(case.method, path, case.body)
            found[name] = response.status_code
            if response.status_code >= 400:
                assert every_row() == before, name
            transaction.set_rollback(True)
    assert found == {
        **dict.fromkeys(SIGNED_IN, case.others),
        **dict.fromkeys(case.allowed, case.success),
        "anonymous": 403,
        "inactive": 403,
        "outsider": case.outsider,
    }


def test_the_cases_cover_every_route():
    covered = {(resolve(ROOT + case.path).url_name, case.method.lower()) for case in CASES if case.method != "STREAM"}
    assert covered == {
        (pattern.name, method)
        for pattern in urlpatterns
        for method in ("get", "post")
        if hasattr(pattern.callback.cls, method)
    }


@pytest.mark.parametrize("path", ["runs/", "tags/", "pending/", "pending/?status=open"])
def test_lists_hold_only_what_is_in_scope(path, ids, people):
    waiting_payment(thread="outside-1")
    runs.invoke(flows.private, thread="outside-1")
    assert {row["thread"] for row in people["outsider"].all(path)} == {"outside-1"}
    assert len({row["thread"] for row in people["superuser"].all(path) + people["assignee"].all("pending/")}) > 1


def test_a_hidden_row_looks_like_one_that_does_not_exist(ids, people):
    outsider = people["outsider"]
    assert outsider.get(f"runs/{ids['waiting']}/", 404) == outsider.get(f"runs/{ids['checkpoint']}/", 404)


@pytest.mark.parametrize("case", [case for case in CASES if case.allowed in (CHANGE, FORK)], ids=lambda case: case.path)
def test_acting_on_a_run_does_not_reveal_it(case, ids, people):
    body = people[case.allowed[-1]].post(case.path.format(**ids), case.body, case.success)
    assert set(body) == {"id", "graph", "thread", "fork_label", "status"}


def test_an_assignee_sees_the_question_and_nothing_more_of_the_run(ids, people):
    assignee, path = people["assignee"], f"pending/{ids['assigned']}/"
    seen = [
        assignee.get("pending/"),
        assignee.post(f"{path}answer/", {"decision": "approve", "changes": {"secre": "x"}}, 400),
        assignee.post(f"{path}answer/", {"decision": "approve"}),
        assignee.get(path),
    ]
    assert "secret" not in str(seen) and "only for staff" not in str(seen)


def test_a_session_needs_a_csrf_token(ids, people):
    client = Client(enforce_csrf_checks=True)
    client.login(username="assignee", password=PASSWORD)
    url, body = f"{ROOT}pending/{ids['assigned']}/answer/", {"decision": "approve"}
    assert client.post(url, body, "application/json").status_code == 403
    client.cookies["csrftoken"] = token = "a" * 32
    assert client.post(url, body, "application/json", headers={"X-CSRFToken": token}).json()["status"] == "answered"


def test_no_cache_may_keep_a_response(people):
    assert "no-store" in people["view_run"].send("GET", "runs/")["Cache-Control"]


@pytest.mark.parametrize("headers", [{}, {"Accept": "text/event-stream"}])
def test_a_refusal_of_events_leaves_the_hosts_transaction_usable(api, monkeypatch, headers):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    path = f"runs/{waiting_payment().pk}/events/"
    Api(UserFactory()).get(path, 403, headers=headers)
    api.get("runs/none/events/", 404, headers=headers)
    api.get(f"{path}?after=x", 400, headers=headers)
    assert not connection.get_rollback()
