"""What holds on every page: permissions, scope, text, and the host's own site."""

import pytest
from django.test import Client

from agentflow import reviews, runs, testing
from agentflow.models import Run
from tests.admin.flows import RUNS, one_step, page_of
from tests.inbox.flows import refunds
from tests.inbox.reading import Page, read
from tests.support.factories import StaffFactory, SuperuserFactory

ALL = {"view_run", "add_run", "change_run", "fork_run"}
MARKUP = "<marquee onstart='x'>\"{{ 7 }}"


@pytest.fixture
def run(operator):
    first = runs.invoke(refunds(), {"amount": 1}, thread="theirs", by=operator)
    runs.cancel(first)
    return runs.advance(runs.fork(first.head))


def row_pages(run):
    return [
        page_of(run),
        f"{RUNS}{run.pk}/edit/",
        f"{RUNS}{run.pk}/fork/{run.head_id}/",
        f"{RUNS}compare/?left={run.pk}&right={run.ancestor_id}",
        f"/admin/agentflow/pendingresponse/{run.pending.get().pk}/change/",
        f"/admin/agentflow/tag/{run.ancestor.tags.get().pk}/change/",
    ]


LISTS = [RUNS, f"{RUNS}overview/?graph=refund", "/admin/agentflow/pendingresponse/", "/admin/agentflow/tag/"]


def test_nothing_is_shown_without_view_run(client, run):
    client.force_login(StaffFactory(permissions=sorted(ALL - {"view_run"})))
    assert {client.get(url).status_code for url in (*row_pages(run), *LISTS)} == {403}


def test_each_change_needs_its_own_permission(client, run):
    changes = {
        "change_run": [f"{RUNS}{run.pk}/act/cancel/"],
        "fork_run": [f"{RUNS}{run.pk}/edit/", f"{RUNS}{run.pk}/fork/{run.head_id}/"],
        "add_run": [f"{RUNS}add/?graph=refund"],
    }
    for needed, urls in changes.items():
        client.force_login(StaffFactory(permissions=sorted(ALL - {needed})))
        assert {client.post(url, {}).status_code for url in urls} == {403}
    client.force_login(StaffFactory(permissions=["view_run"]))
    client.post(RUNS, {"action": "cancel", "_selected_action": run.pk, "confirmed": "yes"})
    page = read(client, page_of(run))
    assert not any(map(page.has, ("af-cancel", "af-pause", "af-edit", "af-fork-here")))
    assert Run.objects.get(pk=run.pk).status == "waiting"


def test_a_change_is_a_post_with_a_csrf_token(client, operator, run):
    strict, url = Client(enforce_csrf_checks=True), f"{RUNS}{run.pk}/act/cancel/"
    strict.force_login(operator)
    client.get(url)
    assert (strict.post(url).status_code, Run.objects.get(pk=run.pk).status) == (403, "waiting")


def test_visible_runs_binds_even_a_superuser(client, run, settings):
    settings.AGENTFLOW = {"VISIBLE_RUNS": "tests.inbox.flows.own_runs"}
    client.force_login(SuperuserFactory())
    assert {client.get(url).status_code for url in row_pages(run)} == {404}
    assert client.post(f"{RUNS}{run.pk}/act/cancel/").status_code == 404
    assert client.get(f"/agentflow/inbox/{run.pending.get().pk}/reassign/").status_code == 404
    client.post(RUNS, {"action": "cancel", "_selected_action": run.pk, "confirmed": "yes"})
    assert Run.objects.get(pk=run.pk).status == "waiting"
    for url in LISTS:
        text = read(client, url).text()
        assert not [secret for secret in ("theirs", "Refund $1?", "Waiting 1") if secret in text]


def test_not_even_a_superuser_edits_or_deletes_rows(client, run):
    client.force_login(SuperuserFactory())
    assert client.post(f"{RUNS}{run.pk}/delete/", {"post": "yes"}).status_code == 403
    assert client.post(page_of(run), {"status": "completed"}).status_code == 405
    client.post(RUNS, {"action": "delete_selected", "_selected_action": run.pk, "post": "yes"})
    assert Run.objects.get(pk=run.pk).status == "waiting"


def test_markup_in_state_titles_and_names_stays_text_and_nothing_is_inline(client, db):
    user = SuperuserFactory(username=MARKUP, groups=[MARKUP])
    client.force_login(user)
    graph = refunds(description="{reply}", labels={"approve": "{reply}"}, assign=MARKUP, routes={"redo": "pay"})
    first = runs.invoke(graph, {"amount": 1}, thread=MARKUP, by=user)
    reviews.answer(first.pending.get(), "redo", by=user, changes={"reply": MARKUP}, comment=MARKUP)
    runs.cancel(first, by=user)
    run = runs.fork(Run.objects.get().head, by=user)
    testing.drain()
    review = f"/agentflow/inbox/{run.pending.get().pk}/"
    for url in (*row_pages(run), *LISTS, review, f"{review}reassign/", "/agentflow/inbox/?tab=decided"):
        page = Page(client.get(url, follow=True))
        assert not page.all("marquee"), url
        assert not page.all("style"), url
        assert all("src" in script for script in page.all("script")), url
        assert not [name for _, attrs in page.elements for name in attrs if name == "style" or name[:2] == "on"], url
    assert MARKUP in read(client, review).text()


@pytest.mark.urls("tests.admin.custom_urls")
def test_a_custom_site_serves_the_pages_and_lends_the_inbox_its_login(client, run):
    review = f"/flows/inbox/{run.pending.get().pk}/"
    for url in (*row_pages(run), *LISTS, "/admin/"):
        page = Page(client.get(url.replace("/admin/", "/office/"), follow=True))
        assert "Back office" in page.text("header")
    links = {link["href"] for link in read(client, review).all("a")}
    assert {"/office/", f"/office/agentflow/run/{run.pk}/change/"} <= links
    client.logout()
    assert client.get(review).url.startswith("/office/login/")


@pytest.mark.urls("tests.admin.bare_urls")
def test_the_inbox_works_with_no_admin_site(client, run):
    pending = run.pending.get()
    assert b"Refund $1?" in client.get("/flows/inbox/").content
    assert (
        b"Approved: Refund" in client.post(f"/flows/inbox/{pending.pk}/", {"decision": "approve"}, follow=True).content
    )
    client.logout()
    assert client.get("/flows/inbox/").url.startswith("/accounts/login/")


def test_the_pages_open_without_time_zones_and_in_another_language(client, settings, operator):
    settings.USE_TZ, settings.LANGUAGE_CODE, settings.USE_THOUSAND_SEPARATOR = False, "de", True
    run = runs.invoke(refunds(deadline=3600), {"amount": "1200.50"})
    assert read(client, f"/agentflow/inbox/{run.pending.get().pk}/").fields["value-amount"] == "1200,50"
    assert "1.200,50" in read(client, page_of(run)).text("af-state")
    assert "Refund $1200.50?" in read(client, "/agentflow/inbox/").text()


def test_the_reassign_page_hides_the_title_from_who_may_not_read_the_question(client, run):
    client.force_login(StaffFactory(permissions=["change_pendingresponse"]))
    url = f"/agentflow/inbox/{run.pending.get().pk}/reassign/"
    assert "Refund $1?" not in read(client, url).text()
    assert "Refund $1?" not in client.post(url, {"people": "olga"}, follow=True).content.decode()
    client.force_login(StaffFactory(permissions=["change_pendingresponse", "view_run"]))
    assert "Refund $1?" in read(client, url).text()


def test_someone_elses_cancelled_run_bars_a_thread_at_neither_door(client, operator):
    graph = one_step(lambda: None, graph_options={"release": False})
    for thread in ("page", "api"):
        runs.cancel(runs.start(graph, thread=thread, by=operator))
    client.force_login(StaffFactory(permissions=["add_run"]))
    by_page = client.post(f"{RUNS}add/?graph=single", {"thread": "page"})
    by_api = client.post("/agentflow/api/runs/", {"graph": "single", "thread": "api"}, content_type="application/json")
    assert (by_page.status_code, by_api.status_code) == (302, 201)
