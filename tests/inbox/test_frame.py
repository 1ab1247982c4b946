"""The inbox in hosts of every shape: their logins, their templates, and no admin."""

import json
import os
import subprocess
import sys
from uuid import uuid4

import pytest
from django.urls import re_path

from agentflow import runs
from agentflow.models.decision import Decision
from tests.inbox import hosts
from tests.inbox.flows import refunds
from tests.inbox.reading import Page, read
from tests.support.cluster import django_env
from tests.support.factories import UserFactory
from tests.support.processes import ROOT

INBOX = "/agentflow/inbox/"


@pytest.mark.urls("tests.inbox.hosts")
@pytest.mark.parametrize(
    ("login_url", "reached"),
    [
        ("login", "/door/"),
        ("/door/", "/door/"),
        ("/local.html", "/local.html"),
        ("https://sso.example/in", "https://sso.example/in"),
        ("no_such_name", "/admin/login/"),
        ("/missing.html", "/admin/login/"),
        ("/accounts/login/", "/admin/login/"),
    ],
)
def test_a_stranger_goes_to_login_url_if_it_leads_somewhere(client, db, settings, login_url, reached):
    settings.LOGIN_URL = login_url
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "django.contrib.auth.middleware.LoginRequiredMiddleware"]
    address, _, query = client.get(INBOX).url.partition("?")
    assert address == reached
    assert query.endswith(INBOX)


@pytest.mark.parametrize(
    ("route", "reached"),
    [(r"^.*$", "/admin/login/"), (r"^(?!api/)", "/admin/login/"), (r"^accounts/login/$", "/accounts/login/")],
)
def test_a_front_end_that_takes_every_address_is_no_login_page(client, db, settings, route, reached):
    patterns = [*hosts.urlpatterns[:2], re_path(route, lambda request: None)]
    settings.ROOT_URLCONF, settings.LOGIN_URL = type("Urls", (), {"urlpatterns": patterns}), "/accounts/login/"
    assert client.get(INBOX).url.partition("?")[0] == reached


def test_an_inactive_user_whom_the_backend_admits_is_refused(client, db, settings):
    settings.AUTHENTICATION_BACKENDS = ["django.contrib.auth.backends.AllowAllUsersModelBackend"]
    client.force_login(UserFactory(is_active=False))
    assert client.get(INBOX).status_code == 403


@pytest.mark.urls("tests.inbox.hosts")
def test_a_plain_user_gets_the_hosts_logout_and_nothing_of_the_admin(client, db):
    client.force_login(UserFactory(username="pat"))
    assert b"admin" not in client.get(INBOX).content.lower()
    page = read(client, INBOX)
    assert "pat Log out" in page.text("header")
    assert page.all("form")[0]["action"] == "/exit/"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("standalone.html", '{% extends "agentflow/standalone.html" %}{% block branding %}Acme{% endblock %}'),
        ("standalone.html", "Acme {% block extrastyle %}{% endblock %}{% block content %}{% endblock %}"),
        ("base.html", "{% extends af_base %}{% block content %}Acme {% block page %}{% endblock %}{% endblock %}"),
        (
            "base.html",
            '{% extends "admin/base.html" %}{% block content %}Acme {% block page %}{% endblock %}{% endblock %}',
        ),
    ],
)
def test_one_template_restyles_every_page(client, db, settings, tmp_path, name, text):
    (tmp_path / "agentflow").mkdir()
    (tmp_path / "agentflow" / name).write_text(text)
    settings.TEMPLATES = [{**settings.TEMPLATES[0], "DIRS": [tmp_path]}]
    pending = runs.invoke(refunds(bulk=True, delegate=True), {"amount": 1}).pending.get()
    client.force_login(UserFactory(groups=["managers"]))
    for path in ("", f"{pending.pk}/", f"{pending.pk}/reassign/", f"together/?id={pending.pk}"):
        html = client.get(INBOX + path).content.decode()
        assert "Acme" in html
        assert "Refund $1?" in html


WITHOUT_THE_ADMIN = """
import django
django.setup()
from django.core.management import call_command
from django.test import Client
from agentflow import runs
from tests.inbox.flows import refunds
from tests.support.factories import UserFactory

call_command("check")
client = Client(SERVER_NAME="localhost")
assert client.get("/flows/inbox/").url.startswith("/accounts/login/")
client.force_login(UserFactory(groups=["managers"]))
pending = runs.invoke(refunds(), {"amount": 1}).pending.get()
for path in ("", f"{pending.pk}/"):
    assert b"Refund $1?" in client.get(f"/flows/inbox/{path}").content
client.post(f"/flows/inbox/{pending.pk}/", {"decision": "approve"}, follow=True)
"""


@pytest.mark.sqlite
def test_the_inbox_works_where_neither_the_admin_nor_messages_are_installed(transactional_db, database_url, settings):
    host = {
        "ROOT_URLCONF": "tests.admin.bare_urls",
        "INSTALLED_APPS": [app for app in settings.INSTALLED_APPS if not app.endswith((".admin", ".messages"))],
        "MIDDLEWARE": [name for name in settings.MIDDLEWARE if ".messages." not in name],
        "TEMPLATES": [{"BACKEND": settings.TEMPLATES[0]["BACKEND"], "APP_DIRS": True}],
    }
    host["INSTALLED_APPS"] = [app for app in host["INSTALLED_APPS"] if not app.startswith("project.")]
    env = {**os.environ, **django_env(database_url), "TEST_SETTINGS": json.dumps(host)}
    subprocess.run([sys.executable, "-c", WITHOUT_THE_ADMIN], env=env, cwd=ROOT, check=True, timeout=300)
    assert Decision.objects.get().decision == "approve"


@pytest.mark.parametrize("rest", ["", "reassign/", "files/0/"])
def test_a_link_to_someone_elses_review_is_explained_and_looks_like_one_to_none(client, db, rest):
    pending = runs.invoke(refunds(), {"amount": 5}).pending.get()
    client.force_login(UserFactory(username="pat"))
    theirs, none = (client.get(f"{INBOX}{pk}/{rest}") for pk in (pending.pk, uuid4()))
    assert (theirs.status_code, none.status_code) == (404, 404)
    assert "You are signed in as pat. It was not put to that account" in Page(theirs).text() == Page(none).text()


def test_a_delegate_is_not_told_to_choose_a_group_that_the_page_lacks(client, db):
    pending = runs.invoke(refunds(delegate=True), {"amount": 5}).pending.get()
    client.force_login(UserFactory(groups=["managers"]))
    assert "Name someone." in Page(client.post(f"{INBOX}{pending.pk}/reassign/", {"people": " "})).text()
