"""Turns one key's typed values into plain JSON and back."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, Protocol

from django.db.models import Model
from django.utils.connection import ConnectionDoesNotExist
from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import SchemaSerializer, SchemaValidator, to_json

from agentflow.errors import InvalidState, _Misfit
from agentflow.graph import details, parts, schemas, secret
from agentflow.graph.annotations import CONFIG, Rows, Table, meant
from agentflow.graph.file import MARK, File
from agentflow.graph.plain import Details, dumps, loads


class Load(Protocol):
    """Fetches rows by primary key. It is passed in, so that this package makes no query of its own."""

    def __call__(
        self, model: type[Model], pks: Collection[Any], using: str | None = None, /
    ) -> Mapping[Any, Model]: ...


Keep = Callable[[Mapping[str, File]], object]
"""Takes charge of a value's files, by id."""

MAX_NESTING = 150  # pydantic's parser stops at 200, and a stored value sits a few levels down
_MOST_FAULTS_READ = 1000
_HUGE_EXPONENT = re.compile(rb'\dE[+-]\d{4,}"')


class Lenient(GenerateJsonSchema):
    """A type with no JSON Schema can still be stored: it is described as any value."""

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}


@dataclass(frozen=True)
class Key:
    """One state key. `annotation` is its type without the reducer."""

    name: str
    annotation: Any
    reducer: Callable[[Any, Any], Any] | None = None
    transient: bool = False
    is_secret: bool = False

    @cached_property
    def adapter(self) -> TypeAdapter[tuple[Any]]:
        # TypeAdapter refuses a config for models and dataclasses, but not for a tuple that holds one.
        return TypeAdapter(tuple[self.annotation], config=CONFIG)  # type: ignore[name-defined]

    @cached_property
    def _validator(self) -> SchemaValidator:
        return schemas.validator(self.adapter.core_schema, CONFIG)

    @cached_property
    def _serializer(self) -> SchemaSerializer:
        return schemas.serializer(self.adapter.core_schema, CONFIG)

    def encode(self, value: Any, load: Load | None, keep: Keep | None = None) -> Any:
        """The plain value for a typed one, which is sure to come back as it is. With `load`, each `Ref` must exist."""
        new, rows = Rows() if self.has_files else None, Rows()
        try:
            typed, text = self._written(value, new)
            back = self._validator.validate_json(text, context=rows, by_alias=True)
            lacking = details.between(typed[0], back[0], self._members)
        except ValidationError as error:
            raise self._invalid(self._explain(error)) from None
        except details.Changed as error:
            raise self._invalid(str(error)) from None
        except (ValueError, TypeError, RecursionError) as error:
            cause = type(error).__name__ if self.is_secret else str(error)[:200]
            raise self._invalid(f"it cannot be stored as JSON ({cause})") from None
        if secret.IN_JSON in text:
            raise self._invalid(f"it has a part named {secret.ENVELOPE!r}, which only encrypted values have")
        may_be_huge = self._holds_decimals and _HUGE_EXPONENT.search(text)  # or it is text, such as "7E-2024"
        if may_be_huge and _has_huge_decimal(self.adapter.dump_python(typed, warnings=False)):
            raise self._invalid("a decimal's exponent has more than three digits")  # printing it could fill the memory
        plain = loads(text)[0]
        if self.is_secret and plain == secret.MASK:
            raise self._invalid("that is the mask, not the value. To keep the value, leave the key out")
        if text.count(b"[") + text.count(b"{") > MAX_NESTING and _deeper_than(MAX_NESTING, plain):
            raise self._invalid(f"it is nested more than {MAX_NESTING} levels deep")
        if rows.wanted and load:
            details.restored(back[0], lacking)
            self._fetch(rows, load)
        if new and rows.files:
            self._keep({id: new.files.get(id, file) for id, file in rows.files.items()}, keep)
        return details.attached(plain, typed[0], lacking) if lacking else plain

    def _written(self, value: Any, new: Rows | None) -> tuple[tuple[Any], bytes]:
        """Lazy text is looked for only after a failure, unless a union could take it for a list of letters."""
        value = parts.spoken(value) if self._takes_any_iterable else value
        try:
            typed = self._validator.validate_python((value,))
            return typed, self._serializer.to_json(typed, round_trip=True, by_alias=True, warnings=False, context=new)
        except (ValueError, TypeError):
            with suppress(RecursionError):
                if (spoken := parts.spoken(value)) is not value:
                    return self._written(spoken, new)
            raise

    def decode(self, plain: Any, load: Load | None) -> Any:
        """A new typed value. Without `load`, each `Ref` is an instance that holds only its key."""
        text, rows = to_json([plain], inf_nan_mode="constants"), Rows()
        if secret.IN_JSON in text:
            plain = secret.opened(self.name, plain)
            text = to_json([plain], inf_nan_mode="constants")
        try:
            value = self._validator.validate_json(text, context=rows, by_alias=True)[0]
        except ValidationError as error:
            message = f"The stored value of {self.name!r} does not fit its type: {self._explain(error)}."
            raise _Misfit(message, self.name) from None
        if found := details.gathered(plain):
            value = details.restored(value, found)
        if rows.wanted and load:
            self._fetch(rows, load)
            value = self._validator.validate_json(text, context=rows, by_alias=True)[0]
            return details.restored(value, found) if found else value
        return value

    def files(self, plain: Any) -> dict[str, File]:
        """The files in a stored value, by id. What merely looks like one, in a part of another type, is none."""
        rows = Rows()
        if self.has_files:
            with suppress(ValidationError):
                self._validator.validate_json(dumps([plain]), context=rows, by_alias=True)
        return rows.files

    def parse(
        self,
        plain: Any,
        held: Mapping[str, File] | None = None,
        uploads: Mapping[str, File] | None = None,
        shown: Any = None,
    ) -> Any:
        """A typed value from JSON that came from outside, ready to be given to a verb.

        It can name no file but those `held`, by id, and the `uploads`, by name. JSON has no details, so what it
        leaves as it was in the stored value `shown` keeps that one's.
        """
        try:
            text = dumps([plain])
        except ValueError:  # a lone surrogate, or too deep: the slower way writes it, and validation says which
            text = json.dumps([plain])
        try:
            context = Rows(offered={"upload": uploads or {}, "id": held or {}}) if self.has_files else None
            value = self._validator.validate_json(text, context=context, by_alias=True)[0]
        except ValidationError as error:
            raise self._invalid(self._explain(error)) from None
        with suppress(_Misfit):
            if found := self._details(shown):
                return details.restored(value, details.inherited(self.decode(shown, None), found, value))
        return value

    def is_same(self, old: Any, new: Any) -> bool:
        """Whether two plain values mean the same, and have the same details too."""
        return self.is_unchanged(old, new) and self._details(old) == self._details(new)

    def is_unchanged(self, old: Any, new: Any) -> bool:
        """Whether two plain values mean the same, as 6000 and 6000.00 do."""
        if self.has_refs and details.rows_in(self._details(old)) != details.rows_in(self._details(new)):
            return False
        if dumps(old) == dumps(new):
            return True
        try:
            before, after = self.decode(old, None), self.decode(new, None)
        except _Misfit:
            return False
        return type(before) is type(after) and bool(before == after)

    @cached_property
    def schema(self) -> dict[str, Any]:
        wrapped = self.adapter.json_schema(schema_generator=Lenient)
        return {**wrapped["prefixItems"][0], **({"$defs": wrapped["$defs"]} if "$defs" in wrapped else {})}

    @cached_property
    def has_refs(self) -> bool:
        return '"x-model' in json.dumps(self.schema, default=str)

    @cached_property
    def has_files(self) -> bool:
        return f"{MARK!r}: True" in repr(self.adapter.core_schema)

    @cached_property
    def _holds_decimals(self) -> bool:
        return "'decimal'" in repr(self.adapter.core_schema)

    @cached_property
    def _members(self) -> set[str]:
        return schemas.members(self.adapter.core_schema)

    @cached_property
    def _takes_any_iterable(self) -> bool:
        return "str" in self._members and not self._members.isdisjoint(("list", "tuple", "set", "frozenset"))

    def _details(self, plain: Any) -> Details:
        try:
            return details.gathered(secret.opened(self.name, plain))
        except _Misfit:
            return {}

    def _fetch(self, rows: Rows, load: Load) -> None:
        places, wanted = [meant(one) for one in rows.wanted], defaultdict[Table, set[Any]](set)
        for table, pk in places:
            wanted[table].add(pk)
        loaded = {}
        for (model, database), pks in wanted.items():
            try:
                loaded[model, database] = found = load(model, pks, database) if database else load(model, pks)
            except ConnectionDoesNotExist:
                message = f"{self.name!r} holds a row of the database {database!r}, which is not in DATABASES."
                raise _Misfit(message, self.name) from None
            if missing := pks - found.keys():
                pk = secret.MASK if self.is_secret else missing.pop()
                raise self._invalid(f"{model._meta.label} {pk} does not exist")
        by_key: dict[Any, list[Model]] = {}
        for one, (table, pk) in zip(reversed(rows.wanted), reversed(places), strict=True):
            by_key.setdefault((type(one), one.pk), []).append(loaded[table][pk])
        rows.found = by_key

    def _keep(self, files: dict[str, File], keep: Keep | None) -> None:
        if keep is None and not all(file._id for file in files.values()):
            raise self._invalid("a new file cannot be stored here. Return it from a step, under a state key")
        try:
            if keep:
                keep(files)
        except InvalidState as error:
            raise self._invalid(str(error).rstrip(".")) from None

    def _explain(self, error: ValidationError) -> str:
        if self.is_secret and error.error_count() <= _MOST_FAULTS_READ:
            return secret.explain(error, schemas.field_names(self.adapter.core_schema))
        return _explain(error)

    def _invalid(self, why: str) -> InvalidState:
        return InvalidState(f"Invalid value for {self.name!r}: {why}.", self.name)


def _explain(error: ValidationError) -> str:
    """Says where and why, but never the value itself, which may be private."""
    if error.error_count() > _MOST_FAULTS_READ:  # pydantic describes all of them or none, at 500 bytes each
        return f"{error.error_count():,} of its parts are unknown or of the wrong type"
    reasons = []
    for found in error.errors(include_input=False, include_url=False)[:3]:
        where = ".".join(str(part)[:50] for part in found["loc"][1:])
        why = found["msg"].removeprefix("Value error, ").rstrip(".")
        reasons.append(f"{where}: {why}" if where else why)
    return "; ".join(reasons)


def _has_huge_decimal(value: Any) -> bool:
    if isinstance(value, Decimal):
        return abs(value.adjusted()) > 999
    parts = value.items() if isinstance(value, Mapping) else value
    return isinstance(parts, Collection) and not isinstance(parts, str | bytes) and any(map(_has_huge_decimal, parts))


def _deeper_than(limit: int, plain: Any) -> bool:
    if not isinstance(plain, list | dict):
        return False
    parts = plain.values() if isinstance(plain, dict) else plain
    return limit == 0 or any(_deeper_than(limit - 1, part) for part in parts)
