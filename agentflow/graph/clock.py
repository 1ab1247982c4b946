"""Between Unix times, which the engine counts in, and the host's datetimes."""

import time
from datetime import UTC, datetime

from django.conf import settings


def moment(unix: float) -> datetime:
    """As `timezone.now()` would give it. A naive one says in `fold` which pass of a repeated hour it is in."""
    return datetime.fromtimestamp(unix, UTC if settings.USE_TZ else None)


def timestamp(given: datetime) -> float:
    """A naive time is in TIME_ZONE. Arithmetic drops `fold`, so while an hour repeats, its second pass is meant."""
    if given.utcoffset() is None and datetime.fromtimestamp(time.time()).fold:
        given = given.replace(fold=1)
    return given.timestamp()
