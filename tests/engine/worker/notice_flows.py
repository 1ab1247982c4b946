from agentflow import Review
from tests.bank.models import Ledger
from tests.support.kit import flow, node

plain = flow("a", "b", name="told_plain")
reminding = flow(node("ok", Review("OK?", assign="managers", remind=[2])), name="told_reminding")


def record(notice):
    Ledger.objects.create(key=notice.run.thread, note=notice.kind, amount=0)
