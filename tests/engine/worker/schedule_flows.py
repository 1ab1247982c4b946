"""Two scheduled graphs, one of which hangs in its router. Only clusters import this."""

import threading
from datetime import datetime

from agentflow import END, START
from tests.bank.models import Ledger
from tests.support.kit import build, deploy, flow, state_of


def note(scheduled_at):
    Ledger.objects.create(amount=1, note=scheduled_at.isoformat())


hanging = build(name="hanging", schedule=0.5, timeout=1)
hanging.route(START, lambda: threading.Event().wait(), [END])
deploy(hanging)
flow(note, name="ticking", state=state_of(scheduled_at=datetime), schedule=0.5)
