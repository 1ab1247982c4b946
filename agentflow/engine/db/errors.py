"""Tells the database's troubles, and the loss of a run, from a step's own errors."""

from django.db import InterfaceError, OperationalError


def sqlstate(error: BaseException) -> str:
    return str(getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None) or "")


def is_crash(error: BaseException) -> bool:
    """Whether the database, and not the step, is at fault: a deadlock, a lost connection or a locked file."""
    if isinstance(error, InterfaceError) or sqlstate(error).startswith(("40", "08", "57P", "25P03", "53300")):
        return True
    if not isinstance(error, OperationalError) or error.__cause__ is None:
        return False
    if name := getattr(error.__cause__, "sqlite_errorname", None):
        return bool(name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")))
    return not sqlstate(error)


class Fenced(BaseException):
    """The run was cancelled or taken over, so its old owner may write nothing more."""


class Contended(BaseException):
    """Someone held the run's lock, and may have been waiting for one of the step's, so the step gave way."""

    def __str__(self) -> str:
        return "another transaction held the run, so the step gave way"
