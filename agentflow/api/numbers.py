"""Reads JSON's numbers, for the API and the command alike."""

from decimal import Decimal, InvalidOperation


class Rounded(Exception):
    pass


def exact_float(text: str) -> float:
    """A float, unless that would silently round what may be an amount of money."""
    number = float(text)
    try:
        if repr(number) == text or Decimal(text) in (Decimal(repr(number)), Decimal(f"{number:.17g}")):
            return number
    except InvalidOperation:  # an exponent that even a Decimal cannot hold
        pass
    raise Rounded(f"The number {text:.50} would be rounded. Send it as a string.")
