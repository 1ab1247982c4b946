"""ctx.ask, Interrupt, breakpoints and pause."""

from contextlib import suppress

import pytest

from agentflow import END, Conflict, Interrupt, InvalidState, Recover, Retry, Review, reviews, runs
from agentflow.engine.execution.driver import drive
from agentflow.engine.execution.lease import Lease
from agentflow.engine.queue import claims
from agentflow.testing import assert_path, drain
from tests.support.factories import SuperuserFactory, UserFactory
from tests.support.kit import ask, chain, decide, each, fan, flaky, flow, fresh, node, paid, pay

pytestmark = pytest.mark.django_db


def go_on(run, update=None):
    return runs.advance(runs.resume(run, update))


def need_text(text=None):
    pay(1)
    if text is None:
        raise Interrupt("Which text?")
    return {"log": [text]}


def test_ask_rolls_back_then_runs_again_with_the_changes():
    def step(ctx, amount):
        pay(amount)
        answer = ctx.ask("sure", Review("Pay {amount}?", edit=["amount"], assign="managers"))
        return {"text": f"{answer.decision} {answer.username} {answer.comment}", "n": ctx.attempt}

    run = runs.invoke(flow(step), {"amount": 9})
    assert (run.pending.get().key, run.pending.get().title, paid()) == ("sure", "Pay 9?", [])
    run = decide(run, by=UserFactory(username="alice", groups=["managers"]), changes={"amount": 4}, comment="ok")
    assert (run.state["text"], run.state["n"], paid()) == ("approve alice ok", 1, [4])


@pytest.mark.parametrize(("decision", "status"), [("reject", "rejected"), ("skip", "completed")])
def test_other_answers_to_ask_leave_the_step(decision, status):
    def step(ctx):
        ctx.ask("sure", Review("?", routes={"skip": END}))
        pay(1)

    assert (decide(runs.invoke(flow(step, "next")), decision).status, paid()) == (status, [])


@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize("how", ["ask", "interrupt"])
def test_no_except_clause_swallows_a_pause(how, atomic):
    def step(ctx):
        with suppress(BaseException):
            if how == "ask":
                ctx.ask("sure", Review("?"))
            raise Interrupt("Wait")
        pay(1)

    run = runs.invoke(flow(node("step", step, atomic=atomic), retry=Retry(), on_error=lambda _: Recover.result(None)))
    assert (run.status, run.pending.count(), paid()) == ("waiting", 1, [])


def test_an_async_step_can_ask():
    async def step(ctx):
        return {"text": ctx.ask("sure", Review("?")).comment}

    assert decide(runs.invoke(flow(step)), comment="yes").state["text"] == "yes"


def test_an_email_sent_through_once_before_asking_goes_once():
    sent = []

    def step(ctx):
        receipt = ctx.once("email", lambda: sent.append("mail") or {"id": len(sent)})
        ctx.ask("sure", Review("?", edit=["text"]))
        return {"n": receipt["id"]}

    run = decide(runs.invoke(flow(step)), changes={"text": "changed"})
    assert (run.state["n"], sent) == (1, ["mail"])


def test_each_answer_reaches_its_own_question_after_their_order_is_swapped():
    def asking(*keys):
        return flow(node("step", lambda ctx: {"log": [f"{key}={ctx.ask(key, Review(key)).comment}" for key in keys]}))

    run = runs.invoke(asking("size", "colour"))
    reviews.answer(run.pending.get(), by=None, comment="large")
    asking("colour", "size")
    assert decide(runs.advance(run), key="colour", comment="red").state["log"] == ["colour=red", "size=large"]


def test_a_later_question_cannot_change_what_an_earlier_one_approved():
    def step(ctx, amount):
        ctx.ask("clerk", Review("Right?", edit=["amount"]))
        pay(amount)

    run = decide(runs.invoke(flow(node("step", step, approval=Review("Pay?"))), {"amount": 900}))
    with suppress(Conflict):
        decide(run, changes={"amount": 4900})
    assert 4900 not in paid()


def test_ask_takes_when_quorum_and_deadline():
    def asking(**options):
        return runs.invoke(flow(node("step", lambda ctx: {"text": ctx.ask("q", Review("?", **options)).decision})))

    assert asking(when=lambda: False).state["text"] == "approve"
    run = decide(asking(quorum=2, deadline=60), by=SuperuserFactory())
    assert run.status == "waiting"
    drain(advance=60)
    assert fresh(run).status == "rejected"


@pytest.mark.parametrize("options", [{"check": lambda: None}, {"form": dict}, {"show": ["nope"]}])
def test_ask_refuses_what_it_cannot_store(options):
    run = runs.invoke(flow(node("step", lambda ctx: ctx.ask("q", Review("?", **options)))))
    assert run.status == "failed" and next(iter(options)) in run.error


def test_an_interrupt_waits_for_resume_and_is_nobodys_review():
    run = runs.invoke(flow("a", need_text))
    pending = run.pending.get()
    assert (run.status, run.reason, pending.kind, paid()) == ("waiting", "Which text?", "interrupt", [])
    assert not reviews.waiting_for(SuperuserFactory()).exists()
    with pytest.raises(Conflict):
        reviews.answer(pending, by=None)
    with pytest.raises(InvalidState, match="'n'"):
        runs.resume(run, {"n": "x"})
    assert go_on(run).status == "waiting"
    assert (go_on(run, {"text": "hi", "log": ["update"]}).state["log"], paid()) == (["a", "update", "hi"], [1])


def test_an_interruption_keeps_its_reason_on_the_tag_of_a_cancelled_run():
    run = runs.cancel(runs.invoke(flow(need_text), thread="t"))
    assert "Which text?" in runs.tag("flow", "t").reason and "Which text?" in run.reason


def test_resuming_a_completed_run_does_nothing():
    run = runs.invoke(flow("a"))
    assert runs.resume(run).head == run.head
    with pytest.raises(Conflict):
        runs.resume(run, {"n": 1})


def test_an_update_goes_to_the_one_child_that_is_paused():
    run = runs.invoke(flow(node("outer", chain("a", node("inner", chain(need_text))))))
    assert run.pending.get().path == "outer/inner/need_text"
    assert go_on(run, {"text": "hi", "log": ["update"]}).state["log"] == ["a", "update", "hi"]


def test_with_several_paused_children_an_update_must_name_one():
    run = runs.invoke(each(need_text), {"items": [1, 2]})
    with pytest.raises(Conflict):
        runs.resume(run, {"text": "x"})
    for pending in run.pending.reverse():
        runs.resume(pending.run, {"text": str(pending.run.state["item"])})
    assert runs.advance(run).state["log"] == ["split", "1", "2", "join"]


@pytest.mark.parametrize(
    ("breakpoints", "stops"),
    [
        ({"pause_before": ["a", "c"]}, ["", "ab"]),
        ({"pause_after": ["a"]}, ["a"]),
        ({"pause_after": ["c"]}, ["abc"]),
        ({"pause_after": ["a"], "pause_before": ["b"]}, ["a"]),
        ({"pause_before": "*"}, ["", "a", "ab"]),
        ({"pause_after": ["*"]}, ["a", "ab", "abc"]),
    ],
)
def test_breakpoints_stop_where_they_say(breakpoints, stops):
    run, found = runs.invoke(flow("a", "b", "c"), **breakpoints), []
    while run.status == "waiting" and len(found) < 9:
        found.append("".join(run.state["log"]))
        run = go_on(run)
    assert (found, run.status) == (stops, "completed")


@pytest.mark.parametrize("option", ["pause_before", "pause_after"])
def test_stepping_passes_through_gates_retries_and_children(option):
    step, _ = flaky(1, approval=Review("?"), retry=Retry(2, 0))
    run = runs.invoke(fan([step], [node("sub", chain("x", "y"))]), **{option: "*"})
    for _ in range(20):
        if run.status == "waiting":
            before = len(run.history())
            run = go_on(run) if run.pending.filter(kind="interrupt").exists() else decide(run)
            assert len(run.history()) - before <= 2
    assert (run.status, run.state["log"]) == ("completed", ["split", "flaky", "x", "y", "join"])


def test_a_breakpoint_stops_inside_a_subgraph():
    run = runs.invoke(flow(node("sub", chain("a", "b"))), pause_before=["b"])
    assert (run.status, run.next) == ("waiting", ["b"])
    assert_path(run, ["a"])


def test_an_update_at_a_breakpoint_is_seen_by_the_gate():
    graph = flow(node("pay", pay, approval=Review("?", when=lambda amount: amount > 1000)))
    run = go_on(runs.invoke(graph, {"amount": 5}, pause_before=["pay"]), {"amount": 4900})
    assert (run.pending.get().values, paid()) == ({"amount": 4900}, [])


def test_pause_stops_a_queued_run_and_twice_is_once():
    run = runs.pause(runs.pause(runs.start(flow("a"))))
    drain()
    assert (fresh(run).status, fresh(run).state["log"]) == ("waiting", [])
    assert go_on(run).status == "completed"


def test_pause_stops_before_the_next_step():
    run = runs.start(flow("a", "b", "c"))
    run = runs.advance(run, on_event=lambda event: event.node == "a" and event.kind == "step" and runs.pause(run))
    assert run.status == "waiting" and "c" not in run.state["log"]
    assert go_on(run).state["log"] == ["a", "b", "c"]


def test_a_pause_during_a_review_holds_after_the_answer():
    run = decide(runs.pause(runs.invoke(flow(node("pay", pay, approval=Review("?"))), {"amount": 1})))
    assert (run.status, paid()) == ("waiting", [])
    assert (go_on(run).status, paid()) == ("completed", [1])


def test_pause_and_resume_reach_all_children():
    run = runs.pause(runs.invoke(fan([ask("one"), "a"], [node("sub", chain(ask("two"), "b"))])))
    run = decide(decide(run, key="one"), key="two")
    assert_path(run, ["split"])
    assert go_on(run).state["log"] == ["split", "a", "b", "join"]


def test_pausing_in_backoff_does_not_cut_the_wait_short():
    step, attempts = flaky(1, retry=Retry(2, 100))
    run = go_on(runs.pause(runs.invoke(flow(step))))
    assert attempts == [1]
    drain(advance=100)
    assert fresh(run).status == "completed"


def test_an_answer_to_ask_belongs_to_one_visit():
    def step(ctx):
        return {"log": [ctx.ask("sure", Review("?")).comment]}

    run = decide(runs.invoke(flow(step, node("again", step))), comment="first")
    assert decide(run, comment="second").state["log"] == ["first", "second"]


def test_a_second_ask_that_changes_an_approved_key_has_the_first_asked_again():
    def step(ctx, amount):
        ctx.ask("director", Review("Pay {amount}?"))
        ctx.ask("clerk", Review("Right?", edit=["amount"]))
        pay(amount)

    run = decide(decide(runs.invoke(flow(step), {"amount": 900})), changes={"amount": 4900})
    assert (run.pending.get().title, paid()) == ("Pay 4900?", [])
    assert (decide(run).status, paid()) == ("completed", [4900])


def test_a_hook_cannot_swallow_a_pause():
    def forgiving(ctx, call):
        with suppress(BaseException):
            return call()

    assert (runs.invoke(flow(need_text, hooks=[forgiving])).status, paid()) == ("waiting", [])


def test_a_breakpoint_stops_after_a_review_a_subgraph_or_a_split():
    run = decide(runs.invoke(flow(ask(), node("sub", chain("x")), "b"), pause_after=["review", "sub"]))
    assert (run.status, run.state["log"], go_on(run).state["log"]) == ("waiting", [], ["x"])
    run = runs.invoke(each("a"), {"items": [1]}, pause_after=["split"])
    assert go_on(run, {"items": [1, 2]}).state["log"] == ["split", "a", "a", "join"]


def test_an_update_that_empties_a_map_list_goes_on_to_the_join():
    run = runs.invoke(each("a"), {"items": [1]}, pause_after=["split"])
    assert go_on(run, {"items": []}).state["log"] == ["split", "join"]


def test_a_resume_between_a_claim_and_its_move_is_not_lost(db):
    run = runs.start(flow("a"))
    [claimed] = claims.claim(1)
    runs.pause(run)
    claimed.refresh_from_db()
    runs.resume(run)

    drive(Lease(claimed, shared=False))
    assert fresh(run).status == "completed"
