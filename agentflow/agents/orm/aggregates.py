"""Compiles aggregates. Related rows are totalled in a subquery for each source row, so that none counts twice."""

from collections.abc import Sequence
from typing import Any

from django.db import models
from django.db.models import Case, Func, Q, Subquery, Value, When
from django.db.models.functions import Cast, Coalesce, NullIf, Round

from agentflow.agents.orm.conditions import compile_condition
from agentflow.agents.orm.query import Aggregate, InvalidQuery
from agentflow.agents.orm.sources import Hop, Path, Scope
from agentflow.agents.orm.values import COMPARABLE, NUMBERS, ORDERED, Field, kind_of

AVERAGE_PLACES = 6

_KINDS = {"sum": NUMBERS, "avg": NUMBERS, "min": ORDERED, "max": ORDERED, "count_distinct": COMPARABLE}
_OVER_SOURCE_ROWS = {"SUM": models.Sum, "MIN": models.Min, "MAX": models.Max}


def value_of(path: Path) -> Any:
    """The path's value, seen from the rows at its last to-many hop. Null where a related row is hidden."""
    value = Value(1) if path.column is None else path.column
    for hop in reversed(path.to_one):
        value = Subquery(hop.rows.values(agentflow_value=value)[:1], output_field=path.field)
    return value


def compile_aggregate(aggregate: Aggregate, scope: Scope, *, one_row_a_group: bool) -> Path:
    """The aggregate as a column of the grouped rows."""
    if aggregate.field is None:
        path = Path(aggregate.name, (), None, models.IntegerField())
    else:
        path = scope.resolve(aggregate.field)
    _check(aggregate, path, one_row_a_group)
    value = value_of(path)
    if aggregate.where:
        value = Case(When(_narrowing(aggregate, scope, path), then=value), output_field=path.field)

    field: Field = models.BigIntegerField()
    column: Any
    match aggregate.function:
        case "count":
            column = _count(value, path.to_many)
        case "count_distinct":
            column = models.Count(value, distinct=True)
        case "min" | "max":
            field = path.field
            column = _fold(aggregate.function.upper(), value, path.to_many, field)
        case "sum":
            column, field = _sum(value, path)
        case "avg":
            field = models.DecimalField(max_digits=100, decimal_places=AVERAGE_PLACES)
            total = Cast(_sum(value, path)[0], models.FloatField())
            mean = total / Cast(NullIf(_count(value, path.to_many), 0), models.FloatField())
            column = Round(mean, AVERAGE_PLACES, output_field=field)
    return Path(aggregate.name, (), models.ExpressionWrapper(column, output_field=field), field)


def _check(aggregate: Aggregate, path: Path, one_row_a_group: bool) -> None:
    function, kind = aggregate.function, kind_of(path.field)
    if function != "count" and path.column is None:
        raise InvalidQuery(f"`{function}` needs a `field` that holds a value. Rows and relations can only be counted.")
    if function != "count" and kind not in _KINDS[function]:
        raise InvalidQuery(f"`{function}` does not apply to `{path.name}`, which is of type {kind}.")
    if function == "count_distinct" and path.to_many:
        raise InvalidQuery(f"`count_distinct` cannot reach `{path.name}`. Query the source that holds that field.")
    repeating = [hop for hop in path.hops[1 if one_row_a_group else 0 :] if hop.shared]
    if function in ("count", "sum", "avg") and repeating:
        raise InvalidQuery(
            f"The {function} of `{path.name}` would be inflated, since several rows share one "
            f"`{repeating[0].name}`. Query the source that holds that field, or group by this source's id."
        )


def _narrowing(aggregate: Aggregate, scope: Scope, path: Path) -> Q:
    """An aggregate's own `where`, which applies to the rows that it adds up."""
    assert aggregate.where is not None
    prefix = "".join(f"{hop.name}__" for hop in path.to_many)
    inner = path.to_many[-1].scope if path.to_many else scope

    def resolve(name: str, *, as_relation: bool = False) -> Path:
        if not name.startswith(prefix):
            raise InvalidQuery(f"In the `where` of `{aggregate.name}`, every field must start with `{prefix}`.")
        return inner.resolve(name.removeprefix(prefix), as_relation=as_relation)

    return compile_condition(aggregate.where, resolve)


def _fold(function: str, value: Any, hops: Sequence[Hop], field: Field) -> Any:
    for hop in reversed(hops):
        # A plain Func, since Django would add a GROUP BY for an Aggregate.
        folded = Func(value, function=function, output_field=field)
        value = Subquery(hop.rows.values(agentflow_value=folded), output_field=field)
    return _OVER_SOURCE_ROWS[function](value, output_field=field)


def _count(value: Any, hops: Sequence[Hop]) -> Any:
    one_each = Case(When(models.lookups.IsNull(value, False), then=1), default=0)
    return Coalesce(_fold("SUM", one_each, hops, models.BigIntegerField()), 0, output_field=models.BigIntegerField())


def _sum(value: Any, path: Path) -> tuple[Any, Field]:
    field: Field = models.FloatField() if kind_of(path.field) == "float" else models.BigIntegerField()
    places = getattr(path.field, "decimal_places", None)
    if kind_of(path.field) == "decimal":
        field = models.DecimalField(max_digits=100, decimal_places=places)
    total = Coalesce(_fold("SUM", value, path.to_many, field), 0, output_field=field)
    # SQLite adds decimals as floats, so 0.1 + 0.2 would not equal 0.3 in `having`.
    return (total if places is None else Round(total, places, output_field=field)), field
