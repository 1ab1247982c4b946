"""Ties a top-level run to the host's rows that it is about."""

from collections.abc import Iterable, Sequence

from django.db.models import Model
from django.utils.text import Truncator, capfirst

from agentflow.engine import db
from agentflow.engine.tree.transaction import Tree
from agentflow.errors import InvalidState
from agentflow.models import Run
from agentflow.models.subject import Subject, row_key

_MOST_GIVEN, _MOST_NAMED, _LONGEST_NAME = 10_000, 3, 80


def checked(about: object) -> list[Model]:
    """One row, or any number of them."""
    rows = []
    for row in about if isinstance(about, Iterable) and not isinstance(about, Model) else [about]:
        if not isinstance(row, Model) or row.pk is None:
            raise InvalidState("about takes saved model instances, such as about=[order].", "about")
        rows.append(row)
        if len(rows) > _MOST_GIVEN:
            raise InvalidState(f"about takes at most {_MOST_GIVEN:,} rows. Name the row that groups them.", "about")
    return rows


def attach(tree: Tree, rows: Sequence[Model]) -> None:
    distinct = {row_key(row): row for row in rows}
    names = [_name(row) for row in list(distinct.values())[:_MOST_NAMED]]
    tree.set(tree.root, about=", ".join(names + ["…"] * (len(distinct) > _MOST_NAMED)))
    _insert(tree, distinct)


def inherit(tree: Tree, source: Run) -> None:
    if source.about:
        tree.set(tree.root, about=source.about)
        _insert(tree, Subject.objects.filter(root=source.pk).values_list("row", flat=True))


def _insert(tree: Tree, keys: Iterable[str]) -> None:
    for key in keys:
        tree.insert(Subject, {"root_id": tree.root.pk, "row": key})


def _name(row: Model) -> str:
    try:
        name = " ".join(str(row).split())
    except Exception:  # a run never needed its rows to print, and must not fail to start for that
        name = ""
    return db.clean(Truncator(name).chars(_LONGEST_NAME) or f"{capfirst(row._meta.verbose_name)} {row.pk}")
