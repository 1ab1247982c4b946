"""What a search box means, in every list."""

import re
from collections.abc import Callable
from contextlib import suppress

from django.core.exceptions import ValidationError
from django.db.models import Q

from agentflow.display import numerals, words

_MOST_WORDS = 10
_AMOUNT = re.compile(r"(\d{4,20}|\d{1,3}(?:[,.]\d{3})+)([,.]\d{1,2})?")


def matching(text: str, *fields: str, also: Callable[[str], Q] = lambda _word: Q()) -> Q:
    """Each word must be in one of the fields, or meet what `also` gives for it."""
    wanted = Q()
    for word in text.split()[:_MOST_WORDS]:
        either = also(word)
        for field in fields:
            either |= containing(field, word)
        wanted &= either
    return wanted


def containing(field: str, word: str) -> Q:
    """No index serves this. Most texts are empty, and most amounts need no change of case, so both are spared."""
    lookup = "contains" if word.lower() == word.upper() else "icontains"
    spelled = Q(*((f"{field}__{lookup}", one) for one in _spellings(word)), _connector=Q.OR)
    return ~Q(**{field: ""}) & spelled


def changed_to(word: str) -> Q:
    """For decisions whose changes hold the word, or the number that it is in the reader's language."""
    found = Q(changed__icontains=word)
    with suppress(ValidationError):
        found |= Q(changed__contains=f"{numerals.read(word).normalize():f}"[:200])
    return found


def _spellings(word: str) -> list[str]:
    """An amount is found with or without its thousands grouped, as code or the reader's language would group them."""
    if not (amount := _AMOUNT.fullmatch(word)):
        return [word]
    whole, fraction = int(re.sub("[,.]", "", amount[1])), amount[2] or ""
    return list(dict.fromkeys([word, *(one + fraction for one in (str(whole), f"{whole:,}", words.number(whole)))]))
