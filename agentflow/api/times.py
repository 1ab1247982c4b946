"""Reads when to start a run, for the API and the command."""

from datetime import datetime, timedelta

from django.utils.dateparse import parse_duration


def from_iso(text: str) -> datetime | timedelta:
    """Raises ValueError. A bare date is refused, since its writer may not mean midnight."""
    text = text.strip()
    try:
        if ":" in text:
            return datetime.fromisoformat(text)
        if text.startswith("P") and text[-1] in "DHMS" and (duration := parse_duration(text)) is not None:
            return duration
    except (ValueError, OverflowError):
        pass
    raise ValueError("Give a time such as 2030-01-31T09:00:00Z, a duration such as PT2H, or a number of seconds.")
