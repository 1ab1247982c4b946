"""A reviewer who has no account."""

import re
from dataclasses import dataclass

from django.core.exceptions import ValidationError
from django.core.validators import validate_email
from django.utils.translation import gettext as _

from agentflow.errors import InvalidState

LONGEST_ADDRESS = 254
_AROUND = " \t\r\n\u00a0\u200b\ufeff"
_NAMED = re.compile(r"[^<>@\r\n]*<([^<>]*)>")
# Mail programs read a quoted or an encoded address in different ways, so its link might reach someone else.
_AMBIGUOUS = re.compile(r'["\s]|=\?')


@dataclass(frozen=True)
class Guest:
    """An assignee who is mailed a signed link to one review. The address is kept bare, and in lower case."""

    email: str

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "email", _address(self.email))
        except ValidationError:
            message = _("%s is not an email address. Give one address, such as ann@example.com.")
            raise InvalidState(message % f"{self.email!r:.100}", "email") from None

    def __str__(self) -> str:
        return self.email

    def get_username(self) -> str:
        return self.email


def _address(given: object) -> str:
    text = given.strip(_AROUND) if isinstance(given, str) and len(given) <= 4 * LONGEST_ADDRESS else ""
    if named := _NAMED.fullmatch(text):
        text = named[1].strip(_AROUND)
    text = text.lower().removeprefix("mailto:")
    validate_email(text if len(text) <= LONGEST_ADDRESS and text.isprintable() and not _AMBIGUOUS.search(text) else "")
    return text
