"""Turns a query into a queryset, and its results into rows."""

from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Context, Decimal
from typing import Any

from django.db import models
from django.db.models import F
from django.db.models.functions import Trunc

from agentflow.agents.orm.aggregates import compile_aggregate, value_of
from agentflow.agents.orm.conditions import compile_condition, conjuncts, first_to_many, relations_compared
from agentflow.agents.orm.query import InvalidQuery, Period, Query
from agentflow.agents.orm.sources import Catalog, Path, Rows, Scope
from agentflow.agents.orm.values import COMPARABLE, DATES, Field, kind_of


@dataclass(frozen=True)
class Plan:
    rows: Rows
    columns: list[Path]
    is_total: bool = False  # aggregates with no grouping, which `rows` does not hold yet

    def fetch(self, limit: int) -> list[dict[str, Any]]:
        found = [self.rows.aggregate(**_aliased(self.columns))] if self.is_total else self.rows[:limit]
        named = list(zip(_aliased(self.columns), self.columns, strict=True))
        return [{column.name: _tidy(row[alias], column.field) for alias, column in named} for row in found]


def compile_query(query: Query, catalog: Catalog) -> Plan:
    scope = catalog.scope(query.source)
    rows = catalog.rows(scope.model, related=False).using(catalog.database(scope))
    if query.where:
        rows = rows.filter(compile_condition(query.where, scope.resolve))
    if query.having and not (query.group_by and query.aggregates):
        raise InvalidQuery("`having` needs `group_by` and `aggregates`. To narrow rows, use `where`.")
    if query.group_by or query.aggregates:
        return _summary(query, scope, rows)
    return _listing(query, scope, rows)


def _listing(query: Query, scope: Scope, rows: Rows) -> Plan:
    columns = [_column(scope, name) for name in query.select or scope.columns() or scope.paths]
    order = [_sorted(_column(scope, name.removeprefix("-")), name) for name in query.order_by]
    return Plan(rows.values(**_aliased(columns)).order_by(*order, "pk"), columns)


def _summary(query: Query, scope: Scope, rows: Rows) -> Plan:
    groups = [_group(scope, group) for group in query.group_by]
    one_row_a_group = any(isinstance(group, str) and _identifies_a_row(scope, group) for group in query.group_by)
    totals = [compile_aggregate(total, scope, one_row_a_group=one_row_a_group) for total in query.aggregates]
    _refuse_loose_filter(query, scope)

    columns = [*groups, *totals]
    aliases = dict(zip((column.name for column in columns), _aliased(columns), strict=True))
    if len(aliases) < len(columns):
        raise InvalidQuery("Two columns have the same name. Give each aggregate a name of its own.")
    if any(name not in aliases for name in query.select):
        raise InvalidQuery("With `group_by` or `aggregates`, leave `select` out: those are the columns.")
    by_alias = {column.name: Path(column.name, (), F(aliases[column.name]), column.field) for column in columns}
    order = [_sorted(_named(name.removeprefix("-"), by_alias.values()), name) for name in query.order_by]
    if not groups:
        return Plan(rows, totals, is_total=True)

    rows = rows.values(**_aliased(groups))
    rows = rows.annotate(**_aliased(totals, start=len(groups))) if totals else rows.distinct()
    if query.having:

        def resolve(name: str, *, as_relation: bool = False) -> Path:
            return _named(name, () if as_relation else totals)

        rows = rows.filter(compile_condition(query.having, resolve))
    ties = [_sorted(by_alias[group.name], group.name) for group in groups]
    return Plan(rows.order_by(*order, *ties), columns)


def _refuse_loose_filter(query: Query, scope: Scope) -> None:
    """A filter on `items__sku` picks whole orders, so a sum of `items__quantity` would take in their other items."""
    for total in query.aggregates:
        path = scope.resolve(total.field) if total.field else None
        if not (path and path.to_many):
            continue
        relation, repeated = first_to_many(path), conjuncts(total.where)
        loose = (part for part in conjuncts(query.where) if part not in repeated)
        if any(relation in relations_compared(part, scope.resolve) for part in loose):
            raise InvalidQuery(
                f"`{total.name}` would cover all `{relation}` of the matching rows, not only the matching "
                f"`{relation}`. Move that condition into the aggregate's own `where`, or write it with `any` "
                "if you mean all of them."
            )


def _column(scope: Scope, name: str) -> Path:
    path = scope.resolve(name)
    if path.to_many or path.column is None:
        raise InvalidQuery(f"`{name}` is not one value a row. Aggregate it, or query the source that holds it.")
    return Path(name, (), value_of(path), path.field)


def _group(scope: Scope, group: str | Period) -> Path:
    path = _column(scope, group if isinstance(group, str) else group.field)
    kind = kind_of(path.field)
    if isinstance(group, str):
        if kind not in COMPARABLE:
            raise InvalidQuery(f"Rows cannot be grouped by `{group}`.")
        return path
    if kind not in ({"datetime"} if group.by == "hour" else DATES):
        raise InvalidQuery(f"`{group.field}` is of type {kind}, so it cannot be grouped by {group.by}.")
    field: Field = models.DateTimeField() if group.by == "hour" else models.DateField()
    return Path(f"{group.field}__{group.by}", (), Trunc(path.column, group.by, output_field=field), field)


def _identifies_a_row(scope: Scope, name: str) -> bool:
    unique = [field for field in scope.model._meta.concrete_fields if field.unique and not field.null]
    return name == "pk" or any(name in (field.name, field.attname) for field in unique)


def _named(name: str, columns: Iterable[Path]) -> Path:
    by_name = {column.name: column for column in columns}
    if name not in by_name:
        raise InvalidQuery(f"`{name}` cannot be used here. Use one of: {', '.join(by_name) or 'the aggregates'}.")
    return by_name[name]


def _sorted(path: Path, name: str) -> Any:
    if kind_of(path.field) not in COMPARABLE:
        raise InvalidQuery(f"Rows cannot be ordered by `{path.name}`.")
    return models.OrderBy(path.column, descending=name.startswith("-"), nulls_last=True)


def _aliased(columns: list[Path], start: int = 0) -> dict[str, Any]:
    """The names that a model chose stay out of the SQL."""
    return {f"agentflow_{index}": column.column for index, column in enumerate(columns, start)}


def _tidy(value: Any, field: Field) -> Any:
    """Gives a computed decimal its field's places, which SQLite drops."""
    places = getattr(field, "decimal_places", None)
    if isinstance(value, Decimal) and value.is_finite() and places is not None:
        return value.quantize(Decimal(1).scaleb(-places), context=Context(prec=1000))
    return value
