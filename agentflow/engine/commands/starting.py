"""Creates a top-level run, and its first checkpoint."""

import hashlib
import json
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from decimal import Decimal
from typing import Any

from django.db.models import Model
from django.utils import timezone

from agentflow.engine import db
from agentflow.engine.queue import turns
from agentflow.engine.state import compatibility, drafts, files, loading, sealing, visits
from agentflow.engine.state.loading import Frame
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import checkpoints, status, subjects, threads
from agentflow.engine.tree.transaction import Tree, lock_thread, locked
from agentflow.engine.waits import upgrade
from agentflow.errors import Conflict, ThreadBusy, _Misfit
from agentflow.graph.functions import on_callers_values
from agentflow.graph.nodes import START
from agentflow.graph.plain import has_details
from agentflow.graph.plan import Plan
from agentflow.graph.state import Delta, State
from agentflow.models import Run, keyring
from agentflow.models.base import load_rows, new_id
from agentflow.models.data_key import DataKey
from agentflow.models.notes import Memo, Options
from agentflow.models.run import NEEDS_FORMAT_2, UNDO
from agentflow.models.start_key import StartKey


def start(
    plan: Plan,
    given: Delta,
    transients: dict[str, Any],
    *,
    thread: str | None,
    by: Any,
    idempotency_key: str | None,
    if_busy: str,
    budget: Decimal | None,
    options: Options,
    priority: int = 0,
    lane: str = "",
    about: Sequence[Model] = (),
) -> Run:
    """Returns the new run, or an existing one. `_created` on it says which."""
    pk, writes = new_id(), list(given.writes())
    run = Run(
        id=pk,
        root_id=pk,
        graph=plan.name,
        thread=thread or str(pk),
        started_by_id=by.pk if by else None,
        created_at=timezone.now(),
        version=plan.version | (NEEDS_FORMAT_2 if has_details(writes) else 0),
        budget=budget,
        node=START,
        priority=priority,
        lane=lane,
        rank=turns.rank(priority, lane, plan.name),
    )
    data_key = keyring.new_key(pk) if plan.secrets else None
    run.options = (replace(options, data_key=data_key.pk.hex) if data_key else options).dumps()
    run.version |= sealing.version_bit(run, plan)
    stored = [(name, sealing.value(run, name, one) if name in plan.codec.secrets else one) for name, one in writes]
    run.memo = Memo(input=stored, version=plan.version).dumps()
    # With no thread, key or router, its rows are one statement on PostgreSQL, and a transaction would triple the trips.
    is_lone = thread is None and idempotency_key is None and plan.exits[START].choose is None and not given.files
    with nullcontext() if is_lone and db.is_postgres() and not db.connection().in_atomic_block else db.writing():
        key = None
        if idempotency_key is not None:
            key = StartKey(
                _hash([plan.name, str(by.pk) if by else None, idempotency_key]),
                _hash([thread, files.without_ids(dict(writes), given.files)]),
            )
            if first := _started_before(key):
                return _mark(first, created=False)
        rows = [*about, *_rows_in(plan, writes)]  # only now, since the first run may have deleted them
        ahead = _make_room(run, if_busy, by) if thread else None
        if ahead and if_busy == "join" and ahead.phase != UNDO:
            run = ahead
        else:
            files.hold(pk, given.files)
            tree = Tree(run, by)
            if data_key:
                tree.insert(DataKey, vars(data_key))
            _create(tree, plan, transients, rows, in_line=ahead is not None)
        if key:
            request = keyring.keyed_hash(sealing.key_of(run), key.request) if plan.secrets else key.request
            StartKey.objects.create(key=key.key, request=request, run_id=run.pk)
    return _mark(run, created=run is not ahead)


def _rows_in(plan: Plan, writes: list[tuple[str, Any]]) -> list[Model]:
    """The rows behind the input's `Ref`s, each of which must exist. Those of a secret are left out."""
    rows: list[Model] = []

    def load(model: type[Model], pks: Collection[Any], using: str | None = None) -> Mapping[Any, Model]:
        found = load_rows(model, pks, using)
        if not using and model._meta.app_label != Run._meta.app_label:
            rows.extend(found.values())
        return found

    for name, plain in writes:
        if plan.codec.keys[name].has_refs:
            plan.codec.keys[name].decode(plain, load_rows if name in plan.codec.secrets else load)
    return rows


def _create(tree: Tree, plan: Plan, transients: dict[str, Any], about: list[Model], *, in_line: bool) -> None:
    run = tree.root
    run.structure_id = upgrade.store_structure(tree, plan)
    tree.add(run)
    subjects.attach(tree, about)
    if in_line:
        last = threads.holders(run.graph, run.thread).values_list("position", flat=True)[0]
        tree.set(run, reason=threads.IN_LINE, position=last + 1)
        if at := status.starts_later(run):
            tree.set(run, reason=f"{run.reason}, and for {status.in_utc(at)}", version=run.version | NEEDS_FORMAT_2)
    else:
        try:
            loading.cache.put(begin(tree, Visit(run, plan, Frame()), transients).frame)
        except _Misfit as error:
            status.block(tree, run, str(error))
        else:
            tree.set(run, due=run.due or time.time())
    tree.close()


def _mark(run: Run, *, created: bool) -> Run:
    vars(run)["_created"] = created
    return run


def _hash(parts: list[Any]) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def _started_before(key: StartKey) -> Run | None:
    lock_thread("", key.key)
    first = StartKey.objects.select_related("run").filter(key=key.key).first()
    if first and first.run.erased_at:  # there is no input left to compare
        return first.run
    if first and first.request != key.request and not sealing.is_hash_of(first.run, first.request, key.request):
        raise Conflict(f"This idempotency key started run {first.run_id} with other input or thread. Use a new key.")
    return first.run if first else None


def _make_room(run: Run, if_busy: str, by: Any) -> Run | None:
    """The newest run that still holds the thread, once `if_busy` has been followed."""
    lock_thread(run.graph, run.thread)
    holders = threads.holders(run.graph, run.thread)
    if if_busy == "replace":
        undoing = None
        for holder in holders:  # from the back, so that none gets its turn
            with locked(holder, by) as (tree, current):
                if current.phase != UNDO:
                    status.end(tree, current, "cancelled", f"Replaced by run {run.pk}")
                undoing = current if current.phase == UNDO else undoing
        return undoing
    newest = holders.first()
    if newest and newest.position and (fork := holders.filter(position=0).first()):  # a fork does not join the line
        newest = max(newest, fork, key=lambda holder: holder.created_at)
    if newest and if_busy == "reject":
        raise ThreadBusy(
            f"Thread {run.thread!r} of {run.graph!r} is held by run {newest.pk}, which is {newest.status}. "
            'Wait for it, or pass if_busy="join", "enqueue" or "replace".',
            newest,
        )
    return newest


def begin(tree: Tree, visit: Visit, transients: dict[str, Any] | None = None) -> Visit:
    """Writes the input checkpoint, on top of the thread's memory if it has one."""
    run, plan = visit.run, visit.plan
    memory = compatibility.remembered(run)
    base = loading.load(memory.head_id) if memory else Frame()
    upgrade = compatibility.upgrade_delta(plan, base) or Delta()
    state = State(base.state.values, base.state.sizes).after(upgrade)
    visit = Visit(run, plan, Frame(base.id, state, base.weight))
    writer = visit.writer()
    for name, plain in compatibility.stored_input(plan, run).items():
        with on_callers_values("A reducer"):
            writer.replay(name, plain)
    delta = writer.finish()
    state = visits.changed(visit, delta, transients)
    delta.take, delta.set = upgrade.take, {**upgrade.set, **delta.set}
    is_put_off = run._options.start_at is not None and plan.exits[START].choose  # a router decides at the run's time
    way = visits.undecided(START) if is_put_off else visits.out_of_or_later(plan, START, state)
    tree.set(run, ancestor_id=memory.pk if memory else None)
    visit = checkpoints.write(tree, visit, drafts.draft(visit, "input", "", delta, state, way))
    if status.starts_later(run):
        status.wake(tree, run)
    return visit
