"""What a step needs before an attempt: a place in each of its limits, and then room in its worker."""

import logging
from collections.abc import Callable
from copy import copy
from functools import partial

from django.db import Error

from agentflow.engine.execution.lease import Lease
from agentflow.engine.queue import lines, places
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree.transaction import patiently
from agentflow.graph.nodes import Node

logger = logging.getLogger("agentflow")


def when_admitted(visit: Visit, node: Node, lease: Lease, attempt: Callable[[Visit], Visit]) -> Visit:
    wanted = lines.needed(node.limits, visit.view()) if node.limits else []
    try:
        if wanted:
            lease.places, changes = patiently(partial(places.admit, visit.run, wanted))
            visit = visit.on(run := copy(visit.run))
            vars(run).update(changes)
            if lease.places is None and run.leased:
                return visit
            if lease.called_by in [line.pk for line in wanted]:
                lease.called_by = ""
            if lease.places is None:
                return visit
            lease.places.catch_up()
        return attempt(visit) if lease.begin_step() else visit
    finally:
        lease.end_step()
        leave(lease)


def leave(lease: Lease) -> None:
    """After the commit, so that the next attempt sees this one's writes."""
    if held := lease.places:
        _or_let_it_lapse(lease, held.leave)
        lease.places = None


def drop_unused_call(lease: Lease) -> None:
    """The run was called by a limit, and then paused, failed or went another way."""
    if line := lease.called_by:
        _or_let_it_lapse(lease, partial(lines.serve_one, line, without=lease.run.pk.hex))


def _or_let_it_lapse(lease: Lease, give_back: Callable[[], object]) -> None:
    try:
        give_back()
    except Error as error:
        logger.warning("Run %s keeps a place in a limit until its lease ends (%s).", lease.run.pk, type(error).__name__)
        lease.reconnect()
