"""On SQLite one step's write lock would hold up everyone's renewals, so they touch files instead."""

import time
from contextlib import suppress
from pathlib import Path

from agentflow.conf import setting
from agentflow.engine import db


def beat(name: str) -> None:
    path = _file(name)
    path.parent.mkdir(exist_ok=True)
    path.touch()


def stop(name: str) -> None:
    _file(name).unlink(missing_ok=True)


def alive_until(name: str) -> float | None:
    with suppress(FileNotFoundError):
        until: float = _file(name).stat().st_mtime + setting("LEASE")
        if until > time.time():
            return until
        stop(name)
    return None


def _file(name: str) -> Path:
    return Path(f"{db.connection().settings_dict['NAME']}-leases") / name
