"""A form field for a state key, chosen by the key's JSON Schema."""

import json
from collections.abc import Callable
from datetime import datetime, timedelta
from decimal import Decimal
from functools import partial
from typing import Any, get_args

from django import forms
from django.apps import apps
from django.core.exceptions import ValidationError
from django.http import HttpRequest
from django.template.defaultfilters import filesizeformat
from django.utils import timezone
from django.utils.duration import duration_string
from django.utils.translation import gettext as _
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from agentflow.conf import setting
from agentflow.display import numerals, words
from agentflow.errors import InvalidState
from agentflow.graph import details
from agentflow.graph.codec import Key, dumps, loads
from agentflow.graph.file import MARK, File
from agentflow.inbox import reading, sites
from agentflow.inbox.uploader import Uploader

ABSENT: Any = object()
"""The key has no value; or, from `clean`, the field was not touched."""

_MOST_CHOICES, _ONE_LINE = 200, 80


def tidy(text: str) -> str:
    """Undoes what a browser, or a paste, does to text that nobody changed."""
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\x00", "\ufffd").strip().lstrip("\ufeff").strip()


class ValueField(forms.Field):
    """Cleans to a typed value, or to ABSENT if it says what it said when the page was drawn."""

    def __init__(self, request: HttpRequest, key: Key, plain: Any) -> None:
        self.key, self.is_secret, self._blank = key, key.is_secret, ABSENT
        schema, self.is_nullable = _unwrapped(key)
        self._read: Callable[[str], Any] = str
        self._identity: Callable[[Any], Any] = Decimal if schema.get("type") == "decimal" else dumps
        self._hint = ""
        self._held: dict[str, File] = {}
        self._uploads: dict[str, File] = {}
        self.is_readable = not key.has_refs
        """Whether the field itself tells a person what the value is."""
        self._shown = value = None if plain is ABSENT else plain
        try:
            widget, text = self._choose(request, schema, value)
        except (ValueError, TypeError, ArithmeticError):  # the stored value no longer fits the key's type
            widget, text = self._json(value)
        hint = schema.get("description") or self._hint
        super().__init__(required=False, label=words.label(key.name), widget=widget, initial=text, help_text=hint)

    def clean(self, value: Any) -> Any:
        if value is None or (text := tidy(value)) == tidy(self.initial):
            return ABSENT
        if self.widget.attrs.get("step") and f"{text}:00" == self.initial:  # a picker drops the seconds
            return ABSENT
        if not text and not self.is_nullable and self._blank is ABSENT:
            raise ValidationError(_("This cannot be left empty."))
        plain = self._read(text) if text else None if self.is_nullable else self._blank
        if self._says_the_same(plain):
            return ABSENT
        return self._parsed(plain, self._held)

    def _parsed(self, plain: Any, held: dict[str, File]) -> Any:
        try:
            return self.key.parse(plain, held, self._uploads, self._shown)
        except InvalidState as error:
            raise ValidationError(plainly(str(error), self.key.name)) from None

    def _says_the_same(self, plain: Any) -> bool:
        """A person retypes 750.00 as 750."""
        if not self.initial or plain is None:
            return False
        try:
            return bool(self._identity(self._read(tidy(self.initial))) == self._identity(plain))
        except ValidationError:
            return False

    def _choose(self, request: HttpRequest, schema: dict[str, Any], value: Any) -> tuple[forms.Widget, str]:
        kind, shape = schema.get("type"), schema.get("format")
        text = "" if value is None else str(value)
        if "x-model" in schema:
            return self._reference(request, schema["x-model"], text), text
        if kind == "boolean":
            return self._select({"true": _("Yes"), "false": _("No")}, [True, False], value)
        if options := schema.get("enum", [schema["const"]] if "const" in schema else []):
            return self._select({str(option): self._worded(option) for option in options}, options, value)
        if kind in ("integer", "number", "decimal"):
            field = {"integer": forms.IntegerField, "number": forms.FloatField, "decimal": forms.DecimalField}[kind]
            present = Decimal(text) if text else None
            self._read = _through(field(), present)
            return reading.NumberBox(), "" if present is None else numerals.editable(present)
        if shape == "date-time":
            return self._moment(value)
        if shape in ("date", "time"):
            self._read = _through(forms.DateField() if shape == "date" else forms.TimeField())
            if shape == "time" and len(text) > len("00:00:00"):  # a zone or a fraction, which the picker would lose
                self._read = str
                return forms.TextInput({"class": "af-short"}), text
            return forms.TextInput({"type": shape, "class": "af-short", "step": "1"}), text
        if shape == "duration":
            self._read, self._hint = _through(forms.DurationField()), _("Days, then hours:minutes:seconds.")
            text = text and duration_string(TypeAdapter(timedelta).validate_python(value))
            return forms.TextInput({"class": "af-short"}), text
        if kind == "string" and isinstance(value, str | None):
            self._blank = ""
            is_line = shape or schema.get("maxLength", 10**9) <= 200 or 0 < len(text) <= _ONE_LINE
            return (forms.TextInput() if is_line and not {"\n", "\r"} & set(text) else _area(text)), text
        if kind == "array" and schema.get("items") == {"type": "string"} and _lines(_joined(value)) == (value or []):
            self._read, self._blank, self._hint = _lines, [], _("One on each line.")
            return _area(_joined(value)), _joined(value)
        return self._json(value)

    def _worded(self, option: Any) -> str:
        try:
            return words.choice(self.key.parse(option))
        except InvalidState:  # a validator refuses it, and will say why if it is chosen
            return words.choice(option)

    def _select(self, labels: dict[str, str], options: list[Any], value: Any) -> tuple[forms.Widget, str]:
        by_text = dict(zip(labels, options, strict=True))
        choice = forms.ChoiceField(choices=list(labels.items()))
        self._read = lambda text: by_text[choice.clean(text)]
        self._blank = by_text.get("", ABSENT)
        text = next((text for text, option in by_text.items() if option == value), "")
        blank = [("", "—")] if (self.is_nullable or not text) and "" not in labels else []
        return forms.Select(choices=[*blank, *labels.items()]), text

    def _reference(self, request: HttpRequest, label: str, text: str) -> forms.Widget:
        """Lists only the rows that the admin would list for this user, and never one's twin in another database."""
        model, site = apps.get_model(label), sites.site_for(request)
        # A ModelAdmin's own test may count on the site's, which the inbox's users and guests have not passed.
        is_admitted = site is not None and site.has_permission(request)
        row_admin = site.get_model_admin(model) if site and is_admitted and site.is_registered(model) else None
        is_elsewhere = any("db" in place for place in details.rows_in(details.gathered(self._shown)))
        if row_admin and not is_elsewhere and row_admin.has_view_or_change_permission(request):
            rows = row_admin.get_queryset(request)[: _MOST_CHOICES + 1]
            choices = {str(row.pk): str(row) for row in rows}
            if len(choices) <= _MOST_CHOICES and (not text or text in choices):
                return forms.Select(choices=[("", "—"), *choices.items()])
        self._hint = _("The ID of the %(model)s.") % {"model": model._meta.verbose_name}
        return forms.TextInput({"class": "af-short"})

    def _moment(self, value: Any) -> tuple[forms.Widget, str]:
        stored = None if value is None else datetime.fromisoformat(value)
        is_naive = stored is not None and timezone.is_naive(stored)

        def read(text: str) -> str:
            given: datetime = reading.as_shown(forms.DateTimeField()).clean(text)
            if is_naive:
                return given.replace(tzinfo=None).isoformat()
            return (given if timezone.is_aware(given) else timezone.make_aware(given)).isoformat()

        self._read, self._hint = read, "" if is_naive else timezone.get_current_timezone_name()
        reading.note_zone(self)
        local = stored if stored is None or is_naive else timezone.localtime(stored)
        text = local.replace(tzinfo=None).isoformat(timespec="seconds") if local else ""
        return forms.TextInput({"type": "datetime-local", "class": "af-short", "step": "1"}), text

    def _json(self, value: Any) -> tuple[forms.Widget, str]:
        self.is_readable = False
        text = "" if value is None else json.dumps(value, indent=2, ensure_ascii=False)
        self._read, self._blank, self._hint = partial(_from_json, before=text), ABSENT, _("Written as JSON.")
        return _area(text, {"class": "af-code", "spellcheck": "false"}), text


class FileValueField(ValueField):
    """For a key that holds files: one, a list of them, or some inside a value that is written as JSON."""

    def __init__(self, request: HttpRequest, key: Key, plain: Any) -> None:
        super().__init__(request, key, plain)
        schema = _unwrapped(key)[0]
        self._is_one, is_list = MARK in schema, MARK in schema.get("items", ())
        self._held = {} if plain is ABSENT else key.files(plain)
        self._plain = [] if plain is ABSENT else plain or []
        limit = _("At most %s for a file.") % filesizeformat(setting("MAX_FILE_BYTES"))
        if self._is_one or is_list:
            self.widget = Uploader(self._held if is_list or self.is_nullable else {}, None, many=is_list)
            replaces = _("A new file replaces the present one.") if self._is_one and self._held else ""
            self.help_text = " ".join(filter(None, (schema.get("description"), replaces, limit)))
        else:
            self.widget = Uploader({}, self.widget, many=True)
            naming = _('For a file that you choose here, write {"upload": "its name.pdf"}.')
            self.help_text = f"{self.help_text} {naming} {limit}"

    def clean(self, value: Any) -> Any:
        chosen = self.widget.receive(value)
        if self.widget.text_area:
            return self._with_json(value.text, chosen)
        if not (chosen or value.removed & self.widget.removable.keys()):
            return ABSENT
        added = [{"id": file._id} for file in chosen]
        if self._is_one:
            self.widget.chosen = chosen[-1:]
            plain: Any = added[-1] if added else None
        else:
            plain = [*(one for one in self._plain if one["id"] not in value.removed), *added]
        return self._parsed(plain, self._held | {file._id: file for file in chosen})

    def _with_json(self, text: str | None, chosen: list[File]) -> Any:
        self._uploads = {file.name: file for file in chosen}
        typed = super().clean(text)
        used: dict[str, File] = {}
        if typed is not ABSENT:
            self.key.encode(typed, None, used.update)
        if unused := [file.name for file in chosen if file._id not in used]:
            raise ValidationError(_("The text does not use “%s”. Name it there, or untick it.") % unused[0])
        return typed


def plainly(message: str, name: str) -> str:
    """Beside its own field, a message need not name the key."""
    return message.removeprefix(f"Invalid value for {name!r}: ")


def _holds_decimal(annotation: Any) -> bool:
    return annotation is Decimal or any(map(_holds_decimal, get_args(annotation)))


def _unwrapped(key: Key) -> tuple[dict[str, Any], bool]:
    """The schema of a value without its `| None`, and whether it had one."""
    whole = key.schema
    options = [one for one in whole.get("anyOf", [whole]) if one.get("type") != "null"]
    is_nullable = len(options) < len(whole.get("anyOf", [whole]))
    described = {"description": whole["description"]} if "description" in whole else {}
    if [one.get("type") for one in options] == ["number", "string"] and _holds_decimal(key.annotation):
        return {"type": "decimal", **described}, is_nullable
    if len(options) != 1:
        return described, is_nullable
    [schema] = options
    if "$ref" in schema:  # its description is a class's docstring, which is meant for programmers
        schema = {**whole["$defs"][schema["$ref"].rpartition("/")[2]], "description": ""}
    return schema | described, is_nullable


def _through(field: forms.Field, present: Any = None) -> Callable[[str], Any]:
    field = reading.as_shown(field, present)
    return lambda text: to_jsonable_python(field.clean(text))


def _from_json(text: str, before: str) -> Any:
    reading.check_json(text, before)
    try:
        return loads(text)
    except ValueError as error:
        raise ValidationError(_("This is not valid JSON: %s.") % error) from None


def _joined(items: Any) -> str:
    return "\n".join(items or ())


def _lines(text: str) -> list[str]:
    return [line.strip() for line in tidy(text).split("\n") if line.strip()]


def _area(text: str, attrs: dict[str, str] | None = None) -> forms.Textarea:
    rows = sum(1 + len(line) // 72 for line in text.split("\n"))
    return forms.Textarea({"rows": min(max(rows + 1, 3), 22), **(attrs or {})})
