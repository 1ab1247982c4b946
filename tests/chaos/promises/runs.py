"""The promises about every run: its commits, its decisions and its history."""

import re
from collections import Counter, defaultdict

from django.db.models import Sum

from agentflow import runs
from agentflow.models import Checkpoint, PendingResponse, Run, Tag
from tests.bank.models import Account, Ledger
from tests.chaos import flows
from tests.chaos.hooks import file
from tests.chaos.later_flows import booking, clock, payout
from tests.chaos.promises.states import state_of
from tests.chaos.setups import OLD
from tests.chaos.traffic import contents

ENDED = ("completed", "rejected", "cancelled")


def one_commit(trial):
    """Each committed step has one business row, and no row lacks its step."""
    rows = Counter(Ledger.objects.filter(note__in=flows.WRITERS).values_list("key", "note"))
    done = Checkpoint.objects.filter(kind="step", node__in=flows.WRITERS).values_list("run", "node")
    steps = Counter((str(run), node) for run, node in done)
    for run, node in rows.keys() | steps.keys():
        if rows[run, node] != steps[run, node]:
            yield f"run {run} has {rows[run, node]} rows and {steps[run, node]} checkpoints for {node}"
    stock = Account.objects.get(name=flows.STOCK)
    if stock.balance != (moved := stock.entries.aggregate(sum=Sum("amount", default=0))["sum"]):
        yield f"the stock is {stock.balance}, and its entries come to {moved}"


def nothing_doubled(trial):
    """Only `draft` is in a loop."""
    rows = Counter(Ledger.objects.filter(note__in=flows.WRITERS - {"draft"}).values_list("key", "note"))
    for (run, note), count in rows.items():
        if count > 1:
            yield f"run {run} wrote {note} {count} times"


def nothing_lost(trial):
    """Whatever a caller was told has happened, and each completed run has been the whole way."""
    tops = {run.pk: run for run in Run.objects.filter(parent=None)}
    for pk in {*trial.traffic.started, *trial.traffic.forks} - tops.keys():
        yield f"run {pk} is gone"
    count = sum(run.fork_label == "a" and run.graph != clock.name for run in tops.values())
    if count != len(trial.traffic.started):
        yield f"{len(trial.traffic.started)} starts made {count} runs"
    decided = set(PendingResponse.objects.values_list("pk", "decisions__username", "decisions__decision"))
    for answer in set(trial.traffic.answers) - decided:
        yield f"the answer {answer} is gone"
    for run in tops.values():
        if run.status == "completed" and not _went_the_whole_way(run.graph, state_of(run)):
            yield f"run {run.pk} completed with {state_of(run)}"


def _went_the_whole_way(graph, state):
    if graph == flows.SUPPORT:
        roles = [message["role"] for message in state["messages"]]
        return (state.get("answer"), roles) == ("Done.", ["user", "assistant", "tool", "tool", "assistant"])
    reads = "".join(f"read{source} " for source in state.get("sources", []))
    ways = {
        flows.order.name: "validate reserve (finalise|release)",
        flows.content.name: f"intake search catalogue {reads}(draft )+publish",
        flows.payment.name: "validate transfer record notify",
        booking.name: f"hold {'pack ' * len(state.get('parcels', []))}close",
        payout.name: "",
        clock.name: "tick",
    }
    return re.fullmatch(ways[graph], " ".join(state.get("log", [])))


def nothing_stranded(trial):
    """Only a booking whose reply was garbled may end as failed: it gives up."""
    for run in Run.objects.exclude(status__in=ENDED):
        if run.status == "failed" and run.released and state_of(run).get("is_garbled"):
            continue
        yield f"run {run.pk} of {run.graph} is {run.status} at {run.node}: {run.reason!r}, {run.error!r}, {run.due}"
    for pending in PendingResponse.objects.filter(status="open"):
        yield f"question {pending.pk} of run {pending.run_id} is still open"


def one_decision(trial):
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
    payments = {str(pk) for pk in Run.objects.filter(graph=flows.payment.name).values_list("pk", flat=True)}
    moved = [("transfer", call.run, call.amount) for call in trial.site.gateway.calls if call.run in payments]
    moved += [("refund", row.key, row.amount) for row in Ledger.objects.filter(note="refund")]
    for key, run, amount in moved:
        if amount != approved.get((key, roots[run])):
            yield f"run {run} made a {key} of {amount}, and {approved.get((key, roots[run]))} was approved"


def cancelling_is_final(trial):
    for run in Run.objects.filter(pk__in=trial.traffic.checkpoints_at_cancel):
        made = Checkpoint.objects.filter(root=run.pk).exclude(kind="undo").count()
        later = made - trial.traffic.checkpoints_at_cancel[run.pk]
        if later or run.status != "cancelled":
            yield f"run {run.pk} is {run.status}, with {later} checkpoints made after it was cancelled"


def history_is_never_rewritten(trial):
    """Each run's checkpoints are one unchanged line up to its head. Its log has no gap, and it has one tag."""
    now = contents(Checkpoint.objects.all())
    for pk, row in trial.traffic.seen.items():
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


def each_cluster_works_on(trial):
    """Or the other cluster would hide one that has hung."""
    for name in trial.deaf_clusters:
        yield f"the {name} cluster took no task after the last fault"
    if OLD in trial.site.clusters and not file("steps", OLD).exists():
        yield "the old cluster made no step"


def each_fault_struck(trial):
    for kind in trial.missed:
        yield f"{kind} waited in vain for its target"
