"""Messages against deadlines, each other and the Wait itself; and forks that give up together."""

from functools import partial

from agentflow import Conflict, Wait, runs
from agentflow.models import Run
from agentflow.models.message import Message
from agentflow.testing import drain
from tests.bank.models import Ledger
from tests.engine.tree.races.racing import ROUNDS, race
from tests.support.kit import after, ask, flow, fresh, node


def test_a_message_and_a_deadline_give_one_outcome():
    graph = flow(node("news", Wait("text", deadline=60)))
    for _ in ROUNDS:
        run = runs.invoke(graph)
        Run.objects.filter(pk=run.pk).update(due=1)

        sent, _ = race(partial(runs.send, graph, run.thread, "news", "hello"), drain, jitter=0.03)
        drain()

        run, stored = fresh(run), Message.objects.filter(family=run).count()
        expected = (
            ("rejected", {"log": []}, 0)
            if isinstance(sent, Conflict)
            else ("completed", {"log": [], "text": "hello"}, 1)
        )
        assert (run.status, run.state, stored) == expected


def test_a_message_sent_twice_while_the_run_reaches_its_wait_is_taken_once():
    graph = flow(node("news", Wait("log")), node("more", Wait("log")))
    for _ in ROUNDS:
        run = runs.start(graph)
        send = partial(runs.send, graph, run.thread, "news", ["hello"], idempotency_key="event")

        race(send, send, drain, jitter=0.02)
        drain()

        assert (fresh(run).state["log"], fresh(run).unread, fresh(run).node) == (["hello"], 0, "more")


def test_forks_that_give_up_at_once_undo_what_they_share_once():
    graph = flow(node("a", undo=lambda ctx: Ledger.objects.create(key=ctx.thread)), ask())
    for _ in ROUNDS[:10]:
        run = runs.invoke(graph)
        fork = runs.fork(after(run, "a"))

        race(partial(runs.cancel, run), partial(runs.cancel, fork))
        race(drain, drain)

        assert (Ledger.objects.filter(key=run.thread).count(), runs.incomplete().count()) == (1, 0)
