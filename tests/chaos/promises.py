"""What must hold once the faults have stopped. Each check yields a line for each breach."""

import re
from collections import Counter, defaultdict

from django.db.models import Sum

from agentflow import runs
from agentflow.models import Checkpoint, PendingResponse, Run, Tag
from tests.bank.models import Account, Ledger
from tests.chaos import flows
from tests.chaos.traffic import contents

ENDED = ("completed", "rejected", "cancelled")


def one_commit(traffic):
    """Each committed step has one business row, and no row lacks its step."""
    rows = Counter(Ledger.objects.exclude(note__startswith=flows.GATEWAY).values_list("key", "note"))
    done = Checkpoint.objects.filter(kind="step", node__in=flows.WRITERS).values_list("run", "node")
    steps = Counter((str(run), node) for run, node in done)
    for run, node in rows.keys() | steps.keys():
        if rows[run, node] != steps[run, node]:
            yield f"run {run} has {rows[run, node]} rows and {steps[run, node]} checkpoints for {node}"
    stock = Account.objects.get(name=flows.STOCK)
    if stock.balance != (moved := stock.entries.aggregate(sum=Sum("amount", default=0))["sum"]):
        yield f"the stock is {stock.balance}, and its entries come to {moved}"


def nothing_doubled(traffic):
    """Only `draft` is in a loop. Requests to the gateway may repeat, but under one key and within the budget."""
    rows = Counter(Ledger.objects.exclude(note="draft").values_list("key", "note"))
    requests = defaultdict(list)
    for (run, note), count in rows.items():
        if note.startswith(flows.GATEWAY):
            requests[run].append(count)
        elif count > 1:
            yield f"run {run} wrote {note} {count} times"
    for run in Run.objects.filter(pk__in=requests):
        counts = requests[str(run.pk)]
        if len(counts) > 1:
            yield f"run {run.pk} called the gateway with {len(counts)} keys"
        if not sum(counts) * flows.FEE <= run.spent <= run.budget:
            yield f"run {run.pk} made {sum(counts)} requests, and spent {run.spent} of {run.budget}"


def nothing_lost(traffic):
    """Whatever a caller was told has happened, and each completed run has been the whole way."""
    tops = {run.pk: run for run in Run.objects.filter(parent=None)}
    for pk in {*traffic.started, *traffic.forks} - tops.keys():
        yield f"run {pk} is gone"
    if (count := sum(run.fork_label == "a" for run in tops.values())) != len(traffic.started):
        yield f"{len(traffic.started)} starts made {count} runs"
    decided = set(PendingResponse.objects.values_list("pk", "decisions__username", "decisions__decision"))
    for answer in set(traffic.answers) - decided:
        yield f"the answer {answer} is gone"
    for run in tops.values():
        if run.status == "completed" and not _went_the_whole_way(run.graph, run.state):
            yield f"run {run.pk} completed with {run.state}"


def _went_the_whole_way(graph, state):
    if graph == flows.support.name:
        roles = [message["role"] for message in state["messages"]]
        return (state.get("answer"), roles) == ("Done.", ["user", "assistant", "tool", "tool", "assistant"])
    reads = "".join(f"read{source} " for source in state["sources"])
    ways = {
        flows.order.name: "validate reserve (finalise|release)",
        flows.content.name: f"intake search catalogue {reads}(draft )+publish",
        flows.payment.name: "validate transfer record notify",
    }
    return re.fullmatch(ways[graph], " ".join(state["log"]))


def nothing_stranded(traffic):
    for run in Run.objects.exclude(status__in=ENDED):
        yield f"run {run.pk} of {run.graph} is {run.status} at {run.node} ({run.reason!r}, due {run.due})"
    for pending in PendingResponse.objects.filter(status="open"):
        yield f"question {pending.pk} of run {pending.run_id} is still open"


def one_decision(traffic):
    """Money moves only on a full set of approvals, and by the amount that they approved."""
    approved = {}
    for pending in PendingResponse.objects.filter(status="answered").prefetch_related("decisions", "run"):
        decisions = list(pending.decisions.all())
        if any(one.decision != "approve" for one in decisions[:-1]) or len(decisions) > pending._terms.quorum:
            yield f"question {pending.pk} has the decisions {decisions}"
        if pending.key in ("transfer", "refund") and decisions[-1].decision == "approve":
            amount = {**pending.values, **decisions[-1].changes}["amount"]
            approved[pending.key, str(pending.root_id)] = amount
            needs_two = pending.key == "transfer" and amount > flows.SECOND_APPROVER_ABOVE
            if needs_two and len({one.username for one in decisions}) < 2:
                yield f"question {pending.pk} approved {amount} with one person"
    roots = {str(pk): str(root) for pk, root in Run.objects.values_list("pk", "root")}
    for key, note in (("transfer", flows.GATEWAY), ("refund", "refund")):
        for row in Ledger.objects.filter(note__startswith=note):
            if row.amount != (amount := approved.get((key, roots[row.key]))):
                yield f"run {row.key} made a {key} of {row.amount}, and {amount} was approved"


def cancelling_is_final(traffic):
    for run in Run.objects.filter(pk__in=traffic.checkpoints_at_cancel):
        later = Checkpoint.objects.filter(root=run.pk).count() - traffic.checkpoints_at_cancel[run.pk]
        if later or run.status != "cancelled":
            yield f"run {run.pk} is {run.status}, with {later} checkpoints made after it was cancelled"


def history_is_never_rewritten(traffic):
    """Each run's checkpoints are one unchanged line up to its head. Its log has no gap, and it has one tag."""
    now = contents(Checkpoint.objects.all())
    for pk, row in traffic.seen.items():
        if now.get(pk) != row:
            yield f"checkpoint {pk} has changed"
    parents = defaultdict(dict)
    for pk, run, parent in Checkpoint.objects.values_list("pk", "run", "parent"):
        parents[run][pk] = parent
    for run, head in Run.objects.values_list("pk", "head"):
        while head in parents[run]:
            head = parents[run].pop(head)
        if parents[run]:
            yield f"run {run} has {len(parents[run])} checkpoints that do not lead to its head"
    tags = Counter(Tag.objects.values_list("run", "outcome"))
    for run in Run.objects.filter(parent=None, status__in=ENDED):
        events = list(runs.stream(run, follow=False))
        if [event.seq for event in events] != list(range(1, len(events) + 1)) or events[-1].kind != run.status:
            yield f"run {run.pk} is {run.status}, and its log is {[(event.seq, event.kind) for event in events]}"
        if tags[run.pk, run.status] != 1:
            yield f"run {run.pk} has {tags[run.pk, run.status]} tags that say {run.status}"


PROMISES = (
    one_commit,
    nothing_doubled,
    nothing_lost,
    nothing_stranded,
    one_decision,
    cancelling_is_final,
    history_is_never_rewritten,
)
