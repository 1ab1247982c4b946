"""The results of `ctx.once`, one row each."""

import hashlib
from typing import Any

from agentflow.engine import db
from agentflow.engine.state import sealing
from agentflow.engine.tree.transaction import Tree
from agentflow.graph import secret
from agentflow.graph.codec import loads
from agentflow.graph.plain import dumps_exact
from agentflow.models import Run
from agentflow.models.once_result import OnceResult
from agentflow.models.run import HAS_SECRETS, NEEDS_FORMAT_2

_SEALED_AS = "ctx.once"


def store(tree: Tree, run: Run, name: str, entry: dict[str, Any]) -> None:
    """The first result under a name stands: an attempt that timed out may bring its own later."""
    if run.version & HAS_SECRETS:  # it may be the fetching of one
        entry = sealing.value(run, _SEALED_AS, entry)
    key = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()
    row = {
        "root_id": run.root_id,
        "run_id": run.pk,
        "visit": run.visit,
        "key": key,
        "content": dumps_exact([name, entry]),
    }
    [(sql, params)] = db.table(OnceResult).inserts([row])
    db.execute_all([(f"{sql} ON CONFLICT DO NOTHING", params)])
    tree.set(run, version=run.version | NEEDS_FORMAT_2)


def results(run: Run) -> dict[str, Any]:
    """Those of the present visit's earlier attempts."""
    rows = OnceResult.objects.filter(run=run.pk, visit=run.visit) if run.version & NEEDS_FORMAT_2 else None
    stored = () if rows is None else rows.values_list("content", flat=True)
    return {name: secret.opened(_SEALED_AS, entry) for name, entry in map(loads, stored)} | run._memo.once
