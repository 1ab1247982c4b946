"""Plain values, which are JSON's, and their text.

A plain value can carry details: what its JSON leaves out, such as a time's zone. They go wherever that object goes,
through appends, maps and joins, and nothing that shows or compares it sees them. Only `dumps_exact` writes them down.
"""

import marshal
from collections.abc import Iterator
from typing import Any

from pydantic_core import from_json, to_json

Details = dict[str, Any]
_OPENING = " \t"  # JSON allows it, and `dumps` writes neither it nor a line break. Typed text is stripped of it.


class Carrier:
    details: Details


class _Str(Carrier, str): ...


class _Int(Carrier, int): ...


class _Float(Carrier, float): ...


class _List(Carrier, list[Any]): ...


class _Dict(Carrier, dict[str, Any]): ...


_CARRIERS = {base: kind for kind in (_Str, _Int, _Float, _List, _Dict) for base in (kind, kind.__bases__[1])}


def can_carry(plain: Any) -> bool:
    return type(plain) in _CARRIERS


def carrying(plain: Any, details: Details) -> Any:
    carrier = _CARRIERS[type(plain)](plain)
    carrier.details = details
    return carrier


def spelling(value: Any) -> bytes | None:
    """Tells apart any two values made of Python's own types, such as 1 and 1.0, at C's speed. None for other values."""
    try:
        return marshal.dumps(value, 2)  # later versions also record which objects are shared
    except ValueError:
        return None


def has_details(plain: Any) -> bool:
    return spelling(plain) is None and next(_carried(plain, ()), None) is not None


def dumps(plain: Any) -> str:
    return to_json(plain, inf_nan_mode="constants").decode()


def dumps_exact(plain: Any) -> str:
    """For storage. An object's details go under a repeat of its first key, so format 1 finds just the object."""
    text = dumps(plain)
    if spelling(plain) is not None or not (found := list(_carried(plain, ()))):
        return text
    if isinstance(plain, dict) and plain:
        return f"{_OPENING}{{{dumps(next(iter(plain)))}:{dumps(found)},\n{text[1:]}"
    return f"{_OPENING}[{dumps(found)},\n{text}]"


def loads(text: str | bytes) -> Any:
    """Reads what either of the two wrote."""
    if text[:2] not in (_OPENING, _OPENING.encode()):
        return from_json(text, allow_inf_nan=True)
    head, _, rest = (text if isinstance(text, str) else text.decode())[2:].partition(",\n")
    if head.startswith("{"):
        [found], plain = loads(head + "}").values(), loads("{" + rest)
    else:
        found, plain = loads(head[1:]), loads(rest[:-1])
    holder = [plain]
    for path, details in found:
        place, last = holder, 0
        for step in path:
            place, last = place[last], step
        place[last] = carrying(place[last], details)
    return holder[0]


def _carried(plain: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], Details]]:
    if isinstance(plain, Carrier):
        yield path, plain.details
    if isinstance(plain, dict | list | tuple) and spelling(plain) is None:
        for step, part in plain.items() if isinstance(plain, dict) else enumerate(plain):
            yield from _carried(part, (*path, str(step) if isinstance(plain, dict) else step))
