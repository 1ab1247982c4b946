"""How much a trial did, and so how much its checks had to go on. All are counts, which add up across setups."""

from collections import Counter

from agentflow.models import Checkpoint, Run
from agentflow.models.effect import Effect
from tests.bank.models import Ledger
from tests.chaos.hooks import file
from tests.chaos.promises import clock, limits
from tests.chaos.setups import OLD


def of(trial):
    traffic, gateway, mails = trial.traffic, trial.site.gateway, trial.traffic.inbox.read()
    kinds = Counter(Checkpoint.objects.values_list("kind", flat=True))
    repeated = Checkpoint.objects.filter(kind="step", attempt__gt=1).exclude(node__in=("transfer", "charge", "pay"))
    undone = Effect.objects.filter(status="undone").values("key").distinct()
    return {
        "faults": trial.faults.tally(),
        "runs": Counter(Run.objects.filter(parent=None).values_list("status", flat=True)),
        "users": {"forks": len(traffic.forks), "answers": len(traffic.answers), **traffic.counts},
        "steps": {
            "checkpoints": kinds.total(),
            "business rows": Ledger.objects.count(),
            "atomic steps that committed on a later attempt": repeated.count(),
            **(_beside_the_old() if OLD in trial.site.clusters else {}),
        },
        "gateway": {
            "calls": len(gateway.calls),
            "charges": len(gateway.charges),
            "refunded": len(gateway.charges.keys() & gateway.barred),
        },
        "messages": {
            "sent": sum(map(len, traffic.sent.values())),
            "taken": kinds["message"],
            "deadlines passed": Checkpoint.objects.filter(kind="skip", node="note").count(),
        },
        "undos": {"committed": kinds["undo"], "in doubt": undone.filter(in_doubt=True).count()},
        "limits": {**limits.figures(trial), **trial.watch.counts},
        "ticks": Counter(tick.outcome for tick in clock.recorded_ticks().values()),
        "mails": {"received": sum(map(len, mails.values())), "repeats": sum(len(ids) - 1 for ids in mails.values())},
    }


def _beside_the_old():
    steps = {path.name: path.read_text().split() for path in file("steps").iterdir()}
    old = steps.pop(OLD, [])
    return {"attempts by old workers": len(old), "runs moved by both": len({*old} & set().union(*steps.values()))}
