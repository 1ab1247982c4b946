"""Lays values out for people. All text is escaped here."""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin

from django.db.models import Model
from django.template.defaultfilters import filesizeformat
from django.utils import formats, timezone
from django.utils.html import escape, format_html
from django.utils.safestring import SafeString, mark_safe
from django.utils.translation import gettext as _
from django.utils.translation import ngettext, pgettext
from pydantic import BaseModel

from agentflow.display import diff, words
from agentflow.graph.file import File

_MOST_COLUMNS, _DEEPEST = 8, 12
_PIECES = {"same": "{}", "removed": "<del>{}</del>", "added": "<ins>{}</ins>", "gap": '<span class="af-gap">{}</span>'}
_LISTS = (list, tuple, set, frozenset, deque)
_MOST_PADDING = 2  # cents. Zeros up to a third place would look like thousands


class _Choice(str):
    """A choice in words. It changes as a whole, where text changes word by word."""


def worded(value: Any, annotation: Any) -> Any:
    """The value, with the choices of a `Literal` as a form offers them."""
    if type(value) is str:
        return _Choice(words.choice(value)) if value and value in _choices(annotation) else value
    if isinstance(value, _LISTS) and _choices(annotation):
        return [worded(item, annotation) for item in value]
    return value


def _choices(annotation: Any) -> list[Any]:
    parts = get_args(annotation)
    if get_origin(annotation) is Literal:
        return list(parts)
    return [one for part in (parts[:1] if get_origin(annotation) is Annotated else parts) for one in _choices(part)]


def even(values: Iterable[Any]) -> int:
    """The decimal places for amounts that stand together, so that 500 beside 840.00 is 500.00."""
    return min(max((words.places(one) for one in values if isinstance(one, Decimal)), default=0), _MOST_PADDING)


class Painter:
    """Paints one value, or one change. It says so where it leaves something out, and sets `is_cut`."""

    def __init__(
        self, row: Callable[[Model], SafeString], link: Callable[[File], str] | None = None, *, whole: bool = False
    ) -> None:
        self._row, self._link = row, link
        self._parts, self._letters = (10**9, 10**9) if whole else (500, 50_000)
        self.is_cut = False

    def paint(self, value: Any, depth: int = 0, places: int = 0) -> SafeString:
        self._parts -= 1
        if isinstance(value, Model):
            return self._row(value)
        if isinstance(value, File):
            return self._file(value)
        if isinstance(value, Enum):
            return self.paint(words.choice(value), depth)
        fields = _fields(value)
        if value is None or fields == {} or (isinstance(value, (str, *_LISTS)) and not value):
            return _quiet(pgettext("no value", "None") if value is None else _("Empty"))
        if isinstance(value, Decimal):
            return format_html('<span class="af-number">{}</span>', scalar(value, places))
        if depth < _DEEPEST and fields is not None:
            return self._record(fields, depth + 1)
        if depth < _DEEPEST and isinstance(value, _LISTS):
            return self._list(list(value), depth + 1)
        return _prose(self._text(scalar(value)))

    def change(self, old: Any, new: Any) -> SafeString:
        if type(old) is str and type(new) is str and (" " in old or " " in new):
            return self.pieces(diff.folded(diff.by_word(old, new)))
        if isinstance(old, list) and isinstance(new, list):
            if len(new) > len(old) and new[: len(old)] == old:
                kept = _quiet(_("Added to the %s before:") % words.number(len(old))) if old else ""
                return format_html("{}{}", kept, self.added(new[len(old) :]))
            if all(type(item) is str for item in (*old, *new)):
                return self.pieces(diff.by_word(*("\n".join(f"• {item}" for item in one) for one in (old, new))))
        sides = (self.paint(one, places=even([old, new])) for one in (old, new))
        return format_html('<div class="af-swap"><del>{}</del><ins>{}</ins></div>', *sides)

    def added(self, value: Any) -> SafeString:
        return format_html('<div class="af-swap"><ins>{}</ins></div>', self.paint(value))

    def removed(self, value: Any) -> SafeString:
        return format_html('<div class="af-swap"><del>{}</del></div>', self.paint(value))

    def pieces(self, pieces: Sequence[diff.Piece]) -> SafeString:
        shown = []
        for kind, text in pieces:
            shown.append(format_html(_PIECES[kind], self._text(text)))
            if self.is_cut:
                break
        return _prose(_joined(shown))

    def _file(self, file: File) -> SafeString:
        name = format_html("<bdi>{}</bdi>", file.name)
        if url := self._link and self._link(file):
            name = format_html('<a href="{}" rel="noreferrer">{}</a>', url, name)
        return format_html('<span class="af-prose">{} {}</span>', name, _quiet(filesizeformat(file.size)))

    def _text(self, text: str) -> SafeString:
        kept = text[: self._letters]
        self._letters -= len(kept)
        # A browser would drop NUL without a trace.
        shown = escape(kept.replace("\x00", "␀"))
        return shown if len(kept) == len(text) else format_html("{}… {}", shown, self._left_out(len(text) - len(kept)))

    def _left_out(self, count: int) -> SafeString:
        self.is_cut = True
        return format_html('<span class="af-cut">{}</span>', _("%s more not shown") % words.number(count))

    def _each(self, items: Sequence[Any], paint: Callable[[Any], SafeString], rest: str) -> SafeString:
        def painted() -> Iterator[SafeString]:
            for index, item in enumerate(items):
                if self._parts <= 0:
                    yield format_html(rest, self._left_out(len(items) - index))
                    return
                yield paint(item)

        return _joined(painted())

    def _record(self, fields: Mapping[str, Any], depth: int) -> SafeString:
        def entry(name: str) -> SafeString:
            return format_html("<dt>{}</dt><dd>{}</dd>", self._text(name), self.paint(fields[name], depth))

        return format_html('<dl class="af-record">{}</dl>', self._each(list(fields), entry, "<dt></dt><dd>{}</dd>"))

    def _list(self, items: list[Any], depth: int) -> SafeString:
        columns = list(_fields(items[0]) or ())
        if 0 < len(columns) <= _MOST_COLUMNS and all(list(_fields(item) or ()) == columns for item in items):
            return self._table(columns, items, depth)
        places, entry = even(items), "<li>{}</li>"
        painted = self._each(items, lambda item: format_html(entry, self.paint(item, depth, places)), entry)
        return format_html('<ul class="af-items">{}</ul>', painted)

    def _table(self, columns: list[str], items: list[Any], depth: int) -> SafeString:
        rows = [_fields(item) or {} for item in items[: max(self._parts, 0)]]
        places = {column: even(one[column] for one in rows) for column in columns}

        def row(item: Any) -> SafeString:
            cells = (self.paint(cell, depth, places[column]) for column, cell in (_fields(item) or {}).items())
            return format_html("<tr>{}</tr>", _joined(format_html("<td>{}</td>", cell) for cell in cells))

        return format_html(
            '<div class="af-scroll"><table class="af-table"><thead><tr>{}</tr></thead><tbody>{}</tbody></table></div>',
            _joined(format_html('<th scope="col">{}</th>', self._text(column)) for column in columns),
            self._each(items, row, f'<tr><td colspan="{len(columns)}">{{}}</td></tr>'),
        )


def _fields(value: Any) -> dict[str, Any] | None:
    """The parts of a value that has named parts, by label."""
    if isinstance(value, Mapping):
        named = dict(value)
    elif isinstance(value, BaseModel):
        declared = type(value).model_fields
        named = {name: worded(part, declared[name].annotation if name in declared else None) for name, part in value}
    elif dataclasses.is_dataclass(value):
        named = {field.name: worded(getattr(value, field.name), field.type) for field in dataclasses.fields(value)}
    else:
        return None
    # A dict's keys may be data, so they are reworded only when they look like names and stay distinct.
    labelled = {words.label(key) if _is_name(key) else str(key): part for key, part in named.items()}
    return labelled if len(labelled) == len(named) else {repr(key): part for key, part in named.items()}


def _is_name(key: Any) -> bool:
    return isinstance(key, str) and key.isidentifier() and key.islower()


def scalar(value: Any, places: int = 0) -> str:
    """A value that has no parts, as text. An `int` is not grouped, since it may be an id or a year."""
    if isinstance(value, Enum):
        return words.choice(value)
    if isinstance(value, Decimal | float):
        return words.number(value, at_least=places)
    if isinstance(value, bool):
        return _("Yes") if value else _("No")
    if isinstance(value, datetime):
        return moment(value)
    if isinstance(value, date):
        return formats.date_format(value)
    if isinstance(value, time):
        return f"{formats.time_format(value)} {value.tzname() or ''}".strip()
    if isinstance(value, timedelta):
        days = ngettext("%d day", "%d days", abs(value.days)) % value.days
        return f"{days}, {value - timedelta(value.days)}" if value.days else str(value)
    if isinstance(value, bytes):
        return _("%s bytes of binary data") % words.number(len(value))
    return str(value)


def moment(value: datetime) -> str:
    if timezone.is_aware(value) and 1 < value.year < 9999:  # at the calendar's ends, a change of zone overflows
        value = timezone.localtime(value)
    return f"{formats.date_format(value, 'DATETIME_FORMAT')} {value.tzname() or ''}".strip()


def _joined(parts: Iterable[SafeString]) -> SafeString:
    return mark_safe("".join(parts))


def _prose(markup: SafeString) -> SafeString:
    return format_html('<span class="af-prose" dir="auto">{}</span>', markup)


def _quiet(text: str) -> SafeString:
    return format_html('<span class="af-quiet">{}</span>', text)
