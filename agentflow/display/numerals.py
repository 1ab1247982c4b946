"""Reads a typed number as `words.number` shows it, in the reader's language, and never guesses.

Django's own reading depends on USE_THOUSAND_SEPARATOR, and drops a separator wherever it stands.
"""

import re
import unicodedata
from decimal import Decimal

from django.core.exceptions import ValidationError
from django.utils.formats import get_format, number_format
from django.utils.translation import gettext as _

from agentflow.display import words

Number = Decimal | int | float
_NEVER_DECIMAL = " '\u2019"
_TWO_WAYS = re.compile(r"[+-]?[1-9]\d{0,2}([.,])\d{3}")
_NUMBER = re.compile(r"([+-]?)(.*?)([eE][+-]?\d{1,4})?")
_LONGEST = 1200


def editable(value: Number) -> str:
    """For a field. Ungrouped, so that it means the same if the language changes before the form is sent."""
    return words.number(value, grouped=False)


def read(text: str, present: Number | None = None, *, is_whole: bool = False) -> Decimal:
    """`present` is the value that the text would replace. Raises ValidationError."""
    is_marked = any(one.isdigit() and not one.isdecimal() for one in text)  # NFKC would make 102 of ten squared
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-").strip()
    if is_marked or (number := _parsed(text)) is None:
        example = words.number(1250 if is_whole else Decimal("1250.50"))
        raise ValidationError(_("Enter a number such as %s, with no currency sign.") % example)
    if found := _TWO_WAYS.fullmatch(text):
        # A title keeps its author's format, so a page may show both 2,500 and 2.500. The present value says which fits.
        point = get_format("DECIMAL_SEPARATOR")
        is_fraction = number != Decimal(text.replace(found[1], ""))
        has_three_places = present is not None and words.places(present) == 3
        if is_fraction != has_three_places and not (is_fraction and found[1] == point == "."):
            raise ambiguous(text, point)
    return number


def ambiguous(text: str, point: str) -> ValidationError:
    whole = re.sub("[.,]", "", text)
    fraction = f"{Decimal(whole).scaleb(-3).normalize():f}"
    fraction += "0" if _TWO_WAYS.fullmatch(fraction) else ""
    message = _("%(typed)s can be read in two ways. Write %(whole)s or %(fraction)s.")
    return ValidationError(message % {"typed": text, "whole": whole, "fraction": fraction.replace(".", point)})


def _parsed(text: str) -> Decimal | None:
    if len(text) > _LONGEST or not (parts := _NUMBER.fullmatch(text)):
        return None
    sign, digits, exponent = parts.groups("")
    point, thousands = get_format("DECIMAL_SEPARATOR"), unicodedata.normalize("NFKC", get_format("THOUSAND_SEPARATOR"))
    # Swiss amounts, many titles and some keypads have a point, whatever the language's own mark is.
    for mark, separators in ((point, thousands), (".", "")):
        whole, _mark, fraction = digits.partition(mark)
        groups = re.split(f"[{re.escape(separators + _NEVER_DECIMAL)}]", whole)
        is_one_way = len(set(re.findall(r"\D", whole))) <= 1  # of two kinds, the last is someone's decimal mark
        if ("".join(groups) + fraction).isdecimal() and is_one_way and _are_thousands(groups):
            return Decimal(f"{sign}{''.join(groups)}.{fraction}{exponent}")
    return None


def _are_thousands(groups: list[str]) -> bool:
    if len(groups) == 1:
        return True
    if groups[0].startswith("0") or not all(groups):
        return False
    as_shown = re.findall(r"\d+", number_format("".join(groups), force_grouping=True))  # India groups by twos
    return groups == as_shown or (len(groups[0]) <= 3 and {len(group) for group in groups[1:]} == {3})
