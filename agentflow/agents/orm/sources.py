"""What a query may read: the listed fields of the listed rows.

Every name in a query is resolved through a `Scope`, and every row is reached through `Catalog.rows`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any, cast

from django.core.exceptions import EmptyResultSet, FieldDoesNotExist
from django.db import models
from django.db.models import ExpressionWrapper, F, ForeignObjectRel, Func, OuterRef, QuerySet, Subquery, lookups
from django.db.models.manager import BaseManager

from agentflow.agents.orm.query import InvalidQuery
from agentflow.agents.orm.values import Field, choices_of, kind_of
from agentflow.errors import InvalidGraph, NotAllowed

MAX_RELATIONS = 3
MAX_CHOICES_SHOWN = 50

Rows = QuerySet[Any, Any]


@dataclass(frozen=True)
class Source:
    """Rows that a retriever may read, and which of their fields. `queryset` may be a function of the user."""

    queryset: Rows | BaseManager[Any] | Callable[[Any], Rows]
    fields: Sequence[str]
    description: str = ""

    def __post_init__(self) -> None:
        if isinstance(self.fields, str) or not self.fields:
            raise InvalidGraph(f'A Source needs a list of field names, like ["id", "total"], not {self.fields!r}.')
        if isinstance(self.queryset, QuerySet | BaseManager):
            _check_fields(self.queryset.all(), self.fields)
        elif isinstance(self.queryset, type) or not callable(self.queryset):
            raise InvalidGraph("A Source takes a queryset, like Order.objects.all(), or a function of the user.")

    def _rows_for(self, user: Any) -> Rows:
        if isinstance(self.queryset, QuerySet | BaseManager):
            return self.queryset.all()
        if user is None or not user.is_authenticated:
            raise NotAllowed("This retriever's rows depend on the user. Pass user= to retrieve(), or by= to start().")
        rows = self.queryset(user)
        if not isinstance(rows, QuerySet | BaseManager):
            raise InvalidGraph(f"A Source's function must return a queryset, not {type(rows).__name__}.")
        _check_fields(rows.all(), self.fields)
        return rows.all()


def _field(model: type[models.Model], name: str) -> Any:
    return model._meta.pk if name == "pk" else model._meta.get_field(name)


def _is_relation(field: Any, name: str) -> bool:
    """`customer_id` is only a number: listing it opens no way to the customer."""
    return bool(field.is_relation) and name == field.name


def _is_known_empty(rows: Rows) -> bool:
    try:
        rows.query.clone().get_compiler(rows.db).as_sql()
    except EmptyResultSet:
        return True
    return False


def _check_fields(rows: Rows, paths: Sequence[str]) -> None:
    for path in paths:
        if path in rows.query.annotations:
            if rows.query.is_sliced or rows.query.annotations[path].contains_over_clause:
                raise InvalidGraph(f"Source field {path!r}: an annotation cannot be a window, or on a sliced queryset.")
            continue
        model: Any = rows.model
        for name in path.split("__"):
            if model is None:
                raise InvalidGraph(f"Source field {path!r} goes on past a field that is not a relation.")
            try:
                field = _field(model, name)
            except FieldDoesNotExist:
                near = get_close_matches(name, [field.name for field in model._meta.get_fields()], 1)
                hint = f" Did you mean {near[0]!r}?" if near else ""
                raise InvalidGraph(f"Source field {path!r}: {model.__name__} has no field {name!r}.{hint}") from None
            forward = field.field if isinstance(field, ForeignObjectRel) else field
            if field.is_relation and not isinstance(forward, models.ForeignKey | models.ManyToManyField):
                raise InvalidGraph(f"Source field {path!r}: generic and multi-column relations cannot be queried.")
            model = field.related_model if _is_relation(field, name) else None


class _Unindexed(Func):
    """Keeps SQLite from finding related rows by trying every visible key for each outer row, which is quadratic."""

    template = "%(expressions)s"

    def as_sqlite(self, compiler: Any, connection: Any, **extra: Any) -> Any:
        return self.as_sql(compiler, connection, template="+%(expressions)s")


@dataclass(frozen=True)
class Hop:
    """One relation followed."""

    name: str
    rows: Rows  # the visible rows at the far end that belong to the enclosing query's row
    scope: "Scope"
    many: bool  # one row here has several there
    shared: bool  # several rows here have the same one there


@dataclass(frozen=True)
class Path:
    name: str
    hops: tuple[Hop, ...]
    column: Any  # an expression on the last hop's rows, or None when the path ends at a relation
    field: Field

    @property
    def to_many(self) -> tuple[Hop, ...]:
        """The hops up to and including the last one that reaches several rows."""
        return self.hops[: max((index + 1 for index, hop in enumerate(self.hops) if hop.many), default=0)]

    @property
    def to_one(self) -> tuple[Hop, ...]:
        return self.hops[len(self.to_many) :]


@dataclass(frozen=True)
class Scope:
    """The readable rows and field paths of one model, at one place in a query."""

    catalog: "Catalog"
    model: type[models.Model]
    paths: tuple[str, ...]
    depth: int = 0

    def resolve(self, path: str, *, as_relation: bool = False) -> Path:
        *relations, last = path.split("__")
        scope, hops = self, []
        for name in relations:
            hops.append(scope._follow(name))
            scope = hops[-1].scope
        if as_relation or (scope._opens(last) and not scope._has_column(last)):
            return Path(path, (*hops, scope._follow(last)), None, models.IntegerField())
        if last not in scope.paths:
            raise scope._unknown("field", last)
        return Path(path, tuple(hops), *scope._column(last))

    def columns(self) -> list[str]:
        """The listed paths that give one value a row."""
        resolved = [self.resolve(path) for path in self.paths]
        return [path.name for path in resolved if path.column is not None and not path.to_many]

    def describe(self) -> Iterator[str]:
        for name in self.paths:
            path = self.resolve(name)
            notes = [kind_of(path.field) if path.column is not None else "relation"]
            if choices := choices_of(path.field)[:MAX_CHOICES_SHOWN]:
                notes.append(f"one of {', '.join(map(str, choices))}")
            if path.to_many:
                notes.append("many a row")
            if self._opens(name) and (target := self.catalog.name_of(_field(self.model, name).related_model)):
                notes.append(f"{name}__FIELD reads the fields of source {target}")
            yield f"{name} ({'; '.join(notes)})"

    def _annotation(self, name: str) -> Any:
        rows = self.catalog.listed_rows(self.model)
        return None if rows is None else rows.query.annotations.get(name)

    def _opens(self, name: str) -> bool:
        """Whether `name` is a relation that the listed paths let a query follow."""
        if "__" in name or self._annotation(name) is not None:
            return False
        listed = any(path == name or path.startswith(f"{name}__") for path in self.paths)
        return listed and _is_relation(_field(self.model, name), name)

    def _has_column(self, name: str) -> bool:
        return isinstance(_field(self.model, name), models.ForeignKey)

    def _column(self, name: str) -> tuple[Any, Field]:
        rows = self.catalog.listed_rows(self.model)
        if rows is not None and name in rows.query.annotations:
            field = rows.query.annotations[name].output_field
            return Subquery(rows.filter(pk=OuterRef("pk")).order_by().values(name)[:1], output_field=field), field
        field = _field(self.model, name)
        column = F(field.attname)
        while field.is_relation:
            field = field.target_field
        if isinstance(field, models.GeneratedField):
            field = cast(Field, field.output_field)
        return ExpressionWrapper(column, output_field=field), field

    def _follow(self, name: str) -> Hop:
        if not self._opens(name):
            raise self._unknown("relation", name)
        if self.depth >= MAX_RELATIONS:
            raise InvalidQuery(f"A query may follow at most {MAX_RELATIONS} relations in a row.")
        relation = _field(self.model, name)
        paths = [path.removeprefix(f"{name}__") for path in self.paths if path.startswith(f"{name}__")]
        if name in self.paths:
            paths += self.catalog.listed_fields(relation.related_model)
        return Hop(
            name,
            self._related_rows(relation),
            Scope(self.catalog, relation.related_model, tuple(dict.fromkeys(paths)), self.depth + 1),
            many=relation.one_to_many or relation.many_to_many,
            shared=relation.many_to_one or relation.many_to_many,
        )

    def _related_rows(self, relation: Any) -> Rows:
        reverse = isinstance(relation, ForeignObjectRel)
        field = relation.field if reverse else relation
        rows = self.catalog.rows(relation.related_model, many=relation.one_to_many or relation.many_to_many)
        if relation.many_to_many:
            # Through the link table, which may be a source itself, and which may link one pair twice.
            through = field.remote_field.through
            ends = [through._meta.get_field(name) for name in (field.m2m_field_name(), field.m2m_reverse_field_name())]
            near, far = reversed(ends) if reverse else ends
            links = self.catalog.rows(through).filter(**{near.attname: OuterRef(OuterRef(near.target_field.attname))})
            return rows.filter(**{f"{far.target_field.attname}__in": links.values(far.attname)})
        here, there = (field.target_field, field) if reverse else (field, field.target_field)
        return rows.filter(**{there.attname: OuterRef(here.attname)})

    def _unknown(self, what: str, name: str) -> InvalidQuery:
        # Hidden and absent fields get the same words, so that errors reveal nothing of the schema.
        return InvalidQuery(f"There is no {what} `{name}` here. The fields are: {', '.join(self.paths) or 'none'}.")


class Catalog:
    """The sources as one user sees them."""

    def __init__(self, sources: Sequence[Source], user: Any) -> None:
        self._by_table: dict[Any, tuple[Source, Rows]] = {}
        for source in sources:
            rows = source._rows_for(user)
            if self.listed_rows(rows.model) is not None:
                raise InvalidGraph(
                    f"Two sources read {rows.model.__name__}, so a relation to it would be ambiguous. Combine them."
                )
            self._by_table[rows.model._meta.concrete_model] = (source, rows)
        names = [table._meta.model_name for table in self._by_table]
        self._tables: Mapping[str, Any] = {
            name if names.count(name) == 1 else table._meta.label_lower: table
            for name, table in zip(names, self._by_table, strict=True)
        }

    def scope(self, name: str) -> Scope:
        if name.lower() not in self._tables:
            raise InvalidQuery(f"There is no source `{name}`. The sources are: {', '.join(self._tables)}.")
        source, rows = self._by_table[self._tables[name.lower()]]
        return Scope(self, rows.model, tuple(source.fields))

    def name_of(self, model: type[models.Model]) -> str | None:
        return next((name for name, table in self._tables.items() if table is model._meta.concrete_model), None)

    def listed_rows(self, model: type[models.Model]) -> Rows | None:
        entry = self._by_table.get(model._meta.concrete_model)
        return entry[1] if entry else None

    def listed_fields(self, model: type[models.Model]) -> Sequence[str]:
        entry = self._by_table.get(model._meta.concrete_model)
        return entry[0].fields if entry else ()

    def database(self, scope: Scope) -> str:
        return self._by_table[scope.model._meta.concrete_model][1].db

    def rows(self, model: type[models.Model], *, related: bool = True, many: bool = False) -> Rows:
        """Each visible row of `model` exactly once, whatever joins, ordering or slice its queryset has."""
        listed = self.listed_rows(model)
        if listed is None:  # Reached by a listed path alone: it shows what `row.relation` would.
            listed = (model._default_manager if many else model._base_manager).all()
        keys = listed.values("pk")
        rows: Rows = QuerySet(model).order_by()
        # Django turns a subquery that it knows to be empty into a bare NULL, which PostgreSQL cannot add up.
        if _is_known_empty(keys):
            return rows.filter(pk__isnull=True)
        return rows.filter(lookups.In(_Unindexed("pk"), keys.query)) if related else rows.filter(pk__in=keys)

    def describe(self) -> str:
        lines = []
        for name, table in self._tables.items():
            lines.append(f"Source {name}. {self._by_table[table][0].description}".rstrip())
            lines += (f"- {line}" for line in self.scope(name).describe())
        return "\n".join(lines)
