"""Draws a graph's `to_json()` as SVG, with a run's progress if there is one.

Colours are presentation attributes: they serve a file on its own, pass a strict CSP, and yield to the pages' CSS.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from math import copysign
from typing import Any
from unicodedata import east_asian_width

from django.utils.html import escape
from django.utils.safestring import SafeString, mark_safe
from django.utils.text import Truncator
from django.utils.translation import gettext as _
from django.utils.translation import ngettext

from agentflow.display.layout import Arrow, Box, Ends, Point, arrange, find_loops

_MARGIN, _PADDING, _HEADER, _HEIGHT, _ICON, _SELF_LOOP = 14, 16, 30, 34, 20, 26
_CORNER, _JUNCTION, _COLUMN = 10, 10, 640
_INK, _LINE, _PAPER = "#24292f", "#8c959f", "#ffffff"
_PERSON = "M0 -1a2.8 2.8 0 1 0 0 -5.6a2.8 2.8 0 0 0 0 5.6M-5 6a5 4.5 0 0 1 10 0z"
_CLOCK = "M-6 0a6 6 0 1 0 12 0a6 6 0 0 0 -12 0M0 -3.5V0l2.5 1.5"
_ENVELOPE = "M-6 -4.5h12v9h-12zM-6 -4.5l6 5l6 -5"
_BACK = "M-1.5 -4.5l-2.5 2.5l2.5 2.5M-4 -2h5a3 3 0 0 1 0 6h-3"
_STACK = "M-6 -2h9v8h-9zM-3 -2v-3h9v8h-3"


@dataclass
class Marks:
    """What a run has done, by path. A path is like "research/fetch"."""

    visits: Mapping[str, int] = field(default_factory=dict)
    taken: set[Ends] = field(default_factory=set)
    active: Mapping[str, str] = field(default_factory=dict)
    """The status of the run that is at each node."""
    chosen: str = ""
    undone: Mapping[str, int] = field(default_factory=dict)
    in_force: set[str] = field(default_factory=set)
    """The nodes with a visit that has not been undone."""

    def reached(self, path: str) -> bool:
        return path in self.visits or path in self.active

    def is_current(self, subgraph: str) -> bool:
        return any(path.startswith(f"{subgraph}/") for path in (*self.active, self.chosen))


@dataclass
class _Edge:
    label: str
    is_choice: bool
    is_taken: bool


@dataclass
class _Drawing:
    width: float
    height: float
    markup: str


def draw(structure: Mapping[str, Any], marks: Marks | None = None, *, fit: bool = False) -> SafeString:
    """With `fit`, a drawing too broad for a column closes the subgraphs in which nothing is happening."""
    drawing = _graph(structure, "", marks, lambda path: True)
    is_folded = fit and drawing.width > _COLUMN and bool(structure["subgraphs"])
    if is_folded:
        drawing = _graph(structure, "", marks, marks.is_current if marks else lambda path: False)
    width, height = drawing.width + 2 * _MARGIN, drawing.height + 2 * _MARGIN
    name = _text(_("Diagram of %(name)s") % {"name": structure["name"]})
    classes = "af-graph" + " af-traced" * bool(marks) + " af-folded" * is_folded + " af-broad" * (width > _COLUMN)
    return mark_safe(
        f'<svg xmlns="http://www.w3.org/2000/svg" class="{classes}" role="img" '
        f'aria-label="{name}" width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}" '
        f'font-family="system-ui, sans-serif" font-size="13" text-anchor="middle" direction="ltr">'
        f'<rect class="af-paper" width="100%" height="100%" fill="{_PAPER}"/>'
        f"{_moved(drawing.markup, _MARGIN, _MARGIN)}</svg>"
    )


def _graph(structure: Mapping[str, Any], scope: str, marks: Marks | None, is_open: Callable[[str], bool]) -> _Drawing:
    nodes = {node["id"]: node for node in structure["nodes"]}
    opened = {
        name: _graph(inner, f"{scope}{name}/", marks, is_open)
        for name, inner in structure["subgraphs"].items()
        if is_open(scope + name)
    }
    edges = _edges(structure, scope, marks)
    junctions = _bundle_loops(list(nodes), edges)
    *sized, end = ((name, _size(node, opened.get(name))) for name, node in nodes.items())
    sizes = dict([*sized, *((name, (_JUNCTION, _JUNCTION)) for name in junctions), end])
    labels = {ends: _short(edge.label) for ends, edge in edges.items()}
    beside = {name: _SELF_LOOP + _width(labels[name, name], 11) + 6 for name in nodes if (name, name) in edges}
    layout = arrange(
        sizes,
        {ends: (_width(text, 11) + 8, 16) if text else (0, 0) for ends, text in labels.items() if ends[0] != ends[1]},
        beside,
    )
    lines = []
    for (source, target), edge in edges.items():
        text = labels[source, target]
        if source == target:
            shape = _self_loop(layout.boxes[source], text)
        else:
            shape = _arrow(layout.arrows[source, target], text)
        dashes = ' stroke-dasharray="4 3"' if edge.is_choice else ""
        classes = "af-edge af-taken" if edge.is_taken else "af-edge"
        if source in junctions:
            at = layout.boxes[source]
            shape += f'<circle class="af-head" cx="{at.x:.1f}" cy="{at.y:.1f}" r="{_JUNCTION / 2}" fill="{_LINE}"/>'
        lines.append((edge.is_taken, f'<g class="{classes}" stroke-width="1.3"{dashes}>{shape}</g>'))
    boxes = (_node(node, scope + name, layout.boxes[name], opened.get(name), marks) for name, node in nodes.items())
    return _Drawing(layout.width, layout.height, "".join([*(line for _taken, line in sorted(lines)), *boxes]))


def _edges(structure: Mapping[str, Any], scope: str, marks: Marks | None) -> dict[Ends, _Edge]:
    """One for each pair of nodes."""
    types = {node["id"]: node["type"] for node in structure["nodes"]}
    edges: dict[Ends, _Edge] = {}
    for given in structure["edges"]:
        source, target = ends = given["source"], given["target"]
        if source in types and target in types:
            label = _("deadline") if (types[source], given["label"]) == ("wait", "deadline") else given["label"]
            is_taken = marks is not None and (scope + source, scope + target) in marks.taken
            if ends not in edges:
                edges[ends] = _Edge(label, given["data"]["kind"] in ("route", "decision"), is_taken)
            else:  # beside a way that has no label, any label would read as the only way
                labels = edges[ends].label, label
                edges[ends].label = ", ".join(labels) if all(labels) else ""
    return edges


def _bundle_loops(names: list[str], edges: dict[Ends, _Edge]) -> list[str]:
    """Leads loops that return to one node, as an agent's tools do, through a junction. Returns the junctions."""
    sources = defaultdict(list)
    for source, target in find_loops(names, list(edges)):
        if source != target and not edges[source, target].label:
            sources[target].append(source)
    junctions = []
    for target, returning in sources.items():
        if len(returning) > 1:
            junctions.append(junction := f"{target}/")  # no node's name has a slash
            for source in returning:
                edges[source, junction] = edges.pop((source, target))
            edges[junction, target] = _Edge("", False, any(edges[source, junction].is_taken for source in returning))
    return junctions


def _icon(node: Mapping[str, Any]) -> str:
    if node["type"] == "review" or node["data"].get("approval"):
        return _PERSON
    return {"sleep": _CLOCK, "wait": _ENVELOPE, "subgraph": _STACK}.get(node["type"], "")


def _name(node: Mapping[str, Any]) -> str:
    return {"start": _("start"), "end": _("end")}.get(node["type"]) or _short(node["data"]["label"])


def _size(node: Mapping[str, Any], inner: _Drawing | None) -> tuple[float, float]:
    if node["type"] in ("start", "end"):
        return _width(_name(node), 11) + 26, 22
    width = max(84, _width(_name(node), 13) + 26 + (_ICON if _icon(node) else 0))
    if inner:
        return max(width, inner.width + 2 * _PADDING), inner.height + _HEADER + _PADDING
    return width, _HEIGHT


def _node(node: Mapping[str, Any], path: str, box: Box, inner: _Drawing | None, marks: Marks | None) -> str:
    visits, status = (marks.visits.get(path, 0), marks.active.get(path, "")) if marks else (0, "")
    is_terminal, undone = node["type"] in ("start", "end"), marks.undone.get(path, 0) if marks else 0
    classes = ["af-node", f"af-kind-{_text(node['type'])}"]
    classes += ["af-open"] * bool(inner) + ["af-visited"] * bool(visits)
    classes += ["af-part-undone" if path in marks.in_force else "af-undone"] if marks and undone else []
    classes += ["af-active", f"af-{status}"] * bool(status) + ["af-chosen"] * bool(marks and marks.chosen == path)
    title = [_name(node) if is_terminal else path]
    title += [ngettext("%d visit", "%d visits", visits) % visits] if visits and not is_terminal else []
    if undone:
        title.append(ngettext("%d undone", "%d undone", undone) % undone)
    elif node["data"].get("undo"):
        title.append(_("can be undone"))
    title += [_("limit %s") % name for name in node["data"].get("limits", ())]
    middle, icon = _HEADER / 2 if inner else box.height / 2, _icon(node)
    parts = [
        f"<title>{_text(', '.join(title))}</title>",
        f'<rect width="{box.width:.1f}" height="{box.height:.1f}" rx="{11 if is_terminal else 8}" '
        f'fill="{"#fff8e5" if icon == _PERSON and not inner else _PAPER if inner else "#f6f8fa"}" stroke="{_LINE}"/>',
        f'<text x="{(box.width + (_ICON if icon else 0)) / 2:.1f}" y="{middle:.1f}" dy=".35em" fill="{_INK}" '
        f'font-size="{11 if is_terminal else 13}">{_text(_name(node))}</text>',
    ]
    if icon:
        left = (box.width - _width(_name(node), 13) - _ICON) / 2 + 6
        parts.append(_moved(f'<path class="af-icon" d="{icon}" fill="none" stroke="{_INK}"/>', left, middle))
    if undone or node["data"].get("undo"):
        mark = f'<circle r="8" fill="{_PAPER}" stroke="{_LINE}"/><path d="{_BACK}" fill="none" stroke="{_INK}"/>'
        parts.append(_moved(mark, box.width - 2, box.height - 1, "af-undo"))
    if status in ("running", "queued"):
        parts.append(_moved('<circle r="9"/><path d="M0 -5a5 5 0 1 1 -5 5"/>', 1, 1, "af-busy"))
    if visits > 1 and not is_terminal:
        is_partly = "af-part-undone" in classes and undone < visits
        count = (
            _("%(undone)d of %(visits)d undone") % {"undone": undone, "visits": visits} if is_partly else str(visits)
        )
        width = max(18, _width(count, 11) + 8)
        badge = f'<rect x="{-width / 2:.1f}" y="-9" width="{width:.1f}" height="18" rx="9"/>'
        badge += f'<text dy=".35em" font-size="11">{_text(count)}</text>'
        parts.append(_moved(badge, box.width - 2 - (width / 2 - 9 if is_partly else 0), 1, "af-visits"))
    markup = f'<g class="{" ".join(classes)}" data-path="{_text(path)}">{"".join(parts)}</g>'
    if inner:
        markup += _moved(inner.markup, (box.width - inner.width) / 2, _HEADER)
    return _moved(markup, box.x - box.width / 2, box.y - box.height / 2)


def _arrow(arrow: Arrow, label: str) -> str:
    way, opening, closing = list(arrow.points), "", ""
    tip, before = way[-1], way[-2]
    if way[0][1] == way[1][1]:
        start, (x, y) = way.pop(0), way[0]
        way[0] = x, y - _CORNER
        opening = f"{_point(start)}H{x - copysign(_CORNER, x - start[0]):.1f}Q{_point((x, y))} "
    if tip[1] == before[1]:
        back = copysign(6, before[0] - tip[0])
        way[-2:] = [(before[0], before[1] + _CORNER)]
        closing = f"Q{_point(before)} {_point((before[0] - copysign(_CORNER, back), tip[1]))}H{tip[0] + back:.1f}"
        head = f"l{back} -4v8z"
    else:
        back = copysign(6, before[1] - tip[1])
        way[-2 if abs(tip[1] - before[1]) < 6 else -1 :] = [(tip[0], tip[1] + back)]
        head = f"l-4 {back}h8z"
    curve = f"M{opening}{_point(way[0])}{''.join(_curves(way))}{closing}"
    return _line(curve, f"M{_point(tip)}{head}") + _label(label, arrow.label)


def _curves(points: list[Point]) -> Iterator[str]:
    for (x, y), (to_x, to_y) in pairwise(points):
        middle = (y + to_y) / 2
        yield f"C{_point((x, middle))} {_point((to_x, middle))} {_point((to_x, to_y))}"


def _self_loop(box: Box, label: str) -> str:
    right = box.x + box.width / 2
    curve = f"M{_point((right, box.y + 8))}c{_SELF_LOOP + 4} 4 {_SELF_LOOP + 4} -20 6 -16"
    centre = right + _SELF_LOOP + 4 + _width(label, 11) / 2, box.y
    return _line(curve, f"M{_point((right, box.y - 8))}l6 -4v8z") + _label(label, centre)


def _line(curve: str, head: str) -> str:
    return (
        f'<path class="af-line" d="{curve}" fill="none" stroke="{_LINE}"/>'
        f'<path class="af-head" d="{head}" fill="{_LINE}"/>'
    )


def _label(text: str, centre: Point) -> str:
    if not text:
        return ""
    width = _width(text, 11) + 4
    plate = f'<rect x="{-width / 2:.1f}" y="-8" width="{width:.1f}" height="16" rx="4" fill="{_PAPER}"/>'
    return _moved(f'{plate}<text dy=".35em" font-size="11" fill="#57606a">{_text(text)}</text>', *centre)


def _moved(markup: str, x: float, y: float, css_class: str = "") -> str:
    named = f' class="{css_class}"' if css_class else ""
    return f'<g{named} transform="translate({_point((x, y))})">{markup}</g>'


def _point(point: Point) -> str:
    return f"{point[0]:.1f} {point[1]:.1f}"


def _width(text: str, size: int) -> float:
    """An estimate, since the font is the reader's."""
    return size * sum(1 if east_asian_width(letter) in "WF" or letter in "mwMW" else 0.56 for letter in text)


def _short(text: str) -> str:
    return Truncator(text).chars(36, truncate="…")


def _text(text: str) -> str:
    """XML cannot hold control characters, even escaped."""
    return escape("".join(letter if letter.isprintable() else " " for letter in text))
