"""What a reviewer saw is what runs: no edit, fork or update rides on an earlier approval."""

from contextlib import suppress

import pytest

from agentflow import Conflict, InvalidAnswer, NotAllowed, Review, Sleep, access, reviews, runs
from agentflow.models import Checkpoint
from agentflow.testing import drain
from tests.support.factories import UserFactory
from tests.support.kit import after, ask, boom, chain, decide, each, fan, flaky, flow, fresh, node, paid, pay, sets

pytestmark = pytest.mark.django_db
CHANGES = {
    "edit": runs.edit,
    "fork": lambda run, changes: runs.fork(run.head, changes),
    "resume": runs.resume,
}
every_change = pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
SHOWN = ask(show=["amount"])


def stopped_before_pay(graph, **given):
    """The run that stands before `pay`, with every review behind it approved."""
    run = runs.invoke(graph, {"amount": 900, **given}, pause_before=["pay"])
    while review := run.pending.filter(kind="review").first():
        run = decide(run, key=review.key)
    return run.pending.get().run


@every_change
@pytest.mark.parametrize(
    "review",
    [
        SHOWN,
        ask(edit=["amount"]),
        node("review", Review("Pay {amount}?")),
        ask(description=lambda amount: str(amount)),
        ask(check=lambda amount: None),
        ask(quorum=lambda state: 1),
        ask(when=lambda amount: amount > 1000),
    ],
)
def test_a_key_that_a_review_showed_or_read_cannot_change(change, review):
    run = stopped_before_pay(flow(review, "between", pay))
    with pytest.raises(Conflict, match=r"'amount'.*[Ff]ork from before"):
        change(run, {"amount": 4900})


@every_change
@pytest.mark.parametrize(
    "make",
    [
        lambda: flow(SHOWN, node("sub", chain(pay))),
        lambda: flow(node("sub", chain(SHOWN)), pay),
        lambda: flow(node("one", chain(node("in", chain(SHOWN)))), node("two", chain(node("in", chain(pay))))),
        lambda: flow(node("sub", chain(pay), approval=Review("?"))),
        lambda: flow(ask(show=["n"]), node("sub", chain(pay), takes={"amount": lambda n: n})),
        lambda: flow(ask(show=["n"]), node("sub", chain(pay), takes={"amount": "n"})),
        lambda: fan([SHOWN], ["b"], join=pay),
        lambda: fan([SHOWN], [pay]),
        lambda: each(SHOWN, pay),
    ],
)
def test_the_guard_crosses_branches_and_subgraphs(change, make):
    run = stopped_before_pay(make(), n=900, items=[1])
    with pytest.raises(Conflict, match="'amount'"):
        change(run, {"amount": 4900})


@every_change
def test_other_keys_and_keys_that_a_step_wrote_since_may_change(change):
    run = stopped_before_pay(flow(SHOWN, sets("fee", amount=901), pay))
    run = runs.advance(change(run, {"amount": 5, "text": "x"}))
    assert run.state["amount"] == 5


@every_change
def test_repeating_the_approved_value_is_allowed(change):
    assert change(stopped_before_pay(flow(SHOWN, pay)), {"amount": 900, "text": "x"}).state["text"] == "x"


def test_the_guard_outlives_other_edits_and_forks():
    run = runs.edit(stopped_before_pay(flow(SHOWN, pay)), {"text": "x"})
    fork = runs.fork(runs.fork(run.head, {"n": 1}).head)
    with pytest.raises(Conflict):
        runs.edit(fork, {"amount": 4900})


def test_a_fork_from_before_the_review_asks_afresh():
    run = decide(runs.invoke(flow("first", SHOWN, pay), {"amount": 900}))
    fork = runs.advance(runs.fork(after(run, "first"), {"amount": 4900}))
    assert (fork.pending.get().values, paid()) == ({"amount": 4900}, [900])


@pytest.mark.parametrize("changes", [None, {"amount": 4900}])
@pytest.mark.parametrize("asks", ["gate", "ask"])
def test_no_fork_of_an_approved_step_pays_on_the_old_approval(asks, changes):
    def asking(ctx, amount):
        ctx.ask("sure", Review("Pay {amount}?"))
        pay(amount)

    step = node("pay", pay, approval=Review("Pay?")) if asks == "gate" else asking
    for checkpoint in decide(runs.invoke(flow("first", step), {"amount": 900})).history():
        runs.advance(runs.fork(checkpoint, changes))
    assert paid() == [900]


@pytest.mark.parametrize("decision", ["reject", "cancel"])
@pytest.mark.parametrize("gate", [False, True])
def test_no_fork_of_a_rejected_run_pays_unasked(gate, decision):
    nodes = [node("pay", pay, approval=Review("?"))] if gate else [SHOWN, pay]
    run = runs.invoke(fan(["x", *nodes], ["y"]), {"amount": 900})
    decide(run, "reject") if decision == "reject" else runs.cancel(run)
    for checkpoint in list(Checkpoint.objects.all()):
        runs.advance(runs.fork(checkpoint))
    assert paid() == []


def test_an_edit_starts_a_new_visit_so_the_gate_is_asked_again():
    step, attempts = flaky(1, approval=Review("?"))
    run = runs.advance(runs.retry(runs.edit(decide(runs.invoke(flow(step))), {"text": "x"})))
    assert (run.status, attempts) == ("waiting", [1])


def test_goto_a_gated_step_asks_its_gate():
    run = runs.invoke(flow(boom, node("pay", pay, approval=Review("?"))), {"amount": 1})
    assert (runs.advance(runs.retry(runs.edit(run, {}, goto="pay"))).status, paid()) == ("waiting", [])


@pytest.mark.parametrize("asks", ["gate", "ask"])
def test_an_update_on_resume_does_not_ride_on_the_visits_approval(asks):
    def asking(ctx, amount):
        ctx.ask("sure", Review("Pay {amount}?"))
        pay(amount)

    step = node("pay", pay, approval=Review("Pay?")) if asks == "gate" else asking
    run = decide(runs.pause(runs.invoke(flow(step), {"amount": 900})))
    with suppress(Conflict):
        runs.advance(runs.resume(run, {"amount": 4900}))
    assert (fresh(run).status, paid()) == ("waiting", [])


def test_a_branch_edited_before_its_sibling_is_approved_does_not_ride_on_that_approval():
    run = runs.invoke(fan([SHOWN], ["b"], join=pay), {"amount": 900}, pause_before=["b"])
    with suppress(Conflict):
        runs.resume(run, {"amount": 4900})
    run = runs.advance(run)
    assert run.pending.get(key="review").values == {"amount": 900}
    decide(run, key="review")
    assert 4900 not in paid()


def test_a_map_item_from_an_approved_list_cannot_change():
    graph = flow(ask(show=["items"]), node("sub", each(node("pay", lambda item: pay(item)), name="inner")))
    with pytest.raises(Conflict, match="'item'"):
        runs.edit(stopped_before_pay(graph, items=[900]), {"item": 4900})


def test_a_change_cannot_take_a_gate_past_its_assignees_authority():
    review = Review("Pay?", edit=["amount"], assign=lambda amount: "directors" if amount > 5000 else "clerks")
    run = runs.invoke(flow(node("pay", pay, approval=review)), {"amount": 100})
    with suppress(InvalidAnswer):
        decide(run, by=UserFactory(groups=["clerks"]), changes={"amount": 9000})
    assert paid() == []


@every_change
@pytest.mark.parametrize(
    "make",
    [
        lambda: flow(node("sub", chain(ask(edit=["amount"]))), "b", pay),
        lambda: fan([ask(edit=["amount"])], ["b"], join=pay),
        lambda: flow(ask(edit=["amount"]), node("sub", chain("a")), pay),
    ],
)
def test_the_reviewers_own_change_is_guarded_after_a_join(change, make):
    run = decide(runs.invoke(make(), {"amount": 1}, pause_before=["pay"]), changes={"amount": 900})
    with pytest.raises(Conflict, match="'amount'"):
        change(run, {"amount": 4900})


def test_a_subgraphs_key_that_is_given_to_an_approved_key_cannot_be_edited():
    graph = flow(SHOWN, node("sub", chain("inner"), takes={}, gives={"n": "amount"}), pay)
    run = decide(runs.invoke(graph, {"amount": 900}, pause_before=["inner"]))
    with suppress(Conflict):
        runs.advance(runs.resume(run, {"n": 4900}))
    assert 4900 not in paid()


@every_change
@pytest.mark.parametrize("source", ["amount", lambda amount: amount], ids=["by name", "computed"])
@pytest.mark.parametrize("gated", [True, False], ids=["gate", "review before"])
def test_a_key_that_was_approved_with_no_value_cannot_get_one_in_a_subgraph(change, source, gated):
    options = {"takes": {"amount": source}, "gives": {}, **({"approval": Review("OK?")} if gated else {})}
    graph = flow("first" if gated else SHOWN, node("sub", chain("inner"), **options))
    run = decide(runs.invoke(graph, pause_before=["inner"]))
    with pytest.raises(Conflict, match="'amount' cannot change here"):
        change(run.children.get(), {"amount": 4900})


def test_an_edit_of_a_finished_branch_does_not_ride_on_a_sibling_that_is_yet_to_be_asked():
    run = runs.invoke(fan([node("nap", Sleep(60)), SHOWN], ["b"], join=pay), {"amount": 900})
    with suppress(Conflict):
        runs.edit(run.children.get(status="completed"), {"amount": 4900})
    drain(advance=60)
    assert run.pending.get().values == {"amount": 900}
    decide(run)
    assert 4900 not in paid()


def test_a_fork_of_a_map_item_that_was_approved_in_its_subgraph_is_guarded():
    graph = each(node("sub", chain(ask(show=["item"]))), node("pay", lambda item: pay(item)))
    with pytest.raises(Conflict, match="'item'"):
        runs.fork(stopped_before_pay(graph, items=[900]).head, {"item": 4900})


def by_amount(amount):
    return "directors" if amount > 5000 else "clerks"


def test_a_changer_who_is_in_both_groups_does_not_leave_a_large_amount_with_the_clerks():
    graph = flow(node("pay", pay, approval=Review("OK?", edit=["amount"], assign=by_amount, quorum=2)))
    run = runs.invoke(graph, {"amount": 100})
    run = decide(run, by=UserFactory(groups=["clerks", "directors"]), changes={"amount": 9000})
    with pytest.raises(NotAllowed):
        decide(run, by=UserFactory(groups=["clerks"]))
    decide(run, by=UserFactory(groups=["directors"]))
    assert paid() == [9000]


@pytest.mark.parametrize("option", [{"assign": by_amount}, {"quorum": lambda amount: 1 + (amount > 5000)}])
def test_ask_refuses_a_rule_that_could_not_follow_a_change(option):
    run = runs.invoke(
        flow(node("a", lambda ctx: ctx.ask("ok", Review("OK?", edit=["amount"], **option)))), {"amount": 1}
    )
    assert run.status == "failed"
    assert "reads a key in edit" in run.error


def test_a_deadline_does_not_carry_an_unseconded_change_along_a_route():
    review = ask(edit=["amount"], assign="clerks", quorum=2, routes={"auto": "pay"}, deadline=60, on_deadline="auto")
    run = runs.invoke(flow(review, pay), {"amount": 5})
    decide(run, by=UserFactory(groups=["clerks"]), changes={"amount": 9000})
    drain(advance=100)
    assert (fresh(run).status, paid()) == ("rejected", [])


def test_a_step_that_returns_an_approved_value_unchanged_does_not_lift_its_guard():
    graph = flow(ask(show=["amount"]), node("echo", lambda amount: {"amount": amount}), pay)
    run = decide(runs.invoke(graph, {"amount": 5}, pause_before=["pay"]))
    with pytest.raises(Conflict, match="amount"):
        runs.resume(run, {"amount": 9000})


def test_a_value_cannot_reverse_the_rest_of_a_title():
    run = runs.invoke(flow(node("review", Review("Pay {text} ${amount}?"))), {"text": "Acme\u202e", "amount": 9001})
    assert run.pending.get().title == "Pay Acme $9001?"


def test_those_who_could_answer_an_unassigned_review_still_read_it_once_it_is_reassigned():
    holder, run = UserFactory(permissions=["answer_pendingresponse"]), runs.invoke(flow(ask()))
    pending = reviews.reassign(run.pending.get(), "directors", by=None)
    assert (list(access.own_responses(holder)), list(access.waiting(holder))) == ([pending], [])


def test_nobody_is_asked_to_approve_a_step_that_lacks_an_input():
    run = runs.invoke(flow(node("pay", pay, approval=Review("OK?"))))
    assert (run.status, run.pending.count()) == ("failed", 0)
    assert "'amount'" in run.error
