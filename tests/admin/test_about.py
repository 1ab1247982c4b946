"""Runs are found from the host's rows that they are about."""

from datetime import timedelta
from typing import TypedDict

import pytest
from django.contrib.auth.models import Permission
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext, isolate_apps

from agentflow import END, START, Graph, InvalidState, Ref, Review, register, reviews, runs, upkeep
from agentflow.models.subject import Subject, row_key
from tests.admin.flows import RUNS, page_of
from tests.bank.models import Account, Ledger
from tests.support.factories import AccountFactory, StaffFactory


class Transfer(TypedDict, total=False):
    payer: Ref[Account]
    payees: list[Ref[Account]]


@pytest.fixture
def graph(db):
    graph = Graph("transfer", Transfer)
    graph.add("check", Review("Pay <b>now</b>?", assign="managers"))
    graph.edge(START, "check", END)
    return register(graph)


def test_a_run_is_about_its_inputs_rows_and_those_that_it_was_given(graph):
    payer, payee, given, other = AccountFactory.create_batch(4)
    entry = Ledger.objects.create(pk=other.pk)
    first = runs.invoke(graph, {"payer": payer.pk, "payees": [payee, payer]}, about=[given, entry])
    second = runs.start(graph, about=payer)
    fork = runs.fork(first.head)
    assert list(runs.about(payer)) == [fork, second, first]
    assert [list(runs.about(row)) for row in (payee, given, entry)] == [[fork, first]] * 3
    assert not runs.about(other) and not runs.about(Account())
    assert list(runs.about(Account(pk=str(payer.pk))).filter(status="waiting")) == [first]


@isolate_apps("tests.bank")
def test_a_proxy_or_a_child_is_the_same_row():
    meta = {"app_label": "bank"}
    proxy = type("Proxy", (Account,), {"__module__": __name__, "Meta": type("Meta", (), {**meta, "proxy": True})})
    child = type("Child", (proxy,), {"__module__": __name__, "Meta": type("Meta", (), meta)})
    assert row_key(Account(pk=7)) == row_key(proxy(pk=7)) == row_key(child(pk=7)) != row_key(Account(pk=8))


@pytest.mark.parametrize("about", [[Account()], "order-1", 7, [None], Account, [Account(pk=1)] * 10_001])
def test_only_saved_rows_are_taken(graph, about):
    with pytest.raises(InvalidState, match="about takes"):
        runs.start(graph, about=about)


def test_the_tie_goes_with_a_rollback_and_with_the_run(graph):
    account = AccountFactory()
    with transaction.atomic():
        runs.start(graph, {"payer": account})
        transaction.set_rollback(True)
    assert not Subject.objects.exists()
    runs.cancel(runs.start(graph, {"payer": account}))
    assert sum(upkeep.prune(timedelta(0), 0, False)) == 1
    assert not Subject.objects.exists()


def test_a_row_that_cannot_be_printed_still_starts_a_run(graph, monkeypatch):
    account = AccountFactory()
    monkeypatch.setattr(Account, "__str__", lambda _: None)
    assert runs.start(graph, {"payer": account}).about == f"Account {account.pk}"


def test_lists_show_a_run_by_its_row_and_find_it(graph, operator, client):
    run = runs.start(graph, {"payer": AccountFactory(name="Acme <Ltd>")})
    other = runs.start(graph, {"payer": AccountFactory(name="Globex")})
    found = client.get(RUNS, {"q": "acme"}).text
    assert "Acme &lt;Ltd&gt;" in found and page_of(run) in found and page_of(other) not in found


def nothing(_user, queryset):
    return queryset.none()


@pytest.mark.urls("tests.admin.row_urls")
def test_a_rows_page_shows_as_much_as_the_viewer_may_see(graph, client, settings):
    account = AccountFactory()
    run = runs.invoke(graph, {"payer": account})
    pending = run.pending.get()
    marks = ["Pay &lt;b&gt;now", f"/agentflow/inbox/{pending.pk}/", f"/office/agentflow/run/{run.pk}/change/"]

    def seen(**rights):
        client.force_login(user := StaffFactory(**rights))
        user.user_permissions.add(*Permission.objects.filter(codename__in=["change_account", "add_account"]))
        page = client.get(f"/office/bank/account/{account.pk}/change/").text
        assert 'name="balance"' in page
        return [mark in page for mark in marks]

    assert seen() == [False, False, False]
    assert seen(groups=["managers"]) == [True, True, False]
    assert seen(permissions=["view_run"]) == [True, False, True]
    assert "af-runs" not in client.get("/office/bank/account/add/").text
    settings.AGENTFLOW = {"VISIBLE_RUNS": f"{__name__}.nothing"}
    assert seen(groups=["managers"], permissions=["view_run"]) == [False, False, False]
    settings.AGENTFLOW = {}
    reviews.answer(pending, by=None)
    assert seen(groups=["managers"], permissions=["view_run"]) == [False, False, True]


@pytest.mark.urls("tests.admin.row_urls")
def test_a_rows_page_makes_the_same_queries_for_any_number_of_runs(graph, admin_client):
    account, counts = AccountFactory(), []
    for more in (1, 1, 22):
        for _ in range(more):
            runs.invoke(graph, {"payer": account})
        with CaptureQueriesContext(connection) as queries:
            page = admin_client.get(f"/office/bank/account/{account.pk}/change/").text
        counts.append(len(queries))
    assert counts[1] == counts[2] and "At most 20 of each" in page
