"""Review nodes and gates: what is shown, what may change, and where each decision leads."""

from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import pytest
from django import forms
from django.core.exceptions import ValidationError

from agentflow import (
    END,
    START,
    AlreadyAnswered,
    Answer,
    Conflict,
    InvalidAnswer,
    Ref,
    Retry,
    Review,
    append,
    reviews,
    runs,
)
from agentflow.models import PendingResponse
from agentflow.testing import assert_path, drain
from tests.bank.models import Account
from tests.support.factories import AccountFactory, UserFactory
from tests.support.kit import ask, build, chain, decide, deploy, each, flaky, flow, fresh, node, paid, pay, state_of

pytestmark = pytest.mark.django_db


def gated(given=None, **options):
    return runs.invoke(flow(node("pay", pay, approval=Review("Pay?", **options))), {"amount": 900, **(given or {})})


def refused(run, decision="approve", **more):
    """The fields of the InvalidAnswer, which must have changed nothing."""
    pending, head = run.pending.get(), fresh(run).head
    with pytest.raises(InvalidAnswer) as caught:
        reviews.answer(pending, decision, by=None, **more)
    assert (run.pending.get(), pending.decisions.count(), fresh(run).head) == (pending, 0, head)
    return caught.value.fields


def test_a_review_node_waits_and_records_the_answer():
    review = Review("Refund ${amount} for {text}?", show=["text"], edit=["amount"], into="answer", assign="managers")
    run = runs.invoke(flow(node("ok", review), pay), {"amount": "750.00", "text": "{other}", "other": "private"})
    pending, alice = run.pending.get(), UserFactory(username="alice", groups=["managers"])
    assert (run.status, run.next, pending.kind, pending.key, pending.path) == ("waiting", ["ok"], "review", "ok", "ok")
    assert pending.title == "Refund $750.00 for {other}?" and pending.title in run.reason
    assert pending.values == {"text": "{other}", "amount": Decimal(750)}

    row = reviews.answer(pending, by=alice, changes={"amount": "700"}, comment="Less postage")
    run, made = runs.advance(run), row.decisions.get()
    assert (row.status, row.values["amount"], run.status, paid()) == ("answered", 750, "completed", [700])
    assert (made.by, made.decision, made.changes, made.comment) == (alice, "approve", {"amount": 700}, "Less postage")
    assert run.state["answer"] == Answer("approve", "Less postage", {"amount": "700"}, "alice", made.created_at)
    assert [one.kind for one in run.history()] == ["input", "review", "step"]


def test_a_gate_shows_every_key_that_its_step_names():
    run = gated({"text": "shown", "other": "private"}, show=["text"])
    assert (run.pending.get().values, paid()) == ({"text": "shown", "amount": 900}, [])
    assert (decide(run).status, paid()) == ("completed", [900])


def test_a_gate_guards_a_subgraph():
    run = runs.invoke(flow(node("sub", chain(pay), approval=Review("?", edit=["amount"]))), {"amount": 9})
    assert (run.children.count(), paid()) == (0, [])
    assert (decide(run, changes={"amount": 4}).status, paid()) == ("completed", [4])


def test_reject_ends_the_run_and_applies_no_change():
    run = decide(gated(edit=["amount"]), "reject", changes={"amount": 1})
    assert (run.status, run.state["amount"], run.next, paid()) == ("rejected", 900, [], [])
    assert run.reason


@pytest.mark.parametrize("gate", [False, True])
@pytest.mark.parametrize(("decision", "path", "text"), [("redo", ["fix"], "new"), ("reject", ["sorry"], "old")])
def test_other_decisions_follow_their_routes(gate, decision, path, text):
    review = Review("?", edit=["text"], routes={"redo": "fix", "reject": "sorry"}, into="answer")
    graph = build(node("ok", approval=review) if gate else node("ok", review), "fix", "sorry")
    graph.edge(START, "ok", END)
    graph.edge("fix", END)
    graph.edge("sorry", END)
    run = decide(runs.invoke(deploy(graph), {"text": "old"}), decision, changes={"text": "new"})
    assert (run.status, run.state["text"], run.state["answer"].decision) == ("completed", text, decision)
    assert_path(run, path)


def test_the_route_out_of_a_review_sees_the_changes():
    graph = build(ask(edit=["n"]), "big")
    graph.edge(START, "review")
    graph.route("review", lambda n: "big" if n > 5 else END, ["big", END])
    graph.edge("big", END)
    assert_path(decide(runs.invoke(deploy(graph), {"n": 1}), changes={"n": 9}), ["big"])


def test_into_can_collect_every_answer():
    state = state_of(answers=Annotated[list[Answer], append])
    run = runs.invoke(flow(ask(into="answers", routes={"again": "review"}), state=state))
    assert [one.decision for one in decide(decide(run, "again")).state["answers"]] == ["again", "approve"]


def test_a_gate_is_asked_on_every_visit_but_not_on_a_retry():
    step, attempts = flaky(2, approval=Review("?"), retry=Retry(2, 0))
    graph = build(step)
    graph.edge(START, "flaky")
    graph.route("flaky", lambda log: END if len(log) == 2 else "flaky", ["flaky", END])
    run = decide(runs.invoke(deploy(graph)))
    assert (run.status, attempts) == ("failed", [1, 2])
    run = runs.advance(runs.retry(run))
    assert (run.status, run.state["log"], PendingResponse.objects.count()) == ("waiting", ["flaky"], 2)
    assert decide(run).status == "completed"


def test_when_false_asks_nobody():
    assert gated(when=lambda amount: amount > 900).status == "completed"
    assert runs.invoke(flow(ask(when=lambda: False), "a")).state["log"] == ["a"]
    assert (paid(), PendingResponse.objects.count()) == ([900], 0)


@pytest.mark.parametrize("option", ["when", "assign", "quorum", "description", "labels"])
def test_a_review_whose_function_raises_fails_closed(option):
    run = gated(**{option: lambda: 1 / 0})
    assert (run.status, run.error.partition(":")[0], paid()) == ("failed", "ZeroDivisionError", [])


def test_an_empty_edit_key_must_be_filled_in_to_approve():
    run = gated(edit=["text", "n"])
    assert set(refused(run, changes={"n": 0})) == {"text"}
    assert decide(run, changes={"n": 0, "text": "x"}).state["text"] == "x"
    assert decide(gated(edit=["text"]), "reject").status == "rejected"


def test_changes_replace_values_with_no_reducer():
    run = runs.invoke(flow("a", "b", ask(edit=["log", "total"]), "c"), {"total": 5})
    assert decide(run, changes={"log": ["a"], "total": 2}).state == {"log": ["a", "c"], "total": 2}


def test_a_bad_answer_names_each_field_and_leaves_the_question_open():
    run = gated({"text": "x", "n": 1}, show=["text"], edit=["amount", "n", "account"])
    changes = {"amount": "NaN", "n": 1.5, "text": "y", "nope": 1, "account": 0}
    assert set(refused(run, changes=changes)) == set(changes)
    assert "'approve'" in refused(run, "aprove")["decision"][0]
    assert set(refused(run, changes=["amount"])) == {"changes"}


def test_a_comment_with_a_nul_is_kept():
    run = decide(gated(into="answer"), comment="a\x00b \ud800")
    assert run.status == "completed" and run.state["answer"].comment.startswith("a")


def test_check_refuses_an_approval_after_a_chargeback():
    def still_funded(account, amount):
        if account.balance < amount:
            raise ValidationError("The order was charged back.")

    run = gated({"account": AccountFactory(balance=900)}, check=still_funded, edit=["amount"])
    Account.objects.update(balance=10)
    assert refused(run) == {"__all__": ["The order was charged back."]}
    assert (decide(run, changes={"amount": 10}).status, paid()) == ("completed", [10])


def test_check_does_not_stand_in_the_way_of_a_rejection():
    assert decide(gated(check=lambda: 1 / 0), "reject").status == "rejected"


def test_a_question_about_a_deleted_row_can_still_be_rejected():
    run = gated({"account": AccountFactory()}, show=["account"], check=lambda account: None)
    Account.objects.all().delete()
    assert "account" in run.pending.get().values
    assert refused(run)
    assert decide(run, "reject").status == "rejected"


class RefundForm(forms.Form):
    amount = forms.DecimalField(max_value=500)
    text = forms.CharField()

    def clean_text(self):
        return self.cleaned_data["text"].upper()

    def clean(self):
        if self.cleaned_data.get("text") == "FREE" and self.cleaned_data.get("amount"):
            raise ValidationError("Free means nothing to pay.")


def test_a_form_validates_and_cleans_answers():
    run = gated({"text": "x"}, edit=["amount", "text"], form=RefundForm)
    assert set(refused(run)) == {"amount"}
    assert set(refused(run, changes={"amount": 501, "text": " "})) == {"amount", "text"}
    assert refused(run, changes={"amount": 5, "text": "free"}) == {"__all__": ["Free means nothing to pay."]}
    assert (decide(run, changes={"amount": " 5 ", "text": " ok "}).state["text"], paid()) == ("OK", [5])


def test_a_form_takes_typed_values():
    class Typed(forms.Form):
        account = forms.ModelChoiceField(Account.objects.filter(name="open"))
        at = forms.SplitDateTimeField()
        urgent = forms.BooleanField(required=False)
        extra = forms.JSONField()

    state = state_of(account=Ref[Account], at=datetime, urgent=bool, extra=dict[str, int])
    one, two, closed = AccountFactory(name="open"), AccountFactory(name="open"), AccountFactory()
    given = {"account": one, "at": datetime(2024, 1, 1, tzinfo=UTC), "urgent": True, "extra": {"a": 1}}
    changes = {"account": two, "at": datetime(2025, 6, 1, 12, tzinfo=UTC), "urgent": False, "extra": {"b": 2}}
    graph = flow(ask(edit=list(given), form=Typed), state=state)
    assert decide(runs.invoke(graph, given)).state == {**given, "log": []}
    assert set(refused(run := runs.invoke(graph, given), changes={"account": closed})) == {"account"}
    assert decide(run, changes=changes).state == {**changes, "log": []}


def test_the_first_answer_wins_and_the_second_is_told_who_and_when():
    run = gated(assign="managers")
    alice, bob = (UserFactory(username=name, groups=["managers"]) for name in ("alice", "bob"))
    stale = run.pending.get()
    reviews.answer(run.pending.get(), by=alice)
    with pytest.raises(AlreadyAnswered, match=r"alice.*\d\d:\d\d"):
        reviews.answer(stale, "reject", by=bob)
    drain()
    assert (paid(), stale.decisions.count()) == ([900], 1)


def test_resume_never_passes_a_review():
    run = gated()
    for update in (None, {"amount": 1}):
        with pytest.raises(Conflict):
            runs.resume(run, update)
    assert (runs.advance(run).status, paid()) == ("waiting", [])


def test_get_finds_the_open_response_or_else_the_latest():
    graph = flow(node("sub", chain(ask(routes={"again": "review"}))))
    run = runs.invoke(graph, thread="t")
    first = reviews.get(graph, "t", "review")
    second = decide(run, "again").pending.get()
    assert reviews.get("flow", "t", "review") == second != first
    decide(run)
    assert reviews.get(graph, "t", "review") == second
    for thread, key in [("t", "other"), ("u", "review")]:
        with pytest.raises(PendingResponse.DoesNotExist):
            reviews.get(graph, thread, key)


def test_get_refuses_to_choose_between_open_responses():
    runs.invoke(each(ask()), {"items": [1, 2]}, thread="t")
    with pytest.raises(Conflict):
        reviews.get("flow", "t", "review")


def test_an_optional_step_with_a_missing_input_is_skipped_unasked():
    assert runs.invoke(flow(node("pay", pay, approval=Review("?"), optional=True))).status == "completed"


def test_a_change_that_breaks_the_way_out_is_refused_or_fails_visibly():
    graph = build(ask(edit=["n"]))
    graph.edge(START, "review")
    graph.route("review", lambda n: 1 // n, {1: END})
    run = runs.invoke(deploy(graph), {"n": 1})
    with suppress(InvalidAnswer):
        decide(run, changes={"n": 0})
    assert fresh(run).status == "failed" or run.pending.exists()


def test_a_review_that_loops_is_bounded_by_max_steps():
    run = runs.invoke(flow(ask(routes={"again": "review"}, deadline=0, on_deadline="again"), max_steps=5))
    assert run.error.startswith("StepLimitExceeded")


def test_a_form_whose_clean_changes_another_key_is_followed():
    class Capped(RefundForm):
        def clean(self):
            return {**self.cleaned_data, "amount": Decimal(0)} if self.cleaned_data.get("text") == "FREE" else None

    decide(gated({"amount": 5, "text": "x"}, edit=["amount", "text"], form=Capped), changes={"text": "free"})
    assert paid() == [0]
