"""Keeps the bytes of `File` values for as long as a run holds them.

Bytes are written in the transaction that adds their hold, after it has taken the file's lock: a shared advisory one on
PostgreSQL, and the write lock on SQLite. So bytes that have no hold, seen under that lock, belong to nobody. No row
can list them, since it would be rolled back too. They are found by listing the storage.
"""

from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any
from uuid import UUID

from django.db import transaction

from agentflow.engine import db
from agentflow.errors import InvalidState
from agentflow.graph.codec import dumps
from agentflow.graph.file import ID, File, folder_of, path_of, site, storage
from agentflow.graph.plan import Plan
from agentflow.graph.registry import GRAPHS
from agentflow.models.base import alias
from agentflow.models.file_hold import FileHold

_BATCH = 500


def hold(root: UUID, files: Mapping[str, File]) -> None:
    """Makes a top-level run a holder of these files, by id, and stores the new ones."""
    held = _held(files, root=root)
    if not (wanted := [id for id in files if id not in held]):
        return
    with db.writing():
        if db.is_postgres():
            db.query("SELECT pg_advisory_xact_lock_shared(key) FROM unnest(%s::bigint[]) AS key", [_locks(wanted)])
        FileHold.objects.bulk_create([FileHold(root_id=root, file=id, name=files[id].name) for id in wanted], _BATCH)
        for id in wanted:
            file = files[id]
            if file._id and storage().exists(path_of(id)):
                continue
            if file._copy is None:
                raise InvalidState(f"The file {file.name!r} has been deleted, since no run held it any longer.")
            file._write(id)


def forget(roots: Collection[UUID]) -> None:
    """Ends these top-level runs' holds. Bytes that no other run holds go when the caller's transaction commits."""
    if ids := let_go(roots):
        transaction.on_commit(partial(delete_unheld, ids), using=alias())


def let_go(roots: Collection[UUID]) -> list[str]:
    """Only ends the holds. Returns the files' ids."""
    holds = FileHold.objects.filter(root__in=roots)
    if ids := sorted(set(holds.values_list("file", flat=True))):
        holds.delete()
    return ids


def delete_leftovers() -> None:
    """Deletes the bytes that a rollback or a crash left. A site that has no files may have no storage to list."""
    if not (any(_has_files(graph._plan) for graph in GRAPHS.values()) or FileHold.objects.exists()):
        return
    own = site()
    try:
        _, names = storage().listdir(folder_of(own))
    except FileNotFoundError:
        return
    delete_unheld([own + name for name in names if ID.fullmatch(own + name)])


def without_ids(plain: Any, files: Iterable[str]) -> Any:
    """Something that is the same for a value whose files were uploaded again."""
    if not files:
        return plain
    ids = set(files)
    return ID.sub(lambda found: "" if found[0] in ids else found[0], dumps(plain))


def delete_unheld(ids: list[str]) -> list[str]:
    """Returns those that it had to leave, since their lock was taken."""
    held, left = _held(ids), []
    for id in ids:
        if id not in held:
            with db.writing():
                if not _is_free(id):
                    left.append(id)
                elif not _held([id]):
                    storage().delete(path_of(id))
    return left


def _is_free(id: str) -> bool:
    return not db.is_postgres() or bool(db.query("SELECT pg_try_advisory_xact_lock(%s)", _locks([id]))[0][0])


def _locks(ids: Iterable[str]) -> list[int]:
    """Files share 4,096 locks, since the server has room for only so many."""
    return sorted({db.lock_key("", "file", id[-3:]) for id in ids})


def _held(ids: Iterable[str], **where: Any) -> set[str]:
    ids, found = list(ids), set[str]()
    for start in range(0, len(ids), _BATCH):
        holds = FileHold.objects.filter(file__in=ids[start : start + _BATCH], **where)
        found.update(holds.values_list("file", flat=True))
    return found


def _has_files(plan: Plan) -> bool:
    subgraphs = (node.action for node in plan.nodes.values() if node.kind == "subgraph")
    return plan.codec.has_files or any(map(_has_files, subgraphs))
