"""What changed between two texts or two states."""

import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from operator import itemgetter
from typing import Any, Literal

from agentflow.graph.codec import dumps

Piece = tuple[Literal["same", "removed", "added", "gap"], str]

_WORD = re.compile(r"\S+\s*|\s+")
_CONTEXT = 100
_MOST_TOKENS = 3000  # matching takes quadratic time


def by_word(old: str, new: str) -> list[Piece]:
    """Pieces that spell `old` without the added ones, and `new` without the removed. Long texts go by line."""
    before, after = _WORD.findall(old), _WORD.findall(new)
    head = _shared(before, after)
    tail = _shared(before[head:][::-1], after[head:][::-1])
    opening, closing = "".join(before[:head]), "".join(before[len(before) - tail :])
    before, after = before[head : len(before) - tail], after[head : len(after) - tail]
    if max(len(before), len(after)) > _MOST_TOKENS:
        before, after = "".join(before).splitlines(keepends=True), "".join(after).splitlines(keepends=True)
    if max(len(before), len(after)) > _MOST_TOKENS:
        before, after = ["".join(before)], ["".join(after)]
    pieces: list[Piece] = [("same", opening), *_matched(before, after), ("same", closing)]
    return [piece for piece in pieces if piece[1]]


def _shared(before: Sequence[str], after: Sequence[str]) -> int:
    unequal = (index for index, (old, new) in enumerate(zip(before, after, strict=False)) if old != new)
    return next(unequal, min(len(before), len(after)))


def _matched(before: list[str], after: list[str]) -> Iterator[Piece]:
    # A word is the same word whatever space follows it.
    matcher = SequenceMatcher(None, [word.rstrip() for word in before], [word.rstrip() for word in after])
    for action, start, stop, new_start, new_stop in matcher.get_opcodes():
        if action != "equal":
            yield "removed", "".join(before[start:stop])
            yield "added", "".join(after[new_start:new_stop])
            continue
        for old, new in zip(before[start:stop], after[new_start:new_stop], strict=True):
            if old == new:
                yield "same", old
            else:
                word = old.rstrip()
                yield from (("same", word), ("removed", old[len(word) :]), ("added", new[len(word) :]))


def folded(pieces: Sequence[Piece]) -> list[Piece]:
    """Puts a gap in place of unchanged text that is far from any change."""
    shown: list[Piece] = []
    runs = [(kind, "".join(text for _, text in run)) for kind, run in groupby(pieces, key=itemgetter(0))]
    for index, (kind, text) in enumerate(runs):
        if kind != "same" or len(text) < 3 * _CONTEXT:
            shown.append((kind, text))
            continue
        opening = text[:_CONTEXT].rpartition(" ")[0] if index else ""
        closing = text[-_CONTEXT:].partition(" ")[2] if index < len(runs) - 1 else ""
        shown += [("same", opening), ("gap", "…"), ("same", closing)]
    return shown


def changed_keys(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """Compares stored forms, in which NaN equals NaN, and 1 does not equal True."""
    return [
        name
        for name in {**after, **before}
        if name not in before or name not in after or dumps(before[name]) != dumps(after[name])
    ]
