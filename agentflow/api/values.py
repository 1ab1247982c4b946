"""Turns a body's JSON, and the files sent along with it, into the values that verbs take."""

from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import islice
from typing import Any

from rest_framework.request import Request

from agentflow.api import wire
from agentflow.api.errors import MOST_FAULTS, invalid
from agentflow.errors import InvalidState, _suggest
from agentflow.graph.file import File
from agentflow.graph.plan import Plan


class Uploads(Mapping[str, File]):
    """A request's files, by the names of their parts."""

    def __init__(self, request: Request) -> None:
        self._sent = wire.uploads_of(request)
        self._used: dict[str, File] = {}

    def __getitem__(self, name: str) -> File:
        if name not in self._used:
            self._used[name] = File(self._sent[name])
        return self._used[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._sent)

    def __len__(self) -> int:
        return len(self._sent)

    def check_used(self) -> None:
        """A file that nothing names would be dropped, and the old one approved."""
        advice = 'No value uses this file. Put {"upload": NAME} where it belongs, with the name of its part.'
        if unused := {name: [advice] for name in self._sent if name not in self._used}:
            raise invalid(unused)


def typed(
    request: Request,
    plan: Plan | None,
    given: Mapping[str, Any] | None,
    allowed: Collection[str] | None = None,
    present: Callable[[], Mapping[str, Any]] = dict,
) -> dict[str, Any]:
    """Without the graph's code, the verb will refuse them. Files in the `present` values may be named again."""
    if plan is None:
        return dict(given or {})
    keys = {name: key for name, key in plan.codec.stored.items() if allowed is None or name in allowed}
    shown = present() if given and plan.codec.may_have_details else {}
    held = plan.codec.files(shown) if plan.codec.has_files else {}
    uploads, values, faults = Uploads(request), {}, {}
    for name, plain in islice((given or {}).items(), len(keys) + MOST_FAULTS):
        if name not in keys:
            faults[name] = [f"This is not one of the keys that may be set here. {_suggest(name, keys)}"]
            continue
        try:
            values[name] = keys[name].parse(plain, held, uploads, shown.get(name))
        except InvalidState as error:
            faults[name] = [str(error)]
    if faults:
        raise invalid(faults)
    uploads.check_used()
    return values
