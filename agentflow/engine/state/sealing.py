"""Encrypts a run's secrets on their way into a table. Until then a new value is open, and both forms decode."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from agentflow.engine.state.visits import Visit, changed
from agentflow.errors import UnreadableSecret, _Misfit
from agentflow.graph import secret
from agentflow.graph.plain import dumps, dumps_exact
from agentflow.graph.plan import Plan
from agentflow.graph.state import Delta, State
from agentflow.models import Run, keyring
from agentflow.models.data_key import DataKey
from agentflow.models.run import HAS_SECRETS


def version_bit(run: Run, plan: Plan) -> int:
    return HAS_SECRETS if plan.secrets else run.version & HAS_SECRETS


def check(visit: Visit) -> None:
    """Blocks a run before its step acts or its deadline decides, and not when the result cannot be stored."""
    if not version_bit(visit.run, visit.plan):
        return
    try:
        if id := _stored_key(visit.run):
            keyring.check(id)
        else:
            keyring.master()
        for name, plain in visit.frame.state.values.items():
            secret.opened(name, plain)
    except UnreadableSecret as error:
        raise _Misfit(str(error), error.key) from None  # which this same check can free


def key_of(run: Run) -> str:
    """The id of its data key. A run from before its graph had secrets gets one in the caller's transaction."""
    if id := _stored_key(run):
        return id
    row = keyring.new_key(run.root_id)
    row.save(force_insert=True)
    return row.pk.hex


def _stored_key(run: Run) -> str:
    if id := run._options.data_key:
        return id
    pk = DataKey.objects.filter(root=run.root_id).order_by("pk").values_list("pk", flat=True).first()
    return pk.hex if pk else ""


def is_hash_of(run: Run, stored: str, text: str) -> bool:
    """Whether `stored` is the keyed hash of this text, under the run's data key."""
    id = _stored_key(run)
    return bool(id) and stored == keyring.keyed_hash(id, text)


def value(run: Run, name: str, plain: Any) -> Any:
    return secret.sealed(name, plain, lambda data: keyring.encrypt(key_of(run), data))


def values(run: Run, plan: Plan, given: Mapping[str, Any]) -> dict[str, Any]:
    return {**given, **{name: value(run, name, given[name]) for name in plan.codec.secrets if name in given}}


def change(visit: Visit, delta: Delta, after: State) -> tuple[Delta, State]:
    """The same change with its secrets sealed, and the state that loading it will give."""
    names = [name for name in visit.plan.codec.secrets if name in delta.set or name in delta.add]
    if not names:
        return delta, after
    delta = replace(delta, set=dict(delta.set), add=dict(delta.add), raw=dict(delta.raw), same=list(delta.same))
    for name in names:
        _seal(delta, name, visit.frame.state.values, after.values[name], partial(value, visit.run, name))
    return delta, changed(visit, delta, after.transients)


def _seal(delta: Delta, name: str, old: Mapping[str, Any], whole: Any, seal: Callable[[Any], Any]) -> None:
    if name in delta.add and not isinstance(delta.add[name], list):  # only a sealed list can grow
        delta.raw.setdefault(name, [delta.add[name]])
        delta.set[name] = whole
        del delta.add[name]
    if delta.add.get(name):
        delta.add[name] = seal(delta.add[name])
    if name in delta.raw:
        delta.raw[name] = [seal(given) for given in delta.raw[name]]
    if name in delta.set:
        new = delta.set[name]
        if name in old and are_same(name, old[name], new, dumps):  # no two encryptions are alike, so say so here
            delta.same.append(name)
            new = old[name] if are_same(name, old[name], new) else new
        delta.set[name] = seal(new)


def are_same(name: str, one: Any, other: Any, text: Callable[[Any], str] = dumps_exact) -> bool:
    """Whether two stored values have the same text. One that cannot be opened differs, so an edit can replace it."""
    with suppress(UnreadableSecret):
        return text(secret.opened(name, one)) == text(secret.opened(name, other))
    return False
