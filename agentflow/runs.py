"""The verbs for runs.

Each is safe inside the caller's transaction, and rolls back with it. `by` is the acting user; None is the application.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from typing import Any

from asgiref.sync import sync_to_async
from django.db.models import Model, QuerySet

from agentflow.engine.commands import arguments, control, editing, erasing, forking, sending, starting
from agentflow.engine.execution.context import refuse_own_thread
from agentflow.engine.tree import subjects
from agentflow.engine.tree.transaction import Tree, locked
from agentflow.engine.worker import inline
from agentflow.errors import Conflict, InvalidState, _Misfit
from agentflow.graph.budget import Budget
from agentflow.graph.builder import Graph
from agentflow.graph.nodes import Target
from agentflow.graph.policies import Duration
from agentflow.models import Checkpoint, Run, Tag
from agentflow.models.event import Event, read_events
from agentflow.models.run import UNFINISHED
from agentflow.models.subject import Subject, row_key

__all__ = [
    "about",
    "advance",
    "astream",
    "cancel",
    "edit",
    "erase",
    "fork",
    "incomplete",
    "invoke",
    "pause",
    "release",
    "resume",
    "retry",
    "send",
    "start",
    "stream",
    "tag",
]

_POLL = 0.1
_Values = Mapping[str, Any]


def start(
    graph: Graph | str,
    input: _Values | None = None,
    *,
    thread: str | None = None,
    by: Any = None,
    idempotency_key: str | None = None,
    if_busy: str = "reject",
    budget: Budget | Decimal | float | None = None,
    pause_before: Sequence[Target] = (),
    pause_after: Sequence[Target] = (),
    at: datetime | Duration | None = None,
    priority: int = 0,
    lane: Any = "",
    about: Model | Iterable[Model] = (),
) -> Run:
    """Queues a run. Workers wake when the caller's transaction commits, or `at` that time.

    A higher `priority` goes first. At equal priority, lanes take turns.
    """
    plan = arguments.plan_of(graph)
    given, transients = arguments.checked_input(plan, input)
    thread = arguments.checked_key(thread, "thread")
    refuse_own_thread(plan.name, thread)
    limit, options = arguments.options(plan, given, budget, pause_before=pause_before, pause_after=pause_after, at=at)
    return starting.start(
        plan,
        given,
        transients,
        thread=thread,
        by=arguments.actor(by),
        idempotency_key=arguments.checked_key(idempotency_key, "idempotency_key"),
        if_busy=arguments.checked_strategy(if_busy),
        budget=limit,
        options=options,
        priority=arguments.checked_priority(priority),
        lane=arguments.checked_lane(lane),
        about=subjects.checked(about),
    )


def invoke(
    graph: Graph | str,
    input: _Values | None = None,
    *,
    on_event: Callable[[Event], object] | None = None,
    **start_options: Any,
) -> Run:
    """Starts a run and moves it in this process, until nothing can move now. A failed step gives a failed run."""
    inline.refuse_transaction("invoke")
    return _fresh(inline.invoke(lambda: start(graph, input, **start_options), on_event))


def advance(run: Run, *, on_event: Callable[[Event], object] | None = None) -> Run:
    """Moves a run in this process, until nothing can move now. `on_event` gets the events from here on."""
    inline.refuse_transaction("advance")
    inline.advance(_fresh(run), on_event)
    return _fresh(run)


def send(
    graph: Graph | str,
    thread: str,
    name: str,
    value: Any = None,
    *,
    match: Any = None,
    idempotency_key: str | None = None,
    by: Any = None,
) -> Run:
    """Stores a message for a `Wait` of the run that holds the thread, and of its forks. It is kept until taken."""
    plan, key = arguments.plan_of(graph), arguments.checked_key(idempotency_key, "idempotency_key")
    thread = arguments.checked_key("" if thread is None else thread, "thread") or ""
    refuse_own_thread(plan.name, thread)
    return _fresh(sending.send(plan, thread, name, value, match=match, idempotency_key=key, by=arguments.actor(by)))


def pause(run: Run, *, by: Any = None) -> Run:
    """Stops the run and its children before their next steps."""
    with _acting_on(run, by) as (tree, current):
        control.pause(tree, current)
    return _fresh(run)


def resume(run: Run, update: _Values | None = None, *, by: Any = None, step: bool = False) -> Run:
    """Continues after an Interrupt, a breakpoint or `pause`. With `step`, it pauses again after one node."""
    with _acting_on(run, by) as (tree, current):
        control.resume(tree, current, update, step=step)
    return _fresh(run)


def _resume_past_breakpoints(run: Run, *, by: Any) -> Run:
    with _acting_on(run, by) as (tree, current):
        control.clear_breakpoints(tree)
        control.resume(tree, current, None, step=False)
    return _fresh(run)


def retry(run: Run, *, budget: Budget | Decimal | float | None = None, by: Any = None) -> Run:
    """Goes on from whatever failed. `budget` replaces the run's limit; what was spent still counts."""
    with _acting_on(run, by) as (tree, current):
        control.retry(tree, current, budget)
    return _fresh(run)


def cancel(run: Run, *, by: Any = None, undo: bool = True) -> Run:
    """Ends the whole tree. No step that is running will commit. It is undone first, unless `undo` is False."""
    with _acting_on(run, by) as (tree, _):
        control.cancel(tree, undo=undo)
    return _fresh(run)


def release(run: Run, *, by: Any = None, undo: bool = True) -> Run:
    """Tags a failed or unreleased run, and frees its thread. With `undo`, a failed one is undone first."""
    with _acting_on(run, by) as (tree, _):
        control.release(tree, undo=undo)
    return _fresh(run)


def edit(
    run: Run, changes: _Values | None, *, goto: Target | None = None, by: Any = None, keep_key: bool = False
) -> Run:
    """Adds a checkpoint that replaces values. Open reviews are asked again; a paused or failed run stays so."""
    with _acting_on(run, by) as (tree, current):
        editing.edit(tree, current, changes, goto, keep_key=keep_key)
    return _fresh(run)


def fork(checkpoint: Checkpoint, changes: _Values | None = None, *, by: Any = None) -> Run:
    """Starts a new run on the same thread from a checkpoint, and returns its top-level run."""
    with _acting_on(checkpoint.run, by) as (tree, source):
        forked = forking.fork(tree, source, checkpoint, changes)
    return _fresh(forked)


def erase(run: Run, *, by: Any = None) -> Run:
    """Removes all that an ended run holds, but for the record that it ran and of who decided. It cannot be reversed.

    Its whole tree and family of forks go with it, and so do later runs that remember it. A repeat only finishes it.
    """
    return _erase(run, by, lambda _reached: None)


def _erase(run: Run, by: Any, admit: Callable[[list[Run]], None]) -> Run:
    """`admit` gets the top-level runs that are about to be erased, once they are locked, and raises to refuse."""
    if not isinstance(run, Run):
        raise InvalidState(f"runs.erase takes a Run, not {type(run).__name__}.", "run")
    refuse_own_thread(run.graph, run.thread)
    erasing.erase(run, arguments.actor(by), admit)
    return _fresh(run)


def _erased_with(run: Run) -> list[Run]:
    return erasing.reach(run.root)


def _has_undeleted_files(run: Run) -> bool:
    return run.erased_at is not None and erasing.unfinished(run).exists()


def stream(run: Run, *, after: int = 0, follow: bool = True) -> Iterator[Event]:
    """The run's events in order, its children's included, until it has ended, failed, is blocked or waits."""
    while True:
        events, position, at_rest = read_events(run, after)
        yield from events
        if at_rest or (position == after and not follow):
            return
        if position == after:
            time.sleep(_POLL)
        after = position


async def astream(run: Run, *, after: int = 0, follow: bool = True) -> AsyncIterator[Event]:
    """`stream`, for async code."""
    while True:
        events, position, at_rest = await sync_to_async(read_events)(run, after)
        for event in events:
            yield event
        if at_rest or (position == after and not follow):
            return
        if position == after:
            await asyncio.sleep(_POLL)
        after = position


def tag(graph: Graph | str, thread: str, version: int | None = None) -> Tag | None:
    """A thread's tag of that version, or its latest."""
    tags = Tag.objects.filter(graph=arguments.name_of(graph), thread=arguments.checked_key(thread, "thread"))
    return (tags if version is None else tags.filter(version=version)).order_by("-version").first()


def incomplete(graph: Graph | str | None = None) -> QuerySet[Run]:
    """The top-level runs that have not ended. A failed one counts until it is released."""
    found = Run.objects.filter(parent=None, status__in=UNFINISHED, released=False).order_by("created_at")
    return found if graph is None else found.filter(graph=arguments.name_of(graph))


def about(instance: Model) -> QuerySet[Run]:
    """The top-level runs whose input held a `Ref` to this row, or that were started about it. The newest is first."""
    if not isinstance(instance, Model):
        raise InvalidState(f"runs.about takes a model instance, not {type(instance).__name__}.", "instance")
    if instance.pk is None:
        return Run.objects.none()
    tied = Subject.objects.filter(row=row_key(instance)).values("root")
    return Run.objects.filter(pk__in=tied).order_by("-created_at", "-id")


@contextmanager
def _acting_on(run: Run, by: Any) -> Iterator[tuple[Tree, Run]]:
    refuse_own_thread(run.graph, run.thread)
    try:
        with locked(run, arguments.actor(by)) as found:
            if found[0].root.erased_at:
                raise Conflict(f"Run {run.pk} has been erased, so it cannot be forked, edited or changed.")
            yield found
    except _Misfit as error:
        raise Conflict(f"The run cannot go on as it stands. {error}") from None


def _fresh(run: Run) -> Run:
    return Run.objects.get(pk=run.pk)
