"""A `Ref` gives back the very row that it was given."""

from dataclasses import dataclass
from datetime import date

import pytest
from django.db import connections
from django.db.backends.sqlite3.base import DatabaseWrapper

from agentflow import InvalidState, Ref, runs
from agentflow.engine.state import compatibility, loading
from agentflow.graph.codec import Key
from agentflow.graph.plain import dumps, has_details, loads
from agentflow.models.base import load_rows
from tests.bank.models import Account, Company, Party, Statement
from tests.graph.test_codec import holding
from tests.support.kit import ask, decide, fan, flow, fresh, node, sets, state_of


@pytest.fixture
def twins(db):
    """Two accounts with one key: the usual database's, and an archive's."""
    settings = connections.configure_settings({"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
    connections["archive"] = archive = DatabaseWrapper(settings["default"], "archive")
    with archive.schema_editor() as editor:
        editor.create_model(Account)
    live = Account.objects.create(name="live")
    yield live, Account.objects.using("archive").create(pk=live.pk, name="archived")
    archive.connection.close()
    del connections["archive"]


def read_after_a_pause(annotation, value, *, as_input=False):
    seen = []
    write = node("write", lambda: None if as_input else {"value": value})
    graph = holding(annotation, write, node("read", lambda value: seen.append(value)))
    run = runs.invoke(graph, {"value": value} if as_input else {}, pause_before=["read"])
    loading.cache.clear()
    runs.advance(runs.resume(run))
    return seen[0]


def test_rows_of_two_databases_with_one_key_stay_apart(twins):
    live, archived = twins
    back = read_after_a_pause(list[Ref[Account]], [archived, live, archived])
    assert [row.name for row in back] == ["archived", "live", "archived"]


def test_a_row_that_only_another_database_has_is_stored(twins):
    twins[0].delete()
    assert read_after_a_pause(Ref[Account], twins[1]).name == "archived"


def test_a_key_sent_back_untouched_still_means_the_other_database(twins):
    key = Key("value", list[Ref[Account]])
    shown = key.encode(list(twins), load_rows)
    assert loads(dumps(shown)) == [twins[0].pk] * 2
    assert key.is_same(shown, key.encode(key.parse(loads(dumps(shown)), shown=shown), load_rows))


def test_an_edit_from_one_twin_to_the_other_is_a_change(twins):
    run = runs.invoke(holding(Ref[Account], sets("a", value=twins[1]), sets("b")), pause_before=["b"])
    runs.edit(run, {"value": twins[0]})
    assert fresh(run).state["value"].name == "live"


def test_branches_that_choose_different_twins_conflict(twins):
    graph = fan([sets("a", value=twins[0])], [sets("b", value=twins[1])], state=state_of(value=Ref[Account]))
    assert "different values" in runs.advance(runs.start(graph)).error


class Replicated:
    def db_for_write(self, model, **hints):
        return "default"

    def db_for_read(self, model, **hints):
        return "archive"


def test_a_row_from_a_replica_is_loaded_from_the_primary(twins, settings):
    settings.DATABASE_ROUTERS = [Replicated()]
    key = Key("value", Ref[Account])
    plain = key.encode(twins[1], load_rows)
    assert not has_details(plain)
    assert key.decode(plain, load_rows).name == "live"


def test_a_child_in_another_table_comes_back_as_the_child(db):
    company = Company.objects.create(name="Acme", number="C-1")
    back = read_after_a_pause(list[Ref[Party]], [company, company.party])
    assert [(type(row), row.pk) for row in back] == [(Company, "C-1"), (Party, company.id)]
    assert dumps(Key("value", Ref[Party]).encode(company, load_rows)) == str(company.id)


def test_a_composite_key_is_stored_as_its_parts(db):
    row = Statement.objects.create(branch=7, day=date(2025, 1, 2))
    assert read_after_a_pause(Ref[Statement], row) == row
    key = Key("value", Ref[Statement])
    assert key.encode(key.parse([7, "2025-01-02"]), load_rows) == [7, "2025-01-02"]
    for wrong in (7, [7], [7, None], [7, "soon"], [8, "2025-01-02"]):
        with pytest.raises(InvalidState, match=r"bank\.Statement"):
            key.encode(wrong, load_rows)


@dataclass
class Payee:
    account: Ref[Account]


UPGRADES = {
    "whole": (Ref[Account], Ref[Account], lambda old: old, "completed"),
    "into a part": (Ref[Account], Payee, lambda old: {"account": old}, "blocked"),
    "out of a part": (Payee, Ref[Account], lambda old: old["account"], "blocked"),
}


@pytest.mark.parametrize(("before", "after", "move", "status"), UPGRADES.values(), ids=UPGRADES)
def test_an_upgrade_never_turns_a_row_into_its_twin(twins, before, after, move, status):
    seen, value = [], Payee(twins[1]) if before is Payee else twins[1]
    run = runs.invoke(flow(node("read", lambda: None), ask(), state=state_of(old=before)), {"old": value})
    steps = ask(), node("pay", lambda new: seen.append(getattr(new, "account", new).name))
    flow("read", *steps, state=state_of(new=after), version=2, upgrade=lambda _, old: {"new": move(old["old"])})
    if status == "blocked":
        assert "loses the database" in compatibility.misfit(run)
    else:
        assert (decide(run).status, seen) == (status, ["archived"])
