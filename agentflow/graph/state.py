"""State as plain JSON, and the changes to it that checkpoints store."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from agentflow.errors import InvalidState, MissingInput, _Misfit
from agentflow.graph import host, secret
from agentflow.graph.annotations import append
from agentflow.graph.codec import Codec, Keep, Key, Load, loads
from agentflow.graph.file import File
from agentflow.graph.plain import dumps_exact, has_details


@dataclass
class Delta:
    """What one checkpoint changed, already resolved, so that loading runs none of the graph's code."""

    take: dict[str, str] | None = None
    """In a subgraph's first checkpoint: the parent's keys that it keeps, as {own key: parent key}."""
    set: dict[str, Any] = field(default_factory=dict)
    add: dict[str, Any] = field(default_factory=dict)
    """What was added to the end of a list, string or dict."""
    raw: dict[str, list[Any]] = field(default_factory=dict)
    """The updates given to a custom reducer, which a join replays."""
    guards: list[str] = field(default_factory=list)
    """The keys on which an approval rests."""
    same: list[str] = field(default_factory=list)
    """The keys in `set` that already had that value."""
    manual: list[str] = field(default_factory=list)
    """In a join: the keys that a person, and not a step, was the last to set."""
    sources: dict[str, list[str]] = field(default_factory=dict)
    """In a child's first checkpoint: the parent's keys that each of its own was made from, or returns to."""
    files: dict[str, File] = field(default_factory=dict)
    """In the input of a run that does not exist yet: the files that it is to hold. This part is not stored."""

    def dumps(self) -> str:
        parts = {**vars(self), "files": None}
        return dumps_exact({name: part for name, part in parts.items() if part or (name == "take" and part == {})})

    @classmethod
    def loads(cls, text: str) -> "Delta":
        return cls(**loads(text))

    @property
    def keys(self) -> list[str]:
        return [*self.set, *self.add]

    @property
    def altered(self) -> list[str]:
        return [name for name in self.keys if name not in self.same and (name in self.set or self.add[name])]

    @property
    def update(self) -> dict[str, Any]:
        return {**self.set, **self.add, **{name: raw[0] for name, raw in self.raw.items() if len(raw) == 1}}

    def writes(self) -> Iterator[tuple[str, Any]]:
        """Each update as it was given, in order."""
        for name, value in {**self.set, **self.add}.items():
            for given in self.raw.get(name, [value]):
                yield name, given


def fold(values: dict[str, Any], deltas: Iterable[Delta]) -> dict[str, Any]:
    """The values after these changes, in linear time. Nothing that is passed in is modified."""
    values = dict(values)
    tails: dict[str, list[Any]] = {}
    for delta in deltas:
        if delta.take is not None:
            values = _joined(values, tails)
            values, tails = {own: values[theirs] for own, theirs in delta.take.items() if theirs in values}, {}
        for name, value in delta.set.items():
            values[name] = value
            tails.pop(name, None)
        for name, tail in delta.add.items():
            tails.setdefault(name, []).append(tail)
    return _joined(values, tails)


def _joined(values: dict[str, Any], tails: dict[str, list[Any]]) -> dict[str, Any]:
    for name, parts in tails.items():
        parts = [values[name], *parts] if name in values else parts
        if isinstance(parts[0], str):
            values[name] = "".join(parts)
        elif isinstance(parts[0], dict):
            values[name] = {key: value for part in parts for key, value in part.items()}
        else:
            values[name] = items = []
            for part in parts:
                items += part
    return values


def _size(plain: Any) -> int:
    return len(dumps_exact(plain).encode() if has_details(plain) else to_json(plain, inf_nan_mode="constants"))


@dataclass(frozen=True)
class State:
    """An immutable state. Its plain values are shared between states, so they are never modified or handed out."""

    values: dict[str, Any] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    transients: dict[str, Any] = field(default_factory=dict)
    decoded: dict[str, Any] = field(default_factory=dict)
    """Typed values that steps share when the graph has `clone_state=False`."""

    @classmethod
    def of(cls, values: dict[str, Any]) -> "State":
        return cls(values, {name: _size(value) for name, value in values.items()})

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    def after(self, delta: Delta, transients: Mapping[str, Any] | None = None) -> "State":
        sizes, kept, decoded = dict(self.sizes), self.transients, self.decoded
        if delta.take is not None:
            sizes = {own: sizes[theirs] for own, theirs in delta.take.items() if theirs in sizes}
            kept, decoded = {own: kept[theirs] for own, theirs in delta.take.items() if theirs in kept}, {}
        for name, value in delta.set.items():
            sizes[name] = _size(value)
        for name, tail in delta.add.items():
            sizes[name] = sizes.get(name, 1) + _size(tail) - 1
        decoded = {name: value for name, value in decoded.items() if name not in delta.set and name not in delta.add}
        return State(fold(self.values, [delta]), sizes, {**kept, **(transients or {})}, decoded)


class View(Mapping[str, Any]):
    """A read-only, typed view of a state, which decodes a key only when it is read."""

    def __init__(self, codec: Codec, state: State, load: Load, *, clone: bool = True) -> None:
        self._codec, self._state, self._load, self._clone = codec, state, load, clone

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise _Absent(name)
        key, state = self._codec.keys[name], self._state
        if key.transient:
            return state.transients[name]
        if name not in state.values:
            return []
        if self._clone or key.has_refs:
            return key.decode(state.values[name], self._load)
        if name not in state.decoded:
            state.decoded[name] = key.decode(state.values[name], self._load)
        return state.decoded[name]

    def __contains__(self, name: Any) -> bool:
        key = self._codec.keys.get(name)
        if key is None:
            return False
        return name in (self._state.transients if key.transient else self._state.values) or key.reducer is append

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._codec.keys if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


class _Absent(MissingInput, KeyError):
    """`state["key"]` for an absent key: a missing input to the engine, and a KeyError to Mapping's own methods."""


class Writer:
    """Validates updates and replacements, and gathers them into one delta."""

    def __init__(self, codec: Codec, state: State, load: Load | None, keep: Keep | None = None) -> None:
        self._codec, self._state, self._load = codec, state, load
        self._delta = Delta()
        self.keep = keep or self._gather
        self._reduced: dict[str, Any] = {}
        self.transients: dict[str, Any] = {}

    def update(self, update: Any) -> "Writer":
        """Applies typed values through their keys' reducers."""
        for key, value in self._items(update):
            if key.transient:
                self.transients[key.name] = value
            else:
                self.replay(key.name, key.encode(value, self._load, self.keep))
        return self

    def replace(self, changes: Any) -> "Writer":
        """Sets typed values, with no reducers. A value equal to the present one is no change."""
        for key, value in self._items(changes):
            if key.transient:
                raise InvalidState(f"{key.name!r} is Transient, so only a step can set it.", key.name)
            self.put(key.name, key.encode(value, self._load, self.keep))
        return self

    def put(self, name: str, plain: Any) -> None:
        present = self._state.values.get(name, [] if self._codec.key(name).reducer is append else _UNSET)
        if present is _UNSET or not self._codec.keys[name].is_same(present, plain):
            self._delta.set[name] = plain

    def replay(self, name: str, plain: Any) -> None:
        """Applies one update that is already encoded."""
        key, delta = self._codec.key(name), self._delta
        if key.reducer is None:
            delta.set[name] = plain
        elif key.reducer is append:
            (delta.set if name in delta.set else delta.add).setdefault(name, []).extend(plain)
        else:
            delta.raw.setdefault(name, []).append(plain)
            value = key.decode(plain, self._load)
            if name in self._reduced:
                value = host.call(key.reducer, self._reduced[name], value)
            elif name in delta.set or name in self._state.values:
                old = delta.set[name] if name in delta.set else self._state.values[name]
                value = host.call(key.reducer, key.decode(old, self._load), value)
            self._reduced[name] = value

    def reduced_so_far(self) -> Delta:
        keys = self._codec.keys
        return Delta(set={name: keys[name].encode(one, self._load, self.keep) for name, one in self._reduced.items()})

    def finish(self) -> Delta:
        delta = self._delta
        for name, value in self._reduced.items():
            key = self._codec.keys[name]
            resolved = key.encode(value, self._load, self.keep)
            delta.set.pop(name, None)
            if (tail := _tail(self._state.values.get(name), resolved)) is not None:
                delta.add[name] = tail
            else:
                delta.set[name] = resolved
            if dumps_exact(delta.raw[name]) == dumps_exact([resolved if tail is None else tail]):
                del delta.raw[name]
        for name in delta.add:
            key = self._codec.keys[name]
            if key.reducer is append and "maxItems" in key.schema:
                whole = secret.opened(name, self._state.values.get(name, []) + delta.add[name])
                key.parse(whole, {**key.files(self._state.values.get(name, [])), **key.files(delta.add[name])})
        return delta

    def _gather(self, files: Mapping[str, File]) -> None:
        for id, file in files.items():
            self._delta.files.setdefault(id, file)  # a reducer sees it again, without its bytes

    def _items(self, given: Any) -> Iterator[tuple[Key, Any]]:
        if given is not None and not isinstance(given, Mapping):
            raise InvalidState(f"Expected a dict of state keys and their values, not {type(given).__name__}.")
        return ((self._codec.key(name), value) for name, value in (given or {}).items())


_UNSET = object()


def _tail(old: Any, new: Any) -> Any:
    """What `new` adds to the end of `old`, if that is all that differs. It keeps a growing value's storage linear."""
    if type(old) is not type(new) or type(old) not in (str, list, dict):  # one with details of its own is stored whole
        return None
    if isinstance(old, dict):
        pairs = list(new.items())
        head, tail = dict(pairs[: len(old)]), dict(pairs[len(old) :])
    else:
        head, tail = new[: len(old)], new[len(old) :]
    return tail if dumps_exact(head) == dumps_exact(old) else None


def check_fit(codec: Codec, values: Mapping[str, Any]) -> None:
    """Raises if the code could not read these stored values."""
    for name, plain in values.items():
        if name not in codec.stored:
            raise _Misfit(f"The stored state has the key {name!r}, which the state type no longer has.", name)
        codec.stored[name].decode(plain, None)
