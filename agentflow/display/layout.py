"""Places boxes in rows, and leads arrows between them so that none passes through a box.

Boxes take the even rows. An arrow holds a place in every row that it crosses, and its label sits in an odd one.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import pairwise
from math import copysign
from statistics import fmean

Point = tuple[float, float]
Size = tuple[float, float]
Ends = tuple[str, str]

GAP_ACROSS, GAP_DOWN, _WIDEST_LANE = 18, 14, 120
_LOOP, _LONG, _SHORT, _BOX = 1, 100, 10_000, 1_000_000  # how hard each insists on its place


@dataclass(eq=False)
class Box:
    """`x` and `y` are its centre."""

    width: float
    height: float
    row: int = 0
    weight: int = _BOX
    margin: float = 0
    x: float = 0
    y: float = 0
    above: list["Box"] = field(default_factory=list)
    below: list["Box"] = field(default_factory=list)


@dataclass
class Arrow:
    points: list[Point]
    """From source to target. Each stretch leaves and arrives vertically, but a first or last one may be level."""
    label: Point


@dataclass
class Layout:
    width: float
    height: float
    boxes: dict[str, Box]
    arrows: dict[Ends, Arrow]


def arrange(sizes: Mapping[str, Size], labels: Mapping[Ends, Size], margins: Mapping[str, float]) -> Layout:
    """The first box is the start and the last is the end.

    `labels` has each arrow, with the size of its label. `margins` keeps room on the right of some boxes.
    """
    loops = set(find_loops(list(sizes), list(labels)))
    downward = {ends: (ends[1], ends[0]) if ends in loops else ends for ends in labels}
    ranks = _ranks(list(sizes), list(downward.values()))
    boxes = {name: Box(*size, row=2 * ranks[name], margin=margins.get(name, 0)) for name, size in sizes.items()}
    chains = {
        ends: _chain(boxes[downward[ends][0]], boxes[downward[ends][1]], labels[ends], is_loop=ends in loops)
        for ends in sorted(labels, key=loops.__contains__)
    }
    rows: list[list[Box]] = [[] for _ in range(2 * max(ranks.values()) + 1)]
    for box in (*boxes.values(), *(place for chain in chains.values() for place in chain[1:-1])):
        rows[box.row].append(box)
    _untangle(rows)
    for row in filter(None, rows):
        _spread(row)
    for chain in chains.values():
        _straighten(chain[1:-1], rows)
    width, bands = _frame(rows)
    arrows = {ends: _arrow(chain, rows, bands) for ends, chain in chains.items()}
    return Layout(width, bands[-1][1], boxes, arrows)


def find_loops(names: Sequence[str], arrows: Sequence[Ends]) -> Iterator[Ends]:
    """The arrows that lead back to an ancestor in a depth-first walk."""
    targets = defaultdict(list)
    for source, target in arrows:
        targets[source].append(target)
    is_open: dict[str, bool] = {}
    for first in names:
        stack = [] if first in is_open else [(first, iter(targets[first]))]
        while stack:
            name, ahead = stack[-1]
            is_open[name] = True
            if (following := next(ahead, None)) is None:
                is_open[stack.pop()[0]] = False
            elif following not in is_open:
                stack.append((following, iter(targets[following])))
            elif is_open[following]:
                yield name, following


def _ranks(names: Sequence[str], arrows: Sequence[Ends]) -> dict[str, int]:
    sources: dict[str, list[str]] = {name: [] for name in names}
    for source, target in arrows:
        sources[target].append(source)
    sources[names[-1]] = list(names[:-1])
    ranks: dict[str, int] = {}
    for name in TopologicalSorter(sources).static_order():
        ranks[name] = max((ranks[source] + 1 for source in sources[name]), default=0)
    return ranks


def _chain(top: Box, bottom: Box, label: Size, *, is_loop: bool) -> list[Box]:
    weight = _LOOP if is_loop else _SHORT if bottom.row - top.row == 2 else _LONG
    places = [Box(0, 0, row, weight) for row in range(top.row + 1, bottom.row)]
    beside_source = places[-1 if is_loop else 0]
    beside_source.width, beside_source.height = label
    if is_loop:  # wide enough to clear its boxes, so that it can meet their sides
        beside_source.width = max(label[0], min(max(top.width, bottom.width), _WIDEST_LANE))
    chain = [top, *places, bottom]
    for upper, lower in pairwise(chain):
        upper.below.append(lower)
        lower.above.append(upper)
    return chain


def _untangle(rows: list[list[Box]]) -> None:
    """Orders each row by its neighbours' mean position."""
    position = {box: float(index) for row in rows for index, box in enumerate(row)}
    for downwards in (True, False, True):
        for row in rows if downwards else reversed(rows):
            wish = {}
            for box in row:
                neighbours = box.above if downwards else box.below
                wish[box] = fmean(position[one] for one in neighbours) if neighbours else position[box]
            row.sort(key=wish.__getitem__)
            position.update((box, index) for index, box in enumerate(row))


def _spread(row: list[Box]) -> None:
    """Puts each box under what leads to it. Boxes that would overlap move as one block, to their weighted mean."""
    offsets = [0.0]
    for left, right in pairwise(row):
        offsets.append(offsets[-1] + _distance(left, right))
    blocks: list[tuple[float, int, int]] = []
    for box, offset in zip(row, offsets, strict=True):
        strongest = max((one.weight for one in box.above), default=0)
        shift = fmean([one.x for one in box.above if one.weight == strongest] or [0]) - offset
        weight, count = box.weight, 1
        while blocks and blocks[-1][0] > shift:
            other_shift, other_weight, other_count = blocks.pop()
            shift = (shift * weight + other_shift * other_weight) / (weight + other_weight)
            weight, count = weight + other_weight, count + other_count
        blocks.append((shift, weight, count))
    shifts = (shift for shift, _, count in blocks for _ in range(count))
    for box, offset, shift in zip(row, offsets, shifts, strict=True):
        box.x = shift + offset


def _distance(left: Box, right: Box) -> float:
    return (left.width + right.width) / 2 + left.margin + GAP_ACROSS


def _straighten(places: list[Box], rows: list[list[Box]]) -> None:
    def fits(place: Box, x: float) -> bool:
        row = rows[place.row]
        index = row.index(place)
        return all(x - left.x > _distance(left, place) - 1 for left in row[:index][-1:]) and all(
            right.x - x > _distance(place, right) - 1 for right in row[index + 1 : index + 2]
        )

    for x in (max(place.x for place in places), min(place.x for place in places)):
        if all(fits(place, x) for place in places):
            for place in places:
                place.x = x
            return


def _frame(rows: list[list[Box]]) -> tuple[float, list[tuple[float, float]]]:
    """Moves the drawing to the origin. Returns its width, and the top and bottom of each row."""
    left = min(box.x - box.width / 2 for row in rows for box in row)
    bands, top = [], 0.0
    for row in rows:
        height = max((box.height for box in row), default=0)
        for box in row:
            box.x, box.y = box.x - left, top + height / 2
        bands.append((top, top + height))
        top += height + (GAP_DOWN * 1.5 if len(row) > 1 else GAP_DOWN)
    return max(box.x + box.width / 2 + box.margin for row in rows for box in row), bands


def _arrow(chain: list[Box], rows: list[list[Box]], bands: list[tuple[float, float]]) -> Arrow:
    top, *places, bottom = chain
    is_loop = places[0].weight == _LOOP
    label = places[-1 if is_loop else 0]
    # A row of no height holds nothing to go around, and one long curve looks better than two short ones.
    stops = [place for place in places if bands[place.row][0] < bands[place.row][1] or is_loop]
    leaves, arrives = _port(top, (*stops, bottom)[0]), _port(bottom, (top, *stops)[-1])
    points = [(leaves, top.y + top.height / 2), (leaves, bands[top.row][1])]
    points += [(place.x, y) for place in stops for y in bands[place.row]]
    points += [(arrives, bands[bottom.row][0]), (arrives, bottom.y - bottom.height / 2)]
    if is_loop:
        points[:2] = _from_side(top, stops[0].x, top.y - top.height // 8, rows) or points[:2]
        points[-2:] = _from_side(bottom, stops[-1].x, bottom.y + bottom.height // 8, rows)[::-1] or points[-2:]
    points = list(dict.fromkeys(points))
    return Arrow(points[::-1] if is_loop else points, (label.x, label.y))


def _from_side(box: Box, x: float, y: float, rows: list[list[Box]]) -> list[Point]:
    """A level stretch from the box's side to a loop's lane, if nothing is in the way."""
    low, high = sorted((box.x, x))
    others = (one for one in rows[box.row] if one is not box and one.weight == _BOX)
    is_blocked = any(low - one.width / 2 - 4 < one.x < high + one.width / 2 + 4 for one in others)
    if is_blocked or box.margin or high - low < box.width / 2 + GAP_ACROSS - 2:
        return []
    return [(box.x + copysign(box.width / 2, x - box.x), y), (x, y)]


def _port(box: Box, towards: Box) -> float:
    reach = max(0.0, box.width / 2 - 18)
    return box.x + max(-reach, min(reach, (towards.x - box.x) * (0.6 if towards.weight == _LOOP else 0.25)))
