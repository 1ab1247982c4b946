"""Wraps every data key with the first of KEYS. No checkpoint changes, and no run is locked."""

from collections import Counter
from collections.abc import Iterator
from uuid import UUID

from django.db.models import QuerySet

from agentflow.conf import setting
from agentflow.engine import db
from agentflow.models import keyring
from agentflow.models.data_key import DataKey

BATCH = 500


def rekey() -> Iterator[Counter[str]]:
    """Yields, as each batch commits, how many of its keys were "changed", "current" or "unreadable"."""
    keyring.master()
    last = UUID(int=0)
    while ids := list(DataKey.objects.filter(pk__gt=last).order_by("pk").values_list("pk", flat=True)[:BATCH]):
        last = ids[-1]
        # Waiting for one row while holding others could deadlock with a prune or an erasure.
        done = _rewrap(DataKey.objects.filter(pk__in=ids).select_for_update(skip_locked=True))
        for pk in set(ids) - done.keys():
            done |= _rewrap(DataKey.objects.filter(pk=pk).select_for_update())
        yield Counter(done.values())


def _rewrap(rows: QuerySet[DataKey]) -> dict[UUID, str]:
    from cryptography.fernet import Fernet, InvalidToken

    first, every, table = Fernet(setting("KEYS")[0]), keyring.master(), db.table(DataKey)
    outcomes, updates = {}, []
    with db.writing():
        for pk, wrapped in rows.values_list("pk", "wrapped"):
            try:
                first.decrypt(wrapped.encode())
                outcomes[pk] = "current"
            except InvalidToken:
                try:
                    updates.append([every.rotate(wrapped.encode()).decode(), table.param("id", pk)])
                    outcomes[pk] = "changed"
                except InvalidToken:
                    outcomes[pk] = "unreadable"
        with db.connection().cursor() as cursor:
            cursor.executemany(f"UPDATE {table.name} SET wrapped = %s WHERE id = %s", updates)
    return outcomes
