"""Tells the database's troubles, and the loss of a run, from a step's own errors."""

import traceback

from django.db import InterfaceError, OperationalError

_TIMEOUTS = ("55P03", "57014")  # lock_timeout and statement_timeout
_STALE_PLAN = "0A000"  # a migration changed a column under a prepared statement, which the rollback then drops


class Fenced(BaseException):
    """The run was cancelled or taken over, so its old owner may write nothing more."""


class Contended(BaseException):
    """The step needed something that another held, and is not at fault. By default, that is the run's lock."""

    def __str__(self) -> str:
        return super().__str__() or "another transaction held the run, so the step gave way"


def sqlstate(error: BaseException) -> str:
    return str(getattr(error.__cause__, "sqlstate", None) or getattr(error.__cause__, "pgcode", None) or "")


def is_contention(error: BaseException) -> bool:
    """Whether the work only lost to other transactions, and so should back off and try again."""
    if isinstance(error, Contended) or sqlstate(error).startswith("40"):
        return True
    if sqlstate(error) in (*_TIMEOUTS, _STALE_PLAN):
        return is_from_our_statement(error)
    name = getattr(error.__cause__, "sqlite_errorname", "") if isinstance(error, OperationalError) else ""
    return name.startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))


def is_lock_wait(error: BaseException) -> bool:
    """Whether a statement gave up waiting, and could succeed on the same connection."""
    return sqlstate(error) in _TIMEOUTS or getattr(error.__cause__, "sqlite_errorname", "") == "SQLITE_BUSY"


def is_from_our_statement(error: BaseException) -> bool:
    """A timeout of the step's own query is the step's error, like any other."""
    caller = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("django.db."):
            break
        caller = caller if module == "contextlib" else module
    return caller.startswith(("agentflow.engine.", "agentflow.models."))


def is_crash(error: BaseException) -> bool:
    """Whether the connection was lost, or could not be made."""
    if isinstance(error, InterfaceError) or sqlstate(error).startswith(("08", "57P", "25P03", "53300")):
        return True
    if not isinstance(error, OperationalError) or error.__cause__ is None:
        return False
    return not sqlstate(error) and not hasattr(error.__cause__, "sqlite_errorname")
