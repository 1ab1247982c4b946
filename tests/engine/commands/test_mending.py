"""Mending a run neither repeats a call nor skips a gate."""

from datetime import timedelta

import pytest

from agentflow import END, START, Interrupt, Sleep, Wait, runs
from agentflow.testing import drain
from tests.support.kit import ask, boom, build, chain, decide, deploy, fan, flaky, flow, fresh, node

pytestmark = pytest.mark.django_db
HOUR = timedelta(hours=1)


@pytest.mark.parametrize(("keep_key", "calls"), [(True, 1), (False, 2)])
def test_keep_key_keeps_the_key_and_the_once_results(keep_key, calls):
    keys, emails = set(), []

    def transfer(ctx, text):
        keys.add(ctx.idempotency_key)
        ctx.once("email", lambda: emails.append(1))
        assert text == "right"

    run = runs.invoke(flow(transfer), {"text": "wrong"})
    run = runs.edit(runs.edit(run, {"other": "x"}, keep_key=keep_key), {"text": "right"}, keep_key=keep_key)
    assert (runs.advance(runs.retry(run)).status, len(keys), len(emails)) == ("completed", calls, calls)


def test_another_step_never_gets_a_kept_key():
    keys = []
    graph = flow(
        node("a", lambda ctx: keys.append(ctx.idempotency_key) or boom()),
        node("b", lambda ctx: keys.append(ctx.idempotency_key)),
    )
    runs.advance(runs.retry(runs.edit(runs.invoke(graph), {}, goto="b", keep_key=True)))
    assert len(set(keys)) == 2


def interrupt_once(text=None):
    if text is None:
        raise Interrupt


@pytest.mark.parametrize("options", [{"pause_after": ["price"]}, {"pause_before": ["small"]}, {}])
def test_a_resume_with_an_update_chooses_the_route_again(options):
    graph = build("price", node("small", interrupt_once), ask())
    graph.edge(START, "price")
    graph.route("price", lambda amount: amount > 100, {True: "review", False: "small"})
    graph.edge("small", END)
    graph.edge("review", END)
    run = runs.invoke(deploy(graph), {"amount": 5}, **options)

    run = runs.advance(runs.resume(run, {"amount": 5000, "text": "go"}))
    assert run.pending.get().key == "review"


@pytest.mark.parametrize("waiting", [Sleep(lambda n: n * HOUR), Wait(deadline=lambda n: n * HOUR)])
@pytest.mark.parametrize(("changes", "is_over"), [({"text": "x"}, True), ({"n": 3}, False)])
def test_an_edit_keeps_a_timer_unless_its_function_reads_a_changed_key(waiting, changes, is_over):
    run = runs.invoke(flow(node("nap", waiting)), {"n": 2})
    drain(advance=HOUR)
    runs.advance(runs.edit(run, changes))
    drain(advance=HOUR)
    assert (fresh(run).status != "waiting") == is_over


@pytest.mark.parametrize("nested", [False, True])
def test_a_failed_branch_shows_beside_a_waiting_one_and_can_be_retried_now(nested):
    step, attempts = flaky(1, ValueError("down"))
    run = runs.invoke(fan([node("sub", chain(step)) if nested else step], [ask()]))
    assert (run.status, run.error) == ("waiting", "ValueError: down")
    assert "Failed at" in run.reason and "Waiting for a decision" in run.reason

    run = runs.advance(runs.retry(run))
    assert (len(attempts), run.error, run.reason) == (2, "", "Waiting for a decision: OK?")
    assert decide(run).status == "completed"


def test_a_resume_with_an_update_needs_no_node_that_is_behind_the_run():
    run = runs.invoke(flow("a", "b"), pause_before=["b"])
    flow("b")
    assert runs.advance(runs.resume(run, {"n": 1})).status == "completed"
