"""Makes Django's fields read numbers and dates as the pages show them, and refuse what could mean two things."""

import re
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from decimal import Decimal
from typing import Any
from zoneinfo import ZoneInfo

from django import forms
from django.core.exceptions import BadRequest, ValidationError
from django.http import HttpRequest
from django.utils import timezone
from django.utils.formats import get_format
from django.utils.translation import gettext as _

from agentflow.display import numerals

_READ_NUMBERS = (forms.IntegerField.to_python, forms.FloatField.to_python, forms.DecimalField.to_python)
_SLASHED = re.compile(r"(\d\d?)/(\d\d?)/")
_SHORT_DURATION = re.compile(r"([-\d\s.,]|days?)+(:[\d.,]+)?(?<![a-z])")
_IN_JSON = re.compile(r'(?:^|[:\[,])\s*"?(-?[1-9]\d{0,2}\.\d{3})"?\s*(?=$|[,\]}])')


class NumberBox(forms.TextInput):
    """Not type="number", which a scroll wheel changes, and which the browser reads in a language of its own."""

    def __init__(self, attrs: dict[str, Any] | None = None) -> None:
        super().__init__({"inputmode": "decimal", "class": "af-short", "autocomplete": "off", **(attrs or {})})

    def format_value(self, value: Any) -> str | None:
        return numerals.editable(value) if isinstance(value, numerals.Number) else super().format_value(value)


def as_shown(field: forms.Field, present: Any = None) -> forms.Field:
    """Changes this field. One that has its own way to read a number, or a widget such as a slider, is left alone."""
    if type(field).to_python in _READ_NUMBERS and getattr(field.widget, "input_type", "") in ("number", "text"):
        _read_numbers(field, present if isinstance(present, numerals.Number) else None)
    elif isinstance(field, forms.DateField | forms.DateTimeField):
        _read_dates(field)
    elif isinstance(field, forms.DurationField):
        _read_durations(field)
    if isinstance(field, forms.DateTimeField | forms.SplitDateTimeField):
        field.help_text = field.help_text or timezone.get_current_timezone_name()
        note_zone(field)
    return field


def note_zone(field: forms.Field) -> None:
    """Its form posts the zone that it was shown in, since a reader's zone may end with their session."""
    vars(field)["zone"] = _present_zone()


def _present_zone() -> str:
    zone = timezone.get_current_timezone()
    return getattr(zone, "key", None) or f"{datetime.now(zone):%z}"


def in_zone_shown(request: HttpRequest) -> AbstractContextManager[None]:
    name = request.POST.get("zone")
    if not name or name == _present_zone():
        return nullcontext()
    try:
        return timezone.override(datetime.strptime(name, "%z").tzinfo if name[0] in "+-" else ZoneInfo(name))
    except (KeyError, ValueError, OSError):
        raise BadRequest("The form names no known time zone.") from None


def _read_numbers(field: forms.Field, present: numerals.Number | None) -> None:
    convert, is_whole = field.to_python, type(field).to_python is forms.IntegerField.to_python

    def to_python(text: Any) -> Any:
        if not isinstance(text, str) or not text.strip():
            return convert(None if isinstance(text, str) else text)
        number = numerals.read(text, present, is_whole=is_whole)
        return convert(Decimal(f"{number:f}") if is_whole else number)

    field.widget, vars(field)["to_python"] = NumberBox(field.widget.attrs), to_python


def _read_dates(field: Any) -> None:
    convert, own = field.to_python, getattr(field.widget, "format", None)
    shown = own or get_format("DATE_INPUT_FORMATS")[0]
    if own:
        field.input_formats = [own, *field.input_formats]

    def to_python(text: Any) -> Any:
        found = _SLASHED.match(text.strip()) if isinstance(text, str) and "/" not in shown else None
        if found and int(found[1]) != int(found[2]) and max(map(int, found.groups())) <= 12:
            raise ValidationError(_("The day and the month could be either way round. Write it like 2030-12-31."))
        return convert(text)

    vars(field)["to_python"] = to_python


def _read_durations(field: forms.Field) -> None:
    convert = field.to_python

    def to_python(text: Any) -> Any:
        if isinstance(text, str) and _SHORT_DURATION.fullmatch(text.strip()) and text.strip() != "0":
            raise ValidationError(_("Give hours, minutes and seconds, such as 1:30:00."))  # to Django, 1:30 is 90 s
        return convert(text)

    vars(field)["to_python"] = to_python


def check_json(text: str, before: str) -> None:
    """JSON has a decimal point in every language, also beside a page on which a point groups thousands."""
    if get_format("THOUSAND_SEPARATOR") == "." and (new := set(_IN_JSON.findall(text)) - set(_IN_JSON.findall(before))):
        raise numerals.ambiguous(min(new), ".")
