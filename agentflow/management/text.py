"""Runs and events as lines for a terminal."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any

from django.utils import timezone

from agentflow import access
from agentflow.graph.codec import dumps, loads
from agentflow.graph.secret import MASK, is_sealed
from agentflow.models import Checkpoint, PendingResponse, Run, masking
from agentflow.models.event import EMITTED, Event
from agentflow.models.message import Message
from agentflow.models.usage import reasons_below

WIDEST_VALUE = 200
MOST_CHILDREN = 50
MOST_UNREAD = 50
MOST_ACTS = 50


def printable(text: str) -> str:
    """One line, in which a user's or a model's control characters cannot drive the terminal."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def table(rows: Sequence[Sequence[object]], indent: str = "") -> Iterator[str]:
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield (indent + "  ".join(map(str.ljust, row, widths))).rstrip()


def run_list(runs: Sequence[Run]) -> Iterator[str]:
    below = reasons_below(runs)
    rows = [
        (run.pk, run.graph, _thread(run), _status(run), _time(run.created_at), below.get(run.pk) or _why(run))
        for run in runs
    ]
    return table([("RUN", "GRAPH", "THREAD", "STATUS", "STARTED", "REASON"), *rows])


def _status(run: Run) -> str:
    return "failed, released" if run.status == "failed" and run.released else run.status


def _thread(run: Run) -> str:
    return f"{run.thread} ({run.about})" if run.about else run.thread


def run_details(run: Run) -> Iterator[str]:
    facts = {
        "Run": run.pk,
        "Graph": run.graph,
        "Thread": f"{run.thread} (fork {run.fork_label})",
        "About": run.about,
        "Parent": run.parent_id,
        "Status": _status(run),
        "Reason": run.reason or reasons_below([run]).get(run.pk),
        "Error": run.error,
        "Next": ", ".join(run.next),
        "Started": _time(run.created_at) + (f" by {run.started_by.get_username()}" if run.started_by else ""),
        "Erased": run.erased_at and f"{_time(run.erased_at)} by {run.erased_by or 'the application'}",
        "Priority": run.priority,
        "Lane": run.lane,
        "Spent": run.spent and f"{run.spent.normalize():f}",
    }
    yield from table([(name, value) for name, value in facts.items() if value])
    if run.status == "failed" and run.traceback:
        # The bar keeps the lines of an error's message from passing for ours.
        yield from _section("Traceback", [(f"| {line}",) for line in run.traceback.splitlines()])
    state = masking.for_reader(run.graph, run.head._plain_state()) if run.head else {}
    yield from _section("State", [(key, dumps(value)) for key, value in state.items()])
    yield from _section("Open questions", [_question(pending) for pending in run.pending])
    unread = [_message(message) for message in access.unread(run, MOST_UNREAD)]
    yield from _section(f"Unread messages ({len(unread)} of {run.unread})", unread)
    children = Run.objects.filter(parent=run).order_by("created_at", "position")
    rows = [(child.pk, child.status, _why(child)) for child in children[:MOST_CHILDREN]]
    yield from _section(f"Children ({len(rows)} of {children.count()})", rows)
    yield from _section("History", [_checkpoint(run.graph, checkpoint) for checkpoint in run.history()])
    acts = Event.objects.filter(root=run.root_id).exclude(kind__in=EMITTED).order_by("-seq")
    latest = (acts.filter(run=run.pk) if run.parent_id else acts)[:MOST_ACTS]
    yield from _section("Activity", [_act(event) for event in reversed(latest)])


def event_line(event: Event) -> str:
    data = event.data["update"] if event.kind in ("started", "step", "skipped", "received", "undone") else event.data
    parts = [_time(event.created_at), event.kind.ljust(9), event.path, event.type, _brief(data)]
    return "  ".join(filter(None, parts))


def outcome(run: Run) -> str:
    return f"Run {run.pk} is {run.status}" + (f": {why}" if (why := run.error or run.reason) else ".")


def _section(title: str, rows: Sequence[Sequence[object]]) -> Iterator[str]:
    if rows:
        yield from ("", title)
        yield from table(rows, indent="  ")


def _question(pending: PendingResponse) -> tuple[object, ...]:
    return pending.pk, pending.path, pending.title, f"due {_time(pending.due_at)}" if pending.due_at else ""


def _message(message: Message) -> tuple[object, ...]:
    match, sender = message.match and f"match {_shorten(message.match)}", message.username and f"by {message.username}"
    plain = loads(message.value)
    return _time(message.created_at), message.path, match, sender, _shorten(MASK if is_sealed(plain) else dumps(plain))


def _act(event: Event) -> tuple[object, ...]:
    data = {name: value for name, value in event.data.items() if name not in ("pending", "checkpoint")}
    by = data.pop("by", "")
    return _time(event.created_at), event.kind, event.path, by and f"by {by}", _brief(data)


def _checkpoint(graph: str, checkpoint: Checkpoint) -> tuple[object, ...]:
    took = f"{checkpoint.duration.total_seconds():.3f} s"
    update = masking.for_reader(graph, checkpoint._plain_update())
    return _time(checkpoint.created_at), checkpoint.kind, checkpoint.path, took, _brief(update)


def _why(run: Run) -> str:
    return _shorten(run.error or run.reason)


def _brief(data: Any) -> str:
    return "" if data in (None, {}) else _shorten(dumps(data))


def _shorten(text: str) -> str:
    return text if len(text) <= WIDEST_VALUE else f"{text[:WIDEST_VALUE]}..."


def _time(moment: datetime) -> str:
    return f"{timezone.localtime(moment) if timezone.is_aware(moment) else moment:%Y-%m-%d %H:%M:%S}"
