"""A client sees none of a value's details, and loses none by sending the value back."""

from datetime import datetime

import pytest

from agentflow import runs
from tests.graph.values import EVE, Patch, exactly
from tests.support.kit import ask, flow, fresh, state_of

pytestmark = pytest.mark.django_db

GIVEN = {"at": EVE, "patch": Patch(name="Ann")}
SHOWN = {"at": "2025-03-08T09:00:00-05:00", "patch": {"name": "Ann", "email": None}}
State = state_of(at=datetime, patch=Patch)


def test_an_answer_that_sends_back_what_it_was_shown_changes_nothing(api):
    run = runs.invoke(flow(ask(edit=["at", "patch"], assign="managers"), state=State), GIVEN)
    pending = run.pending.get()
    assert api.get(f"pending/{pending.pk}/")["values"] == SHOWN
    api.post(f"pending/{pending.pk}/answer/", {"decision": "approve", "changes": SHOWN})
    assert pending.decisions.get().changes == {}
    assert exactly(fresh(run).state) == exactly({**GIVEN, "log": []})


def test_an_edit_keeps_the_details_of_what_it_leaves_alone(api):
    run = runs.invoke(flow("a", state=State), GIVEN, pause_before=["a"])
    changes = {"at": "2025-03-08T14:00:00Z", "patch": {"name": "Bo", "email": None}}
    state = api.post(f"runs/{run.pk}/edit/", {"changes": changes})["state"]
    assert state == {**SHOWN, "patch": changes["patch"], "log": []}
    assert exactly(fresh(run).state) == exactly({"at": EVE, "patch": Patch(name="Bo"), "log": []})
