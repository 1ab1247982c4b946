"""The host's own foreign keys to our tables."""

from collections.abc import Collection, Iterator
from typing import Any
from uuid import UUID

from django.db import models, router

from agentflow.models.base import alias

Tables = Collection[tuple[Any, str]]
"""Our models, each with its path to the top-level run."""


def referred_to(tables: Tables, roots: Collection[UUID]) -> set[UUID]:
    """Those of these runs whose deletion would break or delete a row of the host's."""
    found: set[UUID] = set()
    for key, rows, path in _referring(tables, roots):
        is_loose = key.remote_field.on_delete is models.DO_NOTHING and not key.db_constraint
        if not (is_loose or key.remote_field.on_delete is models.SET_NULL):
            found.update(rows.order_by().values_list(path, flat=True).distinct())
    return found


def clear(tables: Tables, roots: Collection[UUID]) -> None:
    """Does what `SET_NULL` asks, for a deletion that does not go through Django's collector."""
    for key, rows, _ in _referring(tables, roots):
        if key.remote_field.on_delete is models.SET_NULL:
            rows.update(**{key.name: None})


def _referring(tables: Tables, roots: Collection[UUID]) -> Iterator[tuple[Any, Any, str]]:
    for model, root in tables:
        for back in model._meta.get_fields(include_hidden=True):
            if isinstance(back, models.ManyToOneRel):
                theirs, path = back.field.model, f"{back.field.name}__{root}"
                if theirs._meta.app_label != model._meta.app_label and router.db_for_write(theirs) == alias():
                    yield back.field, theirs._base_manager.using(alias()).filter(**{f"{path}__in": roots}), path
