"""What an error says of an outside call: whether to try again, how soon, and whether the call may have acted.

Clients are known by name, so that none is imported.
"""

import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC
from email.utils import parsedate_to_datetime
from json import JSONDecodeError
from traceback import walk_tb
from typing import Any

_LONGEST_RETRY_AFTER = 86400
_CLIENTS = (
    "aiohttp.",
    "botocore.",
    "http.client.",
    "httpx.",
    "httpx2.",
    "requests.",
    "stripe.",
    "urllib.error.",
    "urllib.request.",
    "urllib3.",
)
# A class, of any package unless one is named.
_TRANSIENT = {
    "APIConnectionError",
    "ConnectionError",
    "NetworkError",
    "RemoteProtocolError",
    "SMTPServerDisconnected",
    "Timeout",
    "TimeoutError",
    "TimeoutException",
    "gaierror",
    "aiohttp.ClientConnectionError",
    "aiohttp.ClientPayloadError",
    "aiohttp.HttpProcessingError",
    "botocore.HTTPClientError",
    "botocore.IncompleteReadError",
    "http.BadStatusLine",
    "http.IncompleteRead",
    "requests.ChunkedEncodingError",
    "requests.RetryError",
    "ssl.SSLEOFError",
    "urllib3.ProtocolError",
}
# What botocore itself retries, though most come as HTTP 400.
_TRANSIENT_AWS_CODES = {
    "BandwidthLimitExceeded",
    "EC2ThrottledException",
    "LimitExceededException",
    "PriorRequestNotComplete",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "RequestThrottled",
    "RequestThrottledException",
    "RequestTimeout",
    "RequestTimeoutException",
    "SlowDown",
    "ThrottledException",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
    "TransactionInProgressException",
}
# Exact classes, since aiohttp's error for a bad redirect is a kind of InvalidURL.
_NEVER_SENT = {"InvalidURL", "InvalidUrlClientError", "MissingSchema", "NoCredentialsError", "ParamValidationError"}
_MISREADINGS = (JSONDecodeError, LookupError, TypeError, AttributeError, ArithmeticError)
"""Nobody refuses with these. They are what code raises when a reply is not as it expected."""


def is_transient(error: BaseException) -> bool:
    """Whether the same call may succeed later. The outermost error that can tell decides."""
    verdicts = (_verdict(link) for link in _chain(error))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def retry_after(error: BaseException) -> float:
    """The wait that a server asked for, in seconds."""
    return min(max(_wait(link) for link in _chain(error)), _LONGEST_RETRY_AFTER)


def may_have_acted(error: BaseException) -> bool:
    """Whether it tells of an outside call that was not definitely refused. False for an error that tells of no call."""
    return any(_is_in_doubt(link) for link in _chain(error, handled=True))


def _chain(error: BaseException, *, handled: bool = False) -> Iterator[BaseException]:
    """The error, then what it wraps. `handled` adds the errors that it merely followed."""
    links, seen = [error], {id(error)}
    for link in links:
        yield link
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for inner in (link.__cause__, getattr(link, "reason", None), *members, link.__context__ if handled else None):
            if isinstance(inner, BaseException) and id(inner) not in seen:
                seen.add(id(inner))
                links.append(inner)


def _verdict(error: Any) -> bool | None:
    kinds, status = _kinds(error), _status(error)
    if "stripe.StripeError" in kinds:
        advice = _header(error, "stripe-should-retry")
        if advice in ("true", "false"):
            return bool(advice == "true")
        if status == 409 or "stripe.RateLimitError" in kinds:  # A 409 says that a request with its key is in flight.
            return True
    if _aws(error, "Error").get("Code") in _TRANSIENT_AWS_CODES:
        return True
    if status:
        return status in (408, 429) or 500 <= status < 600
    is_unreachable = "urllib.URLError" in kinds and isinstance(error.reason, OSError)
    return True if is_unreachable or kinds & _TRANSIENT else None


def _is_in_doubt(error: Any) -> bool:
    if _verdict(error):
        return True
    if status := _status(error):
        # A conflict, or a key that was used before, suggests that another request did the work.
        is_repeat = status == 409 or "Idempoten" in f"{type(error).__name__} {_aws(error, 'Error').get('Code')}"
        return status in (408, 429) or not 400 <= status < 500 or is_repeat or _follows_a_write(error)
    if type(error).__name__ in _NEVER_SENT:
        return False
    # Clients let others' errors through as they read a reply, and urllib leaves parsing it to the caller.
    modules = [kind.__module__ for kind in type(error).__mro__]
    modules += [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    return isinstance(error, _MISREADINGS) or any(f"{module}.".startswith(_CLIENTS) for module in modules)


def _follows_a_write(error: Any) -> bool:
    """A POST that redirects to a missing receipt has still paid."""
    history = getattr(getattr(error, "response", error), "history", None)
    hops: Any = history if isinstance(history, list | tuple) else ()
    return any(getattr(hop, "request", hop).method not in ("GET", "HEAD") for hop in hops)


def _kinds(error: object) -> set[str]:
    names = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(error).__mro__)
    return {form for package, name in names for form in (name, f"{package}.{name}")}


def _aws(error: Any, part: str) -> Any:
    return error.response.get(part, {}) if "botocore.ClientError" in _kinds(error) else {}


def _status(error: Any) -> int | None:
    kinds = _kinds(error)
    if "stripe.StripeError" in kinds:
        status = error.http_status
    elif "urllib.HTTPError" in kinds:
        status = error.code
    elif "aiohttp.ClientResponseError" in kinds:
        # It makes up a 400 for a reply that it cannot parse.
        status = None if "aiohttp.HttpProcessingError" in _kinds(error.__cause__) else error.status
    else:
        status = (
            getattr(error, "status_code", None)
            or getattr(getattr(error, "response", None), "status_code", None)
            or _aws(error, "ResponseMetadata").get("HTTPStatusCode")
        )
    return status if isinstance(status, int) else None


def _header(error: Any, name: str) -> Any:
    headers: Any = (
        getattr(getattr(error, "response", None), "headers", None)
        or getattr(error, "headers", None)
        or _aws(error, "ResponseMetadata").get("HTTPHeaders")
        or getattr(error, "json_body", None)  # where stripe puts the headers of a reply that is not JSON
    )
    pairs = headers.items() if hasattr(headers, "items") else ()
    return next((value for key, value in pairs if str(key).lower() == name), None)


def _wait(error: Any) -> float:
    asked = str(getattr(error, "retry_after", None) or _header(error, "retry-after"))
    wait = 0.0
    with suppress(ValueError, OverflowError):
        date = parsedate_to_datetime(asked)
        wait = date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time()
    with suppress(ValueError):
        wait = float(asked)
    return wait if wait > 0 else 0.0
