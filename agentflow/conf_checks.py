"""System checks for the values of the setting AGENTFLOW."""

import math
from collections.abc import Callable, Iterator, Mapping
from importlib.util import find_spec
from urllib.parse import urlsplit

from django.conf import settings
from django.core import checks
from django.utils.module_loading import import_string

from agentflow.conf import DEFAULTS
from agentflow.errors import _suggest

MAKE_A_KEY = "Make a key with cryptography.fernet.Fernet.generate_key()."


def check_settings(given: object) -> Iterator[checks.CheckMessage]:
    if not isinstance(given, Mapping):
        yield checks.Error(
            f"AGENTFLOW is a {type(given).__name__}.", hint="Make it a dict, or remove it.", id="agentflow.E009"
        )
        return
    for key, value in given.items():
        if key not in DEFAULTS:
            yield checks.Error(
                f"AGENTFLOW has the unknown key {key!r}.",
                hint=_suggest(str(key).upper(), DEFAULTS),
                id="agentflow.E008",
            )
        elif key == "KEYS":
            yield from _check_keys(value)
        elif not (value is None and DEFAULTS[key] is None) and (hint := _ADVISERS[key](value)):
            yield checks.Error(f"AGENTFLOW[{key!r}] cannot be {value!r}.", hint=hint, id="agentflow.E009")


def _check_keys(keys: object) -> Iterator[checks.CheckMessage]:
    """Its messages reach logs, so they never quote the value."""

    def fault(what: str, hint: str = MAKE_A_KEY) -> checks.Error:
        return checks.Error(f"AGENTFLOW['KEYS']{what}.", hint=hint, id="agentflow.E010")

    if not isinstance(keys, list | tuple):
        yield fault(f" is a {type(keys).__name__}, not a list", f"Give a list of keys, newest first. {MAKE_A_KEY}")
    elif keys and not find_spec("cryptography"):
        yield fault(" needs the package cryptography", "Install django-agentflow[secrets].")
    elif keys:
        from cryptography.fernet import Fernet

        for index, key in enumerate(keys):
            try:
                Fernet(key)
            except (TypeError, ValueError):
                yield fault(f"[{index}] is not a Fernet key, which is 32 bytes in URL-safe base64")


def _advise_on_count(value: object) -> str | None:
    return None if type(value) is int and value > 0 else "Give a whole number, 1 or more."


def _advise_on_seconds(value: object) -> str | None:
    is_valid = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf
    return None if is_valid else "Give a number of seconds above 0."


def _advise_on_filter(value: object) -> str | None:
    return _unless_a_function(value, "Give the dotted path of a function that takes a user and a queryset of runs.")


def _advise_on_notifiers(value: object) -> str | None:
    hint = "Give a list of dotted paths, each of a function that takes a notice."
    if not isinstance(value, list | tuple):
        return hint
    return next(filter(None, (_unless_a_function(path, hint) for path in value)), None)


def _advise_on_storage(value: object) -> str | None:
    is_known = isinstance(value, str) and value in settings.STORAGES
    return None if is_known else f"Give an alias in STORAGES: {', '.join(settings.STORAGES)}."


def _unless_a_function(path: object, hint: str) -> str | None:
    try:
        return None if isinstance(path, str) and callable(import_string(path)) else hint
    except ImportError as error:
        return f"{hint} Importing it failed: {error}"


def _advise_on_url(value: object) -> str | None:
    hint = "Give the site's address, such as 'https://example.com'."
    try:
        url = urlsplit(value) if isinstance(value, str) and value.split() == [value] else None
    except ValueError:
        return hint
    return None if url and url.scheme in ("http", "https") and url.hostname and not url.query + url.fragment else hint


def _advise_on_model(value: object) -> str | None:
    # Asking pydantic-ai would add seconds of importing to every command.
    is_model = bool(value.strip()) if isinstance(value, str) else hasattr(value, "request")
    return None if is_model else "Give a pydantic-ai model, or its 'provider:name' string."


# Each returns a hint for a bad value, and None for a good one.
_ADVISERS: dict[str, Callable[[object], str | None]] = {
    "CONCURRENCY": _advise_on_count,
    "LEASE": _advise_on_seconds,
    "MAX_CRASHES": _advise_on_count,
    "MAX_STATE_BYTES": _advise_on_count,
    "MAX_EMITTED_BYTES": _advise_on_count,
    "MAX_BRANCHES": _advise_on_count,
    "MAX_MESSAGES": _advise_on_count,
    "MAX_DEPTH": _advise_on_count,
    "MAX_FILE_BYTES": _advise_on_count,
    "STORAGE": _advise_on_storage,
    "NOTIFY": _advise_on_notifiers,
    "VISIBLE_RUNS": _advise_on_filter,
    "BASE_URL": _advise_on_url,
    "MODEL": _advise_on_model,
}
