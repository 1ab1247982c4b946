"""The record of decisions, as CSV or JSON lines, in bounded memory."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from datetime import date, datetime, time
from typing import Any

from django.conf import settings
from django.db.models import Q, QuerySet
from django.db.models.functions import Length
from django.utils import timezone
from pydantic_core import to_json

from agentflow.graph.codec import dumps, loads
from agentflow.models import masking
from agentflow.models.decision import Decision

Row = dict[str, Any]

YEARS = range(1970, 9000)
"""Those that a filter may name. Further out, a change of zone can overflow."""

_FIELDS = {
    "run": "pending__root_id",
    "graph": "pending__graph",
    "thread": "pending__root__thread",
    "about": "pending__root__about",
    "question": "pending_id",
    "key": "pending__key",
    "title": "pending__title",
    "who": "username",
    "when": "created_at",
    "decision": "decision",
    "values": "pending__shown",
    "changes": "changed",
    "comment": "comment",
}
_ROWS_AT_ONCE, _CHARACTERS_AT_ONCE = 1000, 2**21
_LONGEST_CELL = 32_767  # Excel's. It spills the rest into new rows, counting in UTF-16.
_CUT = "… (cut: JSON lines have all of it)"
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")
# Where lists are separated by semicolons, Excel ignores our quotes, and starts a cell at each of those and each line.
_FORMULA = re.compile('(^|[;\t\n])(?=(?:"|[^\\S\t\n])*[-=+@\uff0d\uff1d\uff0b\uff20])')
_MANGLED_NUMBER = re.compile(r"0\d+|\d{12,}|\d+[eE]\d+")


def decisions(
    scope: Q, *, graph: str = "", thread: str = "", since: date | None = None, until: date | None = None
) -> QuerySet[Decision]:
    """A date stands for the whole of that day."""
    wanted = {
        "pending__graph": graph,
        "pending__root__thread": thread,
        "created_at__gte": since and start_of(since),
        "created_at__lte": until and end_of(until),
    }
    return Decision.objects.filter(scope, **{lookup: value for lookup, value in wanted.items() if value})


def start_of(when: date) -> datetime:
    return _as_stored(when if isinstance(when, datetime) else datetime.combine(when, time.min))


def end_of(when: date) -> datetime:
    return _as_stored(when if isinstance(when, datetime) else datetime.combine(when, time.max))


def _as_stored(when: datetime) -> datetime:
    if timezone.is_aware(when) == settings.USE_TZ:
        return when
    return timezone.make_aware(when) if settings.USE_TZ else timezone.make_naive(when)


def as_csv(chosen: QuerySet[Decision], reads_secrets: bool = False) -> Iterator[str]:
    yield "\ufeff" + _csv([list(_FIELDS)])  # without the mark, Excel takes it for a local code page
    for rows in _batches(chosen, reads_secrets):
        yield _csv([[_cell(value) for value in row.values()] for row in rows])


def as_json_lines(chosen: QuerySet[Decision], reads_secrets: bool = False) -> Iterator[str]:
    for rows in _batches(chosen, reads_secrets):
        yield "".join(to_json(row, inf_nan_mode="strings", ensure_ascii=True).decode() + "\n" for row in rows)


FORMATS: dict[str, Callable[..., Iterator[str]]] = {"csv": as_csv, "jsonl": as_json_lines}


def _batches(chosen: QuerySet[Decision], reads_secrets: bool) -> Iterator[list[Row]]:
    """Oldest first. It holds no cursor, which would not survive a pooler or a slow reader."""
    size = Length("pending__shown") + Length("changed") + Length("pending__title") + Length("comment")
    last = 0
    while ahead := list(chosen.filter(pk__gt=last).order_by("pk").values_list("pk", size)[:_ROWS_AT_ONCE]):
        ids, total = [], 0
        for last, characters in ahead:
            ids.append(last)
            total += characters
            if total > _CHARACTERS_AT_ONCE or last == ahead[-1][0]:
                yield [_for_reader(row, reads_secrets) for row in _rows(ids)]
                ids, total = [], 0


def _rows(ids: list[int]) -> list[Row]:
    found = Decision.objects.filter(pk__in=ids).order_by("pk").values_list("pending__status", *_FIELDS.values())
    return [_row(status, dict(zip(_FIELDS, values, strict=True))) for status, *values in found]


def _row(status: str, row: Row) -> Row:
    when = timezone.localtime(row["when"]) if settings.USE_TZ else timezone.make_aware(row["when"])
    return row | {
        "who": row["who"] or ("(deadline)" if status == "expired" else "(application)"),
        "when": when.isoformat(timespec="seconds"),
        "values": {name: value for name, value in loads(row["values"]).items() if not name.startswith("_")},
        "changes": loads(row["changes"]),
    }


def _for_reader(row: Row, reads_secrets: bool) -> Row:
    for part in ("values", "changes"):
        row[part] = masking.for_reader(row["graph"], row[part], lambda: reads_secrets)
    return row


def _csv(rows: list[list[str]]) -> str:
    text = io.StringIO()
    csv.writer(text, quoting=csv.QUOTE_ALL).writerows(rows)
    return text.getvalue()


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        value = "\n".join(f"{name}: {_on_one_line(part)}" for name, part in value.items())
    text = str(value)[: _LONGEST_CELL + 1].replace("\r\n", "\n")
    text = _FORMULA.sub(r"\1'", _CONTROL.sub(lambda found: repr(found[0])[1:-1], text))
    if len(units := text.encode("utf-16-le")) > 2 * (_LONGEST_CELL - len(_CUT)):
        return units[: 2 * (_LONGEST_CELL - len(_CUT))].decode("utf-16-le", "ignore") + _CUT
    return f"'{text}" if _MANGLED_NUMBER.fullmatch(text) else text


def _on_one_line(value: Any) -> str:
    return value if isinstance(value, str) and value.isprintable() else dumps(value)
