"""The AGENTFLOW setting, read when it is needed."""

from typing import Any

from django.conf import settings

DEFAULTS: dict[str, Any] = {
    "CONCURRENCY": 8,
    "LEASE": 30,
    "MAX_CRASHES": 3,
    "MAX_STATE_BYTES": 16 * 1024 * 1024,
    "MAX_EMITTED_BYTES": 32 * 1024 * 1024,
    "MAX_BRANCHES": 10_000,
    "MAX_DEPTH": 20,
    "MAX_MESSAGES": 10_000,
    "MAX_FILE_BYTES": 50 * 1024 * 1024,
    "STORAGE": "default",
    "KEYS": (),
    "NOTIFY": (),
    "VISIBLE_RUNS": None,
    "BASE_URL": None,
    "MODEL": None,
}


def setting(name: str) -> Any:
    return getattr(settings, "AGENTFLOW", DEFAULTS).get(name, DEFAULTS[name])
