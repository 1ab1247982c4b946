"""The SQL on a step's path, which the ORM would make about twice as slow."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from math import ceil
from typing import Any

from django.db import connections, models, transaction
from django.db.backends.base.base import BaseDatabaseWrapper

from agentflow.conf import setting
from agentflow.engine.db import prepared
from agentflow.graph.codec import dumps
from agentflow.models import Run
from agentflow.models.base import alias

Statement = tuple[str, list[Any]]
_ROWS_PER_INSERT = 200


def connection() -> BaseDatabaseWrapper:
    return connections[alias()]


def is_postgres() -> bool:
    return connection().vendor == "postgresql"


def clean(text: object, limit: int = 100_000) -> str:
    """Text that any column accepts: PostgreSQL refuses NUL, and both drivers refuse lone surrogates."""
    return str(text)[:limit].replace("\x00", "\\x00").encode(errors="backslashreplace").decode()


def lock_key(*parts: str) -> int:
    digest = hashlib.blake2b("\x00".join(("agentflow", *parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


@contextmanager
def writing() -> Iterator[None]:
    """A transaction that, on SQLite, holds the write lock from the start, whatever the host's transaction_mode."""
    current = connection()
    with transaction.atomic(using=current.alias):
        if current.vendor == "sqlite":
            execute_all([("UPDATE agentflow_structure SET content = '' WHERE 0", [])])
        yield


@contextmanager
def briefly() -> Iterator[None]:
    """`writing`, for rows that all workers need. If this process freezes, the server takes them back."""
    is_own = not connection().in_atomic_block
    with writing():
        if is_own and is_postgres():
            patience = str(ceil(setting("LEASE") * 1000))
            query("SELECT set_config('idle_in_transaction_session_timeout', %s, true)", [patience])
        yield


def query(sql: str, params: Any, current: BaseDatabaseWrapper | None = None) -> list[tuple[Any, ...]]:
    with prepared.cursor(current or connection()) as cursor:
        cursor.execute(sql, params)
        return list(cursor.fetchall()) if _has_rows(cursor.cursor) else []


def _has_rows(raw: Any) -> bool:
    """psycopg builds an object for each column of a `description`."""
    return bool(raw.pgresult.nfields if hasattr(raw, "pgresult") else raw.description)


def execute_all(statements: list[Statement]) -> None:
    """Runs writes that touch different rows, in one round trip where that is possible."""
    current = connection()
    if current.vendor == "postgresql" and 1 < len(statements) <= 8:
        parts = ", ".join(f"w{number} AS ({sql})" for number, (sql, _) in enumerate(statements[1:]))
        ordered = [*statements[1:], statements[0]]
        statements = [(f"WITH {parts} {statements[0][0]}", [value for _, params in ordered for value in params])]
    with prepared.cursor(current) as cursor:
        for sql, params in statements:
            cursor.execute(sql, params)


class Table:
    """Builds statements for one model on one kind of database."""

    def __init__(self, model: type[models.Model], current: BaseDatabaseWrapper) -> None:
        self.model, self.name, self._alias = model, model._meta.db_table, current.alias
        fields = model._meta.concrete_fields
        self.attnames = [field.attname for field in fields]
        self.columns = ", ".join(f'"{name}"' for name in self.attnames)
        self._insertable = [field.attname for field in fields if not isinstance(field, models.AutoField)]
        self._inserted = quoted(self._insertable)
        self._insert = f"INSERT INTO {self.name} ({self._inserted}) "
        self._is_postgres = current.vendor == "postgresql"
        self._to_db = {field.attname: adapt for field in fields if (adapt := _adapter(field, current))}
        self._from_db = []
        for index, field in enumerate(fields):
            column = field.get_col(self.name)
            for convert in [*current.ops.get_db_converters(column), *column.get_db_converters(current)]:
                self._from_db.append((index, convert, column))

    def param(self, name: str, value: Any) -> Any:
        return self._to_db[name](value) if value is not None and name in self._to_db else value

    def prepared(self, values: dict[str, Any]) -> dict[str, Any]:
        """Converts the values to the database's types, in place."""
        for name, adapt in self._to_db.items():
            if values.get(name) is not None:
                values[name] = adapt(values[name])
        return values

    def params(self, values: Mapping[str, Any]) -> list[Any]:
        return list(self.prepared(dict(values)).values())

    def inserts(self, rows: Sequence[Mapping[str, Any]]) -> Iterator[Statement]:
        names = self._insertable
        for start in range(0, len(rows), _ROWS_PER_INSERT):
            batch = [
                self.prepared({name: row[name] for name in names}) for row in rows[start : start + _ROWS_PER_INSERT]
            ]
            if self._is_postgres:  # one parameter, since the driver takes far longer over thousands
                yield (
                    self._insert + f"SELECT {self._inserted} FROM json_populate_recordset(NULL::{self.name}, %s)",
                    [dumps(batch)],
                )
            else:
                marks = ", ".join([f"({', '.join(['%s'] * len(names))})"] * len(batch))
                yield f"{self._insert}VALUES {marks}", [value for row in batch for value in row.values()]

    def update(self, pk: Any, values: Mapping[str, Any]) -> Statement:
        return f"UPDATE {self.name} SET {assignments(values)} WHERE id = %s", self.params({**values, "id": pk})

    def instance(self, row: Sequence[Any], current: BaseDatabaseWrapper) -> Any:
        values = list(row)
        for index, convert, column in self._from_db:
            values[index] = convert(values[index], column, current)
        return self.model.from_db(self._alias, self.attnames, values)


def _adapter(field: Any, current: BaseDatabaseWrapper) -> Callable[[Any], Any] | None:
    target = field.target_field if field.is_relation else field
    if target.model._meta.app_label == "agentflow":
        if current.vendor == "postgresql":
            return None
        if isinstance(target, models.UUIDField):
            return lambda value: value.hex
        if not isinstance(target, models.DateTimeField | models.DecimalField):
            return None
    return lambda value: field.get_db_prep_save(value, current)


def quoted(names: Any) -> str:
    return ", ".join([f'"{name}"' for name in names])


def assignments(names: Any) -> str:
    return ", ".join([f'"{name}" = %s' for name in names])


@cache
def _table(model: type[models.Model], name: str) -> Table:
    return Table(model, connections[name])


def table(model: type[models.Model]) -> Table:
    return _table(model, alias())


def fetch_runs(sql: str, params: Sequence[Any]) -> list[Run]:
    """Runs a statement in which `{columns}` stands for all of a run's."""
    runs, current = table(Run), connection()
    return [runs.instance(row, current) for row in query(sql.replace("{columns}", runs.columns), params, current)]
