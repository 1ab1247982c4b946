"""Paging through a run's checkpoints."""

from base64 import b64encode

import pytest
from django.db import transaction

from agentflow import reviews, runs
from agentflow.api import paging
from agentflow.models import lineage
from tests.api import flows
from tests.support.kit import ask, decide, flow, fresh


def ids(rows):
    return [row["id"] for row in rows]


def history(run):
    return [str(checkpoint.pk) for checkpoint in fresh(run).history()]


@pytest.fixture
def walked(monkeypatch):
    """Every row that a walk along parent pointers has read."""
    rows, trace = [], lineage._trace
    monkeypatch.setattr(lineage, "_trace", lambda found, key: rows.extend(found) or trace(found, key))
    monkeypatch.setattr(paging, "PAGE_SIZE", 3)
    return rows


def test_all_the_pages_of_a_fork_read_each_checkpoint_once(api, walked):
    original = runs.invoke(flows.countdown, {"n": 20})
    fork = runs.advance(runs.fork(original.history()[10], {"n": 15}))
    for run in (original, fork):
        wanted = history(run)
        walked.clear()
        assert ids(api.all(f"runs/{run.pk}/checkpoints/")) == wanted
        assert len(walked) == len(wanted) > 20


def test_a_run_that_moves_between_pages_has_only_its_new_checkpoints_read(api, walked):
    run = runs.invoke(flow(*"abcdef", ask(), *"gh"))
    first, before = api.get(f"runs/{run.pk}/checkpoints/"), history(run)
    after = history(decide(run))
    walked.clear()
    assert ids(first["results"] + api.all(first["next"])) == after
    assert len(walked) == len(after) - len(before) > 0


def test_checkpoints_that_were_rolled_back_are_forgotten(api, walked):
    run = runs.invoke(flow("a", ask(edit=["n"]), *"bcdef"), {"n": 1})
    path = f"runs/{run.pk}/checkpoints/"
    with transaction.atomic():
        reviews.answer(run.pending.get(), "approve", by=None, changes={"n": 2})
        assert api.all(path)[-1]["update"] == {"n": 2}
        transaction.set_rollback(True)
    after = history(decide(fresh(run)))
    assert [ids(page["results"]) for page in api.pages(path)] == [after[n : n + 3] for n in range(0, len(after), 3)]


def test_a_cursor_of_the_first_release_leads_to_the_same_page(api):
    run = runs.invoke(flows.countdown, {"n": 60})
    page = api.get(f"runs/{run.pk}/checkpoints/?cursor={b64encode(b'p=50').decode()}")
    assert ids(page["results"]) == history(run)[50:]
    assert ids(api.get(page["previous"])["results"]) == history(run)[:50]
