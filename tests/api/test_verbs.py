from decimal import Decimal

import pytest

from agentflow import runs
from agentflow.graph.registry import GRAPHS
from agentflow.models import Run
from agentflow.testing import drain
from tests.api import flows
from tests.api.helpers import ROOT, Api, every_row, waiting_payment
from tests.bank.models import Ledger
from tests.support.factories import UserFactory

pytestmark = pytest.mark.django_db


def settled(api, run):
    drain()
    return api.get(f"runs/{run.pk}/")


def answer(pending):
    return f"pending/{pending.pk}/answer/"


def test_a_paused_run_steps_and_resumes(api):
    run = runs.start(flows.countdown, {"n": 3})
    assert api.post(f"runs/{run.pk}/pause/")["pending"][0]["kind"] == "interrupt"
    api.post(f"runs/{run.pk}/resume/", {"step": True})
    assert settled(api, run)["state"]["n"] == 2
    api.post(f"runs/{run.pk}/resume/")
    assert settled(api, run)["status"] == "completed"


def test_an_update_is_typed_by_the_subgraph_that_is_paused(api):
    run = runs.invoke(flows.nested)
    api.post(f"runs/{run.pk}/resume/", {"update": {"blob": "AAE="}})
    assert settled(api, run)["status"] == "completed"
    assert run.children.get().state["blob"] == b"\0\1"


@pytest.mark.parametrize("body", [None, {"update": {"amount": "1"}}])
def test_resume_never_passes_a_review(api, body):
    assert api.post(f"runs/{waiting_payment().pk}/resume/", body, 409)["code"] == "conflict"


def test_a_failed_run_is_edited_and_retried(api):
    run = runs.invoke(flows.fragile)
    assert api.post(f"runs/{run.pk}/edit/", {"changes": {"n": 4}})["error"].startswith("ZeroDivisionError")
    api.post(f"runs/{run.pk}/retry/")
    assert settled(api, run)["state"]["total"] == 25


def test_goto_steers_a_failed_run(api):
    run = runs.invoke(flows.fragile)
    assert "Did you mean 'finish'" in api.post(f"runs/{run.pk}/edit/", {"goto": "finnish"}, 400)["fields"]["goto"][0]
    assert api.post(f"runs/{run.pk}/edit/", {"goto": "finish"})["next"] == ["finish"]


def test_retry_can_raise_the_budget(api):
    run = runs.invoke(flows.costly)
    api.post(f"runs/{run.pk}/retry/", {"budget": "2.50"})
    assert [settled(api, run)[name] for name in ("status", "spent")] == ["completed", "2"]


def test_release_tags_a_failed_run(api):
    run = runs.invoke(flows.fragile, thread="t")
    api.post(f"runs/{run.pk}/release/")
    [tag] = api.all("tags/?graph=api_fragile&thread=t")
    assert (tag["version"], tag["outcome"], tag["run"], tag["checkpoint"]) == (
        1,
        "failed",
        str(run.pk),
        str(run.head_id),
    )


def test_cancel_names_the_user_and_needs_no_body(api):
    url = f"{ROOT}runs/{waiting_payment().pk}/cancel/"
    assert api.client.post(url).json()["reason"].startswith("Cancelled by alice")
    assert api.client.post(url).status_code == 409


def test_a_fork_is_asked_afresh_on_its_own_values(api):
    run = waiting_payment()
    api.post(answer(run.pending.get()), {"decision": "approve"})
    drain()
    fork = api.post(f"checkpoints/{run.head_id}/fork/", {"changes": {"amount": "4900"}}, 201)
    drain()
    assert [row["title"] for row in api.all("pending/")] == ["Pay 4900?"]
    history = api.all(f"runs/{fork['id']}/checkpoints/")
    assert [(one["kind"], one["run"]) for one in history] == [
        ("input", str(run.pk)),
        ("step", str(run.pk)),
        ("fork", fork["id"]),
    ]
    assert Ledger.objects.get().amount == 750


def test_an_answer_changes_what_runs_and_names_the_authenticated_user(api):
    pending = waiting_payment().pending.get()
    body = {
        "decision": "approve",
        "changes": {"amount": 700.1},
        "comment": " ok\r\nfine ",
        "by": UserFactory().username,
    }
    [made] = api.post(answer(pending), body)["decisions"]
    assert (made["by"], made["changes"], made["comment"]) == ("alice", {"amount": "700.1"}, "ok\nfine")
    drain()
    assert Ledger.objects.get().amount == Decimal("700.10")


def test_a_late_answer_is_told_who_decided(api):
    pending = waiting_payment().pending.get()
    Api(UserFactory(username="bob", groups=["managers"])).post(answer(pending), {"decision": "reject"})
    late = api.post(answer(pending), {"decision": "approve", "changes": {"amount": "x"}}, 409)
    assert late["code"] == "already_answered" and "'reject' by bob" in late["detail"]
    assert api.all("pending/") == []
    assert [row["id"] for row in api.all("pending/?status=answered")] == [str(pending.pk)]


def test_a_question_says_what_must_be_filled_in(api):
    pending = runs.invoke(flows.survey).pending.get()
    row = api.get(f"pending/{pending.pk}/")
    assert row["labels"] == {"approve": "Approve", "reject": "Reject", "ask_later": "Ask later"}
    assert (row["schema"]["properties"], row["schema"]["required"]) == ({"n": {"type": "integer"}}, ["n"])
    assert list(api.post(answer(pending), {"decision": "approve"}, 400)["fields"]) == ["n"]


def test_a_change_under_a_quorum_returns_the_new_question(api):
    pending = runs.invoke(flows.joint, {"n": 1}).pending.get()
    reopened = api.post(answer(pending), {"decision": "approve", "changes": {"n": 2}})
    assert reopened["id"] != str(pending.pk)
    assert (reopened["status"], reopened["quorum"], reopened["values"]) == ("open", 2, {"n": 2})
    assert api.all("pending/") == []


def test_a_reassigned_question_can_be_read_but_not_answered_by_who_had_it(api):
    pending, carol = waiting_payment().pending.get(), Api(UserFactory(username="carol"))
    api.post(f"pending/{pending.pk}/reassign/", {"users": [" carol "]})
    assert api.get(f"pending/{pending.pk}/")["status"] == "open"
    assert api.post(answer(pending), {"decision": "approve"}, 403)["code"] == "not_allowed"
    assert carol.post(answer(pending), {"decision": "approve"})["status"] == "answered"


def test_reassigning_shows_the_question_only_to_who_may_read_it(api):
    pending = waiting_payment().pending.get()
    clerk, url = (
        Api(UserFactory(username="clerk", permissions=["change_pendingresponse"])),
        f"pending/{pending.pk}/reassign/",
    )
    assert clerk.post(url, {"groups": ["managers"]}) == {"id": str(pending.pk), "status": "open"}
    assert clerk.post(url, {"users": ["clerk"]}) == clerk.get(f"pending/{pending.pk}/")


def test_a_question_is_reassigned_to_a_group(api):
    pending, director = waiting_payment().pending.get(), Api(UserFactory(groups=["directors"]))
    api.post(f"pending/{pending.pk}/reassign/", {"groups": ["directors"]})
    assert [row["id"] for row in director.all("pending/")] == [str(pending.pk)]


def test_a_run_whose_code_is_gone_is_read_but_not_changed(api):
    run = waiting_payment()
    pending, changes = run.pending.get(), {"changes": {"amount": "1"}}
    del GRAPHS["api_payment"]
    before = every_row()
    assert api.get(f"runs/{run.pk}/")["state"]["amount"] == "750.00"
    assert api.get(f"pending/{pending.pk}/")["schema"] is None
    api.post(f"runs/{run.pk}/edit/", changes, 409)
    api.post(f"checkpoints/{run.head_id}/fork/", changes, 409)
    api.post(answer(pending), {"decision": "approve", **changes}, 409)
    assert every_row() == before


def test_values_that_break_a_router_are_refused(api):
    run = runs.invoke(flows.touchy, {"n": 1})
    refusal = api.post(f"checkpoints/{run.history()[0].pk}/fork/", {"changes": {"n": 0}}, 400)
    assert "ZeroDivisionError" in refusal["detail"] and Run.objects.count() == 1
