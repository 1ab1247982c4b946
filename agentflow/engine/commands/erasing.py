"""Removes all that ended runs hold, and keeps the record that they ran and of who decided.

The rows change in one transaction. Files go after it has committed, and the runs list them until they have gone.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any
from uuid import UUID

from django.db.models import F, QuerySet
from django.utils import timezone

from agentflow.engine import db
from agentflow.engine.commands.deleting import in_batches
from agentflow.engine.state import files
from agentflow.engine.tree import threads
from agentflow.engine.tree.transaction import Tree, locked
from agentflow.engine.waits.messages import family_of
from agentflow.errors import Conflict
from agentflow.graph.codec import dumps, loads
from agentflow.graph.terms import Terms
from agentflow.models import Checkpoint, PendingResponse, Run, Tag, lineage
from agentflow.models.assignee import Assignee
from agentflow.models.base import new_id
from agentflow.models.data_key import DataKey
from agentflow.models.decision import Decision
from agentflow.models.event import Event
from agentflow.models.message import Delivery, Message
from agentflow.models.notes import Memo
from agentflow.models.notice import Notice
from agentflow.models.once_result import OnceResult
from agentflow.models.planner import along_indexes
from agentflow.models.receipt import forget_what_was_said
from agentflow.models.run import ENDED, NEEDS_FORMAT_2, PLAIN_RANK
from agentflow.models.schedule import Schedule
from agentflow.models.start_key import StartKey
from agentflow.models.subject import Subject

logger = logging.getLogger("agentflow")
ERASED = "Erased"
"""Stands in for a title or a reason, so that every list, page and export says what became of it."""

DELETED: list[Any] = [DataKey, Delivery, Notice, OnceResult, Subject]
BLANKED: list[tuple[Any, str, dict[str, Any]]] = [
    (Checkpoint, "root", {"delta": "{}", "snapshot": "{}"}),
    (Decision, "pending__root", {"comment": "", "changed": "{}"}),
    (PendingResponse, "root", {"title": ERASED, "description": "", "shown": "{}", "assigned": "", "stays": False}),
    (Tag, "run", {"error": "", "reason": ERASED}),
    # These two stay for their keys, so that a repeated request finds that it has been made.
    (Message, "family", {"match": "", "slot": "", "value": "null", "username": ""}),
    (StartKey, "run", {"request": ""}),
    (Run, "root", dict.fromkeys(("about", "error", "traceback", "lane", "queue", "wait", "wait_key"), "")),
]
_ENDINGS = (*ENDED, "failed")


def erase(run: Run, by: Any, admit: Callable[[list[Run]], None]) -> None:
    with locked(run, by) as (tree, _):
        root = tree.root
        with along_indexes():
            reached = [] if root.erased_at else _lock(reach(root))
        admit(reached)
        for one in reached:
            _refuse_live(one, run)
        if reached:
            with along_indexes():
                _erase(reached, tree)
        erased = Run.objects.get(pk=root.pk)
        tree.after_commit(_delete_files, erased)
    if not db.connection().in_atomic_block and unfinished(erased).exists():
        raise Conflict(f"Run {root.pk} is erased, but some of its files could not be deleted. Erase it again.")


def reach(root: Run) -> list[Run]:
    """The top-level runs that hold this one's values, oldest first: its family of forks, and all that remember them."""
    first = family_of(root)
    found = {one.pk: one for one in (first, *_recalling(first))}
    generation = list(found)
    while generation:
        heirs = [one for batch in in_batches(generation) for one in Run.objects.filter(ancestor__in=batch)]
        generation = [one.pk for one in heirs if one.pk not in found]
        found |= {one.pk: one for one in heirs}
    return sorted(found.values(), key=lambda one: one.pk)


def _recalling(run: Run) -> list[Run]:
    """An agent is told of the turns that were cut short since the one that it remembers, and stores that."""
    is_cut_short = run.status in _ENDINGS and run.status != "completed"
    if not (is_cut_short and run._options.keep and run.head_id and "messages" in lineage.state_at(run.head_id)):
        return []
    later = threads.runs_on(run.graph, run.thread).filter(pk__gt=run.pk, fork_label="a", head__isnull=False)
    if run.ancestor_id is None:  # so has each run that begins afresh after a release
        tags = Tag.objects.filter(graph=run.graph, thread=run.thread, created_at__gte=run.ended_at or timezone.now())
        releases = tags.exclude(outcome="failed") if run._options.release_on_error else tags
        if release := releases.order_by("version").first():
            later = later.filter(created_at__lt=release.created_at)
    return list(later.filter(ancestor=run.ancestor_id))


def _lock(reached: list[Run]) -> list[Run]:
    """The thread's lock keeps out every verb and worker, but not `prune`."""
    batches = in_batches([one.pk for one in reached])
    rows = Run.objects.order_by("pk").select_for_update(no_key=True)
    return [one for batch in batches for one in rows.filter(pk__in=batch)]


def _refuse_live(one: Run, named: Run) -> None:
    if one.released or one.status in ENDED:
        return
    subject = "it" if one.pk == named.root_id else f"run {one.pk}, which holds its values too,"
    remedy = "Retry, cancel or release" if one.status == "failed" else "Wait for its end, or cancel"
    raise Conflict(f"Run {named.pk} cannot be erased while {subject} is {one.status}. {remedy} it first.")


def _erase(reached: list[Run], tree: Tree) -> None:
    first, pks, now = reached[0], [one.pk for one in reached], timezone.now()
    thread = first.thread if first.thread == str(first.pk) else str(new_id())
    last_tag = _last_tag(first)
    undeleted: set[str] = set()
    for batch in in_batches(pks):
        undeleted.update(files.let_go(batch))
        _empty(batch)
        Tag.objects.filter(run__in=batch).update(thread=thread, erased_up_to=None)
        Run.objects.filter(root__in=batch).update(
            thread=thread,
            reason=f"{ERASED} by {tree.username}" if tree.by else ERASED,
            erased_at=now,
            erased_by=tree.username,
            memo="{}",
            options="{}",
            rank=PLAIN_RANK,
            turn=0,
            unread=0,
            visit=F("visit") + 1,  # an attempt that was cancelled may still bring the results of `once` for its visit
            version=F("version").bitor(NEEDS_FORMAT_2),
        )
        Run.objects.filter(pk__in=batch).update(released=True)
    if undeleted:
        Run.objects.filter(pk=tree.root.pk).update(memo=Memo(undeleted=sorted(undeleted)).dumps())
    _detach(reached)
    _keep_numbers(first, last_tag)
    _clear_ticks(first.graph)
    forget_what_was_said()
    for one in reached:
        log = Tree(one, tree.by)
        log.log(one, "erased", {}, node="")
        log.close()


def _empty(roots: Sequence[UUID]) -> None:
    for model in DELETED:
        model.objects.filter(root__in=roots).delete()
    for model, root, blanks in BLANKED:
        model.objects.filter(**{f"{root}__in": roots}).update(**blanks)
    Assignee.objects.filter(pending__root__in=roots, guest__isnull=False).delete()

    asked, by_terms = PendingResponse.objects.filter(root__in=roots), defaultdict(list)
    for pk, stored in asked.values_list("pk", "terms"):
        terms = Terms.loads(stored)
        by_terms[terms.role, terms.quorum].append(pk)
    for (role, quorum), pks in by_terms.items():
        key = {"key": ""} if role == "ask" else {}  # a step may have made it of values
        for batch in in_batches(pks):
            PendingResponse.objects.filter(pk__in=batch).update(terms=Terms(role, quorum=quorum).dumps(), **key)

    events = Event.objects.filter(root__in=roots)
    events.exclude(kind__in=(*_ENDINGS, "forked")).delete()
    events.exclude(kind="forked").update(payload="{}")
    for id, payload in events.filter(kind="forked").values_list("pk", "payload"):
        source = loads(payload)
        Event.objects.filter(pk=id).update(payload=dumps({name: source[name] for name in ("checkpoint", "run")}))


def _detach(reached: list[Run]) -> None:
    """From an earlier run that is not erased, which would give away their thread."""
    pks = {one.pk for one in reached}
    for batch in in_batches([one.pk for one in reached if one.ancestor_id and one.ancestor_id not in pks]):
        Run.objects.filter(pk__in=batch).update(ancestor=None)
        Checkpoint.objects.filter(run__in=batch, kind="input").update(parent=None)


def _last_tag(run: Run) -> Tag | None:
    return Tag.objects.filter(graph=run.graph, thread=run.thread).order_by("-version").first()


def _keep_numbers(run: Run, was_last: Tag | None) -> None:
    if was_last and (last := _last_tag(run)) and last != was_last:
        Tag.objects.filter(pk=last.pk).update(erased_up_to=was_last.erased_up_to or was_last.version)


def _clear_ticks(graph: str) -> None:
    """A tick that failed has no run to erase, and its error may quote the input of the one that came after it."""
    for row in Schedule.objects.filter(pk=graph).select_for_update():
        row.ticks = dumps([vars(replace(tick, error=tick.error and ERASED)) for tick in row._ticks])
        row.save(update_fields=["ticks"])


def unfinished(erased: Run) -> QuerySet[Run]:
    """The one, if any, of the runs erased with this that still lists files to delete."""
    return threads.runs_on(erased.graph, erased.thread).filter(erased_at=erased.erased_at).exclude(memo="{}")


def _delete_files(erased: Run) -> None:
    """A storage's failure must not be raised here, or the caller's other `on_commit` functions would be dropped."""
    for run in unfinished(erased):
        try:
            left = files.delete_unheld(run._memo.undeleted)
        except Exception as error:
            logger.error("Could not delete the files of the erased run %s (%s).", run.pk, type(error).__name__)
        else:
            Run.objects.filter(pk=run.pk).update(memo=Memo(undeleted=left).dumps())
