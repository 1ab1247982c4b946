"""The promises about charges and undos, by the gateway's ledger and the business rows, and not by the engine's."""

import json
from collections import Counter, defaultdict

from agentflow.models import Run
from tests.bank.models import Ledger
from tests.chaos import flows
from tests.chaos.later_flows import DID, UNDID, booking, payout
from tests.chaos.promises.limits import protected_until
from tests.chaos.promises.states import state_of

_ORDER = ("pack", "charge", "hold")


def money_moves_once(trial):
    """Calls may repeat, but under one key for each run, and within its budget."""
    gateway, calls = trial.site.gateway, defaultdict(list)
    for call in gateway.calls:
        if call.kind == "charge":
            calls[call.run].append(call)
    for run in Run.objects.filter(parent=None, graph__in=[flows.payment.name, booking.name, payout.name]):
        own = calls.pop(str(run.pk), [])
        if len(keys := {call.key for call in own}) > 1:
            yield f"run {run.pk} called the gateway with {len(keys)} keys"
        if run.graph == flows.payment.name and not len(own) * flows.FEE <= run.spent <= run.budget:
            yield f"run {run.pk} made {len(own)} calls, and spent {run.spent} of {run.budget}"
        is_fork_of_payment = run.graph == flows.payment.name and run.fork_label != "a"  # its state has no keys
        if run.status == "completed" and (own or not is_fork_of_payment):
            in_force = {*state_of(run).get("visits", keys)} - gateway.barred
            paid = [gateway.charges[key].amount for key in in_force if key in gateway.charges]
            if paid != [state_of(run)["amount"]]:
                yield f"run {run.pk} completed for {state_of(run)['amount']}, and the gateway holds {paid}"
    for run in calls:
        yield f"run {run}, which is unknown, called the gateway"


def _notes(prefix):
    rows = Ledger.objects.filter(note__startswith=prefix).values_list("key", "note")
    return [(run, *json.loads(note.removeprefix(prefix))) for run, note in rows]


def a_visit_is_undone_once(trial):
    """What a completed booking builds on is in force, and all else that any booking did has been reversed."""
    gateway, bookings = trial.site.gateway, Run.objects.filter(parent=None, graph=booking.name)
    built_on = {key for run in bookings.filter(status="completed") for key in state_of(run)["visits"]}
    did, undid = Counter(key for _, key, _ in _notes(DID)), Counter(key for _, key, _ in _notes(UNDID))
    for key in did.keys() | undid.keys():
        if (did[key], undid[key]) != (1, key not in built_on):
            need = "a" if key in built_on else "no"
            yield f"visit {key} was made {did[key]} times and undone {undid[key]}, and {need} run builds on it"
    ids = {str(run.pk) for run in bookings}
    for key, call in gateway.charges.items():
        if call.run in ids and (key in gateway.barred) == (key in built_on):
            yield f"the charge {key} of run {call.run} was {'wrongly' if key in built_on else 'never'} refunded"


def the_newest_is_undone_first(trial):
    nodes, undone = {key: node for _, key, node in _notes(DID)}, defaultdict(dict)
    for run, key, at in _notes(UNDID):
        undone[run][key] = at, nodes.get(key, "hold")
    for call in trial.site.gateway.calls:
        if call.kind == "refund":  # the first, since a thawed worker's repeat may come at any time
            undone[call.run].setdefault(call.key, (call.arrived, "charge"))
    for run, undos in undone.items():
        order = [node for _, node in sorted(undos.values())]
        if order != sorted(order, key=_ORDER.index):
            yield f"run {run} undid {order}"


def an_undo_waits_for_its_call(trial):
    charges = defaultdict(list)
    for call in trial.site.gateway.calls:
        if call.kind == "charge":
            charges[call.key].append(call)
            continue
        for charge in charges[call.key]:
            if call.arrived < protected_until(charge, trial.faults.silences, at_least=0):
                yield f"run {call.run} asked for a refund while its charge {call.key} was under way"
