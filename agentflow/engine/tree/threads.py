"""Threads: who holds one, who is next, and the tags left on it. The caller holds the thread's lock."""

import time

from django.db.models import QuerySet
from django.utils import timezone

from agentflow.engine import db
from agentflow.engine.queue import broker
from agentflow.engine.tree.transaction import Tree
from agentflow.models import Run, Tag
from agentflow.models.planner import UNRELEASED, spelled_out
from agentflow.models.run import BEGIN, UNFINISHED

IN_LINE = "Waiting for the run ahead of it on its thread"
_STANDING = f"""
SELECT (SELECT COALESCE(erased_up_to, version) FROM agentflow_tag WHERE graph = %s AND thread = %s
        ORDER BY version DESC LIMIT 1),
       (SELECT CASE WHEN status = 'queued' THEN id END FROM agentflow_run
        WHERE graph = %s AND thread = %s AND parent_id IS NULL AND NOT released AND status IN {UNFINISHED} AND id <> %s
        ORDER BY position LIMIT 1)"""


def runs_on(graph: str, thread: str) -> QuerySet[Run]:
    return Run.objects.filter(graph=graph, thread=thread, parent=None)


def holders(graph: str, thread: str) -> QuerySet[Run]:
    """The runs that keep the thread busy, from the back of the line.

    A run joins behind all of these and a fork takes position 0, so whichever have begun are at the front.
    """
    found = runs_on(graph, thread).filter(UNRELEASED, status__in=spelled_out(UNFINISHED))
    return found.order_by("-position", "-id")


def leave(tree: Tree, *, release: bool) -> None:
    """For a top-level run that has stopped: tags it if it is to be released, and lets the next in line begin."""
    run = tree.root
    if run.status == "failed" and not release:
        return
    params = [run.graph, run.thread, run.graph, run.thread, db.table(Run).param("id", run.pk)]
    [(version, first)] = db.query(_STANDING, params)
    if release or run.head_id is None:
        tree.set(run, released=True)
    if release and run.head_id:
        place = {"graph": run.graph, "thread": run.thread, "version": (version or 0) + 1, "created_at": timezone.now()}
        outcome = {"outcome": run.status, "error": run.error, "reason": run.reason}
        tree.insert(Tag, {**place, **outcome, "run_id": run.pk, "checkpoint_id": run.head_id, "erased_up_to": None})
    if first:
        in_line = Run.objects.filter(pk=first, phase=BEGIN, due=None)
        if in_line.update(due=time.time(), reason=""):
            tree.after_commit(broker.request, "")
