"""Compiles conditions. Relations become EXISTS subqueries, so a filter never multiplies rows."""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from operator import and_, or_
from typing import Any

from django.db import models
from django.db.models import Case, Exists, Q, When, lookups
from django.db.models.functions import TruncDate

from agentflow.agents.orm.query import And, Comparison, Condition, InvalidQuery, Not, Or, Some
from agentflow.agents.orm.sources import Hop, Path
from agentflow.agents.orm.values import COMPARABLE, ORDERED, choices_of, is_day, kind_of, read_value

MAX_NESTING = 6

# Called as `resolve(name)` or `resolve(name, as_relation=True)`.
Resolve = Callable[..., Path]

_OPERATORS: dict[str, tuple[Any, frozenset[str]]] = {
    "eq": (lookups.Exact, COMPARABLE),
    "ne": (lookups.Exact, COMPARABLE),
    "in": (lookups.Exact, COMPARABLE),
    "lt": (lookups.LessThan, ORDERED),
    "lte": (lookups.LessThanOrEqual, ORDERED),
    "gt": (lookups.GreaterThan, ORDERED),
    "gte": (lookups.GreaterThanOrEqual, ORDERED),
    "contains": (lookups.IContains, frozenset({"text"})),
    "starts_with": (lookups.IStartsWith, frozenset({"text"})),
    "ends_with": (lookups.IEndsWith, frozenset({"text"})),
}


def compile_condition(condition: Condition, resolve: Resolve, depth: int = 1) -> Q:
    if depth > MAX_NESTING:
        raise InvalidQuery(f"Conditions may be nested at most {MAX_NESTING} deep.")
    match condition:
        case And():
            _refuse_ambiguous_rows(condition, resolve)
            return reduce(and_, (compile_condition(part, resolve, depth + 1) for part in condition.conditions))
        case Or():
            return reduce(or_, (compile_condition(part, resolve, depth + 1) for part in condition.conditions))
        case Not():
            return _negate(compile_condition(condition.condition, resolve, depth + 1))
        case Some():
            hops = resolve(condition.relation, as_relation=True).hops
            inner = compile_condition(condition.where, hops[-1].scope.resolve, depth + 1) if condition.where else Q()
            return _through(hops, inner)
        case Comparison():
            return _comparison(condition, resolve(condition.field))


def relations_compared(condition: Condition, resolve: Resolve) -> Iterator[str]:
    """The first to-many relation of each comparison that asks for some related row without saying `any`."""
    match condition:
        case And() | Or():
            for part in condition.conditions:
                yield from relations_compared(part, resolve)
        case Comparison():
            path = resolve(condition.field)
            if path.column is not None and path.to_many:
                yield first_to_many(path)


def conjuncts(condition: Condition | None) -> list[Condition]:
    """The conditions that must all hold."""
    if isinstance(condition, And):
        return [inner for part in condition.conditions for inner in conjuncts(part)]
    return [condition] if condition else []


def first_to_many(path: Path) -> str:
    length = next(index for index, hop in enumerate(path.hops, 1) if hop.many)
    return "__".join(hop.name for hop in path.hops[:length])


def _refuse_ambiguous_rows(condition: And, resolve: Resolve) -> None:
    seen: set[str] = set()
    for part in condition.conditions:
        relations = set(relations_compared(part, resolve))
        for name in relations & seen:
            raise InvalidQuery(
                f"Two conditions on `{name}` could mean one row or two. Write "
                f'{{"any": "{name}", "where": ...}} once for the same row, or twice for any two rows.'
            )
        seen |= relations


def _negate(condition: Q) -> Q:
    # SQL's NOT drops the rows where the condition is unknown: "not in Paris" would lose those with no city.
    return Q(Case(When(condition, then=False), default=True, output_field=models.BooleanField()))


def _through(hops: Sequence[Hop], condition: Q) -> Q:
    for hop in reversed(hops):
        condition = Q(Exists(hop.rows.filter(condition)))
    return condition


def _comparison(comparison: Comparison, path: Path) -> Q:
    if comparison.op == "is_null":
        if not isinstance(comparison.value, bool):
            raise InvalidQuery("`is_null` takes true or false.")
        if path.column is None:
            exists = _through(path.hops, Q())
            return _negate(exists) if comparison.value else exists
        test, negated = Q(lookups.IsNull(path.column, False)), comparison.value
    elif path.column is None:
        raise InvalidQuery(f"`{path.name}` is a relation. Compare one of its fields, or use `any`.")
    else:
        test, negated = _test(comparison, path), comparison.op == "ne"
    test = _through(path.to_one, test)
    return _through(path.to_many, _negate(test) if negated else test)


def _test(comparison: Comparison, path: Path) -> Q:
    lookup, kinds = _OPERATORS[comparison.op]
    kind = kind_of(path.field)
    if kind not in kinds:
        raise InvalidQuery(f"`{comparison.op}` does not apply to `{path.name}`, which is of type {kind}.")
    if isinstance(comparison.value, list) != (comparison.op == "in") or comparison.value == []:
        raise InvalidQuery("`in` takes a list of at least one value, and every other operator takes one value.")
    given = comparison.value if isinstance(comparison.value, list) else [comparison.value]

    column, field = path.column, path.field
    if kind == "datetime" and any(map(is_day, given)):  # "Up to 31 March" includes that day's afternoon.
        column, field = TruncDate(column), models.DateField()
    values = [read_value(path.name, field, value) for value in given]
    choices = choices_of(field)
    if choices and lookup is lookups.Exact and any(value not in [*choices, ""] for value in values):
        raise InvalidQuery(f"`{path.name}` is one of: {', '.join(map(str, choices))}.")
    return Q(lookups.In(column, values) if comparison.op == "in" else lookup(column, values[0]))
