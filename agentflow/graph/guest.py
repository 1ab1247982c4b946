"""A reviewer who has no account."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Guest:
    """An assignee who is mailed a signed link to one review."""

    email: str
