"""The nodes at which a run waits by itself: for a time, or for a message."""

import time
from datetime import UTC, datetime

from agentflow.engine.execution.commit import commit, commit_locked
from agentflow.engine.state import compatibility, drafts, visits
from agentflow.engine.state.drafts import Draft
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import checkpoints, status
from agentflow.engine.tree.transaction import Tree, fenced
from agentflow.engine.waits import messages, parking
from agentflow.graph import clock, secret
from agentflow.graph.codec import loads
from agentflow.graph.functions import evaluate
from agentflow.graph.nodes import Node
from agentflow.graph.policies import seconds
from agentflow.graph.state import Delta
from agentflow.models import Run
from agentflow.models.message import Message


def pass_on(visit: Visit, node: Node, kind: str, delta: Delta | None = None) -> Visit:
    """Leaves a node without changing the state."""
    state = visit.frame.state
    way = visits.out_of(visit.plan, node.name, state)
    return commit(visit, drafts.draft(visit, kind, node.name, delta or Delta(), state, way))


def sleep(visit: Visit, node: Node) -> Visit:
    until = _until(visit, node) or 0
    if until <= time.time():
        return pass_on(visit, node, "step")
    with fenced(visit.run) as (tree, run):
        _park(tree, run, Run.Wait.SLEEP, f"Sleeping until {status.in_utc(until)}", until)
    return visit.on(run)


def receive(visit: Visit, node: Node) -> Visit:
    """The graph's code runs before the lock is taken. What it was based on is checked again under the lock."""
    wait, path = node.action, visit.run._path(node.name)
    match = messages.as_text(evaluate(wait.match, visit.view())) if wait.match else ""
    among, until = messages.slots(compatibility.top_plan(visit.run), path, match), _until(visit, node)
    delivery = messages.oldest_unread(visit.run, among)
    checkpoint = delivery and _taking(visit, node, delivery.message)
    with fenced(visit.run) as (tree, run):
        if delivery and checkpoint:
            if messages.take(tree, run, delivery, checkpoint.frame.id):
                return commit_locked(tree, visit.on(run), checkpoint)
        elif tree.root.unread and messages.oldest_unread(run, among):
            pass  # it came just now, and the next move takes it
        elif until is None or until > time.time():
            reason = f"Waiting for the message {path}" + (f" ({match[:100]})" if match else "")
            _park(
                tree,
                run,
                Run.Wait.MESSAGE,
                reason + (f", until {status.in_utc(until)}" if until else ""),
                until,
                among[0],
            )
        elif wait.on_deadline is None:
            status.end(tree, run, "rejected", f"The message {path} did not come in time")
        else:
            way, state = visits.into(visit.plan.name_of(wait.on_deadline)), visit.frame.state
            return commit_locked(tree, visit.on(run), drafts.draft(visit, "skip", node.name, Delta(), state, way))
    return visit.on(run)


def _taking(visit: Visit, node: Node, message: Message) -> Draft:
    writer = visit.writer()
    if into := node.action.into:
        plain, key = secret.opened(None, loads(message.value)), visit.plan.codec.keys[into]
        key.parse(plain, key.files(plain))  # a deploy may have changed the type since it was sent
        writer.replay(into, plain)
    delta = writer.finish()
    state = visits.changed(visit, delta)
    way = visits.out_of_or_later(visit.plan, node.name, state)  # so an edit can mend a value that the route refuses
    return drafts.draft(visit, "message", node.name, delta, state, way)


def _until(visit: Visit, node: Node) -> float | None:
    until = visit.run._memo.until
    if until is None and node.timer is not None:
        wait, what = evaluate(node.timer, visit.view()), "Sleep's duration" if node.kind == "sleep" else "The deadline"
        until = clock.timestamp(wait) if isinstance(wait, datetime) else time.time() + seconds(wait, what)
    return until


def _park(tree: Tree, run: Run, wait: Run.Wait, reason: str, until: float | None, key: str = "") -> None:
    checkpoints.remember(tree, run, until=until)
    tree.log(run, "waiting", {"kind": wait.value, "until": until and datetime.fromtimestamp(until, UTC)})
    parking.park(tree, run, wait, reason, key=key, until=until)
