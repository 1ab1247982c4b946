from datetime import date

import pytest

from agentflow import runs, testing
from tests.admin.orders import Shop
from tests.api.helpers import EVERY_PERMISSION, Api, every_row
from tests.support.factories import UserFactory

NEWS = {"graph": "shop", "thread": "one", "name": "shipped", "value": "2027-01-04", "match": 7}


@pytest.fixture
def run(db):
    return runs.invoke(Shop(match=lambda amount: amount).graph, {"amount": 7}, thread="one")


def test_a_message_is_typed_and_its_key_outlasts_the_run(api, run):
    for _ in range(2):
        assert api.post("messages/", NEWS, headers={"Idempotency-Key": "k"})["id"] == str(run.pk)
        testing.drain()
    run.refresh_from_db()
    assert (run.status, run.state["arrives"], run.unread) == ("completed", date(2027, 1, 4), 0)
    assert api.all(f"runs/{run.pk}/checkpoints/")[-1]["kind"] == "message"
    assert api.post("messages/", NEWS, expect=409)["code"] == "conflict"


@pytest.mark.parametrize(
    "wrong", [{"graph": "shoe"}, {"name": "pack"}, {"value": "soon"}, {"value": None}, {"match": None}, {"match": 7.5}]
)
def test_a_bad_message_is_refused_by_name(api, run, wrong):
    before = every_row()
    assert api.post("messages/", NEWS | wrong, expect=400)["fields"].keys() == wrong.keys()
    assert every_row() == before


@pytest.mark.parametrize("change", [{}, {"match": None}])
@pytest.mark.parametrize("has_ended", [False, True])
def test_a_hidden_thread_is_like_one_with_no_run(run, scoped, has_ended, change):
    runs.send("shop", "one", "shipped", date(2027, 1, 4), match=8, idempotency_key="k")
    if has_ended:
        runs.cancel(run, undo=False)
    outsider, before = Api(UserFactory(username="outsider", permissions=EVERY_PERMISSION)), every_row()
    nothing = outsider.post("messages/", NEWS | change | {"thread": "outside"}, expect=404)
    for key in ("k", "new"):
        assert outsider.post("messages/", NEWS | change, expect=404, headers={"Idempotency-Key": key}) == nothing
    assert every_row() == before


def only_forks(user, found):
    return found.exclude(fork_label="a")


def test_a_visible_fork_is_no_way_to_its_hidden_source(api, run, settings):
    runs.fork(run.head)
    settings.AGENTFLOW = {"VISIBLE_RUNS": f"{__name__}.only_forks"}
    api.post("messages/", NEWS, expect=404)
    runs.cancel(run)
    assert api.post("messages/", NEWS)["fork_label"] == "b"


@pytest.mark.parametrize("verb", ["cancel", "release"])
@pytest.mark.parametrize(("body", "undone"), [(None, 2), ({"undo": False}, 0)])
def test_a_run_is_undone_unless_told_otherwise(api, verb, body, undone):
    run = runs.invoke(Shop("charge").graph)
    api.post(f"runs/{run.pk}/{verb}/", body)
    testing.drain()
    assert [event["kind"] for event in api.get(f"runs/{run.pk}/events/")["results"]].count("undone") == undone


@pytest.mark.parametrize(("body", "keys"), [({}, 2), ({"keep_key": True}, 1)])
def test_an_edit_keeps_the_key_only_if_asked(api, body, keys):
    shop = Shop("charge")
    run = runs.invoke(shop.graph)
    api.post(f"runs/{run.pk}/edit/", {"changes": {"amount": 1}, **body})
    runs.advance(runs.retry(run))
    assert (len(shop.keys), len(set(shop.keys))) == (2, keys)
