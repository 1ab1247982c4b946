"""What all the tables share."""

import os
import time
from collections.abc import Collection, Mapping
from typing import Any, TypeVar
from uuid import UUID

from django.apps import apps
from django.db import models, router

from agentflow.graph import secret
from agentflow.graph.registry import find_plan

M = TypeVar("M", bound=models.Model)

LINK: dict[str, Any] = {"on_delete": models.DO_NOTHING, "db_constraint": False}
"""Between our own tables. A constraint would cost each step a lookup, and a shared lock on the busiest rows."""


def alias() -> str:
    """The database that holds our tables."""
    return router.db_for_write(apps.get_registered_model("agentflow", "run"))


def new_id() -> UUID:
    """A version 7 UUID. It rises with time, so new rows land together at the end of each index."""
    milliseconds, nanoseconds = divmod(time.time_ns(), 10**6)
    ordered = milliseconds << 16 | 0x7000 | nanoseconds * 4096 // 10**6
    return UUID(int=ordered << 64 | 1 << 63 | int.from_bytes(os.urandom(8)) >> 2)


class Primary(models.Manager[M]):
    """Never reads a replica, whose lag would show a settled question as open."""

    def get_queryset(self) -> models.QuerySet[M]:
        return super().get_queryset().using(self._db or alias())


def load_rows(model: type[models.Model], pks: Collection[Any], using: str | None = None) -> Mapping[Any, models.Model]:
    """Fetches the rows behind `Ref`s."""
    return model._base_manager.using(using or router.db_for_write(model)).in_bulk(list(pks))


def typed(run: Any, values: dict[str, Any]) -> dict[str, Any]:
    """Some of a run's values, typed if its graph is registered. It raises for a secret that it cannot open."""
    plan = find_plan(run.graph, run.scope)
    values = {name: secret.opened(name, plain) for name, plain in values.items()}
    return plan.codec.typed(values, load_rows) if plan else values
