"""Makes Django's `delete()` of runs take all that belongs to them. No constraint ties our tables, so none cascades."""

from typing import Any

from django.db import models
from django.dispatch import Signal

from agentflow.models.base import M, Primary

Deleted = tuple[int, dict[str, int]]

requested = Signal()
"""Its one receiver is the engine's, which knows the locks and the files, and which models cannot import."""


class _Runs(models.QuerySet[M]):
    def delete(self) -> Deleted:
        deleted: Any = requested.send(self.model, runs=self)[0][1]
        self._result_cache = None
        return sum(deleted.values()), deleted


class RunManager(Primary[M]):
    _queryset_class = _Runs
