import re
from datetime import timedelta
from uuid import UUID

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from agentflow import access, reviews, runs
from agentflow.inbox import listing
from agentflow.models import PendingResponse
from tests.inbox.flows import refunds
from tests.inbox.reading import read
from tests.support.factories import StaffFactory, SuperuserFactory, UserFactory

INBOX = "/agentflow/inbox/"


def question(graph, amount, **options):
    return runs.invoke(graph, {"amount": amount}, **options).pending.get()


def test_the_tabs_count_and_list_only_what_is_put_to_me(client, manager, colleague):
    graph = refunds()
    question(graph, 1)
    reviews.answer(question(graph, 2), "reject", by=colleague)
    runs.cancel(question(graph, 3).run)
    question(refunds("theirs", assign="directors"), 4)
    question(refunds("webhook", assign=False), 5)
    runs.invoke(graph, {"amount": 6}, pause_before=["draft"])

    waiting, decided = read(client, INBOX).text(), read(client, INBOX, tab="decided").text()

    assert "Waiting for me 1 Decided 1" in waiting
    assert (waiting.count("Refund $"), decided.count("Refund $")) == (1, 1)
    assert "Refund $1?" in waiting
    assert "Refund $2? Refund" in decided and "decided by carl Rejected" in decided


def test_an_approval_that_needs_another_moves_to_my_decided_tab(client, manager):
    reviews.answer(question(refunds(quorum=2), 1), by=manager)
    text = read(client, INBOX, tab="decided").text()
    assert "Waiting for me 0 Decided 1" in text
    assert "1 of 2 approvals" in text


def test_the_overdue_come_first_and_stand_out(client, manager):
    question(refunds(), 1)
    late = question(refunds("urgent", deadline=60), 2)
    type(late).objects.filter(pk=late.pk).update(due_at=timezone.now() - timedelta(hours=3, seconds=5))
    text = read(client, INBOX).text()
    assert text.index("Refund $2?") < text.index("Overdue by 3 hours") < text.index("Refund $1?")


@pytest.mark.parametrize(
    ("query", "found"),
    [({"q": " REFUND  $12 "}, [12]), ({"workflow": "other"}, [34]), ({"q": "%"}, []), ({"q": "\x00$34"}, [34])],
)
def test_search_and_the_workflow_filter_narrow_the_list(client, manager, query, found):
    question(refunds(), 12)
    question(refunds("other"), 34)
    text = read(client, INBOX, **query).text()
    assert [amount for amount in (12, 34) if f"Refund ${amount}?" in text] == found


def test_a_full_page_takes_no_more_queries_than_one_row(client, manager):
    graph = refunds(quorum=2)
    question(graph, 0)
    with CaptureQueriesContext(connection) as few:
        read(client, INBOX)
    expected = len(few)
    for amount in range(1, 27):
        question(graph, amount)
    with CaptureQueriesContext(connection) as many:
        first = read(client, INBOX).text()
    assert len(many) == expected
    assert first.count("Refund $") == 25
    assert read(client, INBOX, page=99).text().count("Refund $") == 2


def walk(client, url, way):
    """The amounts on each page, following the pager one way, and the last page's address."""
    pages = []
    while True:
        page = read(client, url)
        pages.append([int(amount) for amount in re.findall(r"Refund \$(\d+)", page.text())])
        links = [link["href"] for link in page.all("a") if link.get("rel") == way]
        if not links:
            return pages, url
        url = INBOX + links[0]


@pytest.mark.parametrize("few", [1, 1000], ids=["a user with many", "a user with few"])
def test_decided_pages_both_ways_from_open_approvals_to_the_earliest_decision(client, manager, monkeypatch, few):
    monkeypatch.setattr(access, "_FEW", few)
    monkeypatch.setattr(listing, "PAGE_SIZE", 2)
    graph, seconded = refunds(), refunds("seconded", quorum=2)
    asked = {amount: question(graph, amount) for amount in range(1, 7)}
    for amount in (6, 1, 2, 3, 5, 4):
        reviews.answer(asked[amount], by=manager if amount % 2 else None)
    asked[1].refresh_from_db()
    PendingResponse.objects.filter(pk__in=[asked[2].pk, asked[3].pk]).update(closed_at=asked[1].closed_at)
    for amount in (7, 8, 9):
        reviews.answer(question(seconded, amount), by=manager)

    pages, last = walk(client, f"{INBOX}?tab=decided", "next")
    assert pages == [[9, 8], [7, 4], [5, 3], [2, 1], [6]]
    assert walk(client, last, "prev")[0] == pages[::-1]
    assert walk(client, f"{INBOX}?tab=decided&workflow=seconded", "next")[0] == [[9, 8], [7]]


RELEASED_PAGER = """<div id="content">{% for item in items %}{{ item.pending.title }} {% endfor %}
{% if page.has_other_pages %}
{% if page.has_previous %}<a rel="prev" href="{% querystring page=page.previous_page_number %}"></a>{% endif %}
{% if page.has_next %}<a rel="next" href="{% querystring page=page.next_page_number %}"></a>{% endif %}
{% endif %}</div>"""


def test_a_hosts_copy_of_the_first_releases_template_still_pages(client, manager, monkeypatch, settings, tmp_path):
    (tmp_path / "agentflow").mkdir()
    (tmp_path / "agentflow/inbox.html").write_text(RELEASED_PAGER)
    settings.TEMPLATES = [{**one, "DIRS": [tmp_path, *one["DIRS"]]} for one in settings.TEMPLATES]
    monkeypatch.setattr(listing, "PAGE_SIZE", 2)
    graph = refunds()
    for amount in range(1, 6):
        reviews.answer(question(graph, amount), by=manager)
    pages, last = walk(client, f"{INBOX}?tab=decided", "next")
    assert pages == [[5, 4], [3, 2], [1]] and walk(client, last, "prev")[0] == pages[::-1]


@pytest.mark.parametrize("page", [3, "after.\x00", "before.", f"after.{UUID(int=1)}"], ids=ascii)
def test_an_old_or_broken_link_into_decided_opens_its_first_page(client, manager, page):
    reviews.answer(question(refunds(), 1), by=manager)
    assert "Refund $1?" in read(client, INBOX, tab="decided", page=page).text()


@pytest.mark.parametrize(("decided", "shown"), [(2, "Decided 2 "), (3, "Decided 2+ ")])
def test_the_count_of_decided_questions_says_where_it_stops(client, manager, monkeypatch, decided, shown):
    monkeypatch.setattr(listing, "_MOST_COUNTED", 2)
    graph = refunds()
    for amount in range(decided):
        reviews.answer(question(graph, amount), by=manager)
    assert shown in read(client, INBOX).text()


def test_visible_runs_narrows_the_list_and_hides_the_review(client, manager, colleague, settings):
    settings.AGENTFLOW = {"VISIBLE_RUNS": "tests.inbox.flows.own_runs"}
    graph = refunds()
    question(graph, 1, by=manager)
    hidden = question(graph, 2, by=colleague)
    assert "Waiting for me 1 " in read(client, INBOX).text()
    assert client.get(f"{INBOX}{hidden.pk}/").status_code == 404
    assert client.post(f"{INBOX}{hidden.pk}/", {"decision": "approve"}).status_code == 404


def test_a_user_who_is_not_staff_answers_what_is_put_to_them(client, db):
    pending = question(refunds(), 1)
    client.force_login(UserFactory(groups=["managers"]))
    assert client.post(f"{INBOX}{pending.pk}/", {"decision": "approve"}).url == INBOX
    assert pending.decisions.get().decision == "approve"


def test_a_superuser_cannot_open_a_question_that_is_put_to_others(client, db):
    client.force_login(SuperuserFactory())
    assert client.get(f"{INBOX}{question(refunds(), 1).pk}/").status_code == 404


def test_the_admins_index_links_to_the_inbox_with_the_count_for_staff_without_permissions(client, manager):
    question(refunds(), 1)
    page = read(client, "/admin/")
    assert "Inbox (1 waiting)" in page.text()
    assert INBOX in [link["href"] for link in page.all("a")]


def test_the_hosts_own_admin_pages_make_no_query_of_ours(client, db):
    client.force_login(StaffFactory(permissions=["auth.view_group", "view_run"]))
    with CaptureQueriesContext(connection) as queries:
        read(client, "/admin/auth/group/")
    assert not [query for query in queries if "agentflow_" in query["sql"]]
