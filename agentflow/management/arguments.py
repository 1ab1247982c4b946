"""The command's arguments. Each converter's error says what to type instead."""

import json
import re
from argparse import SUPPRESS, ArgumentParser, ArgumentTypeError
from contextlib import suppress
from datetime import date, datetime, timedelta
from typing import Any
from uuid import UUID

from agentflow import export
from agentflow.api.numbers import Rounded, exact_float
from agentflow.api.times import from_iso
from agentflow.models import Run


def add_subcommands(parser: ArgumentParser) -> None:
    subcommands = parser.add_subparsers(dest="subcommand", required=True)

    def add(name: str, summary: str) -> ArgumentParser:
        subparser = subcommands.add_parser(name, help=summary, description=summary)
        # Django reads these wherever they stand, and people type them last.
        for option in ("--settings", "--pythonpath"):
            subparser.add_argument(option, default=SUPPRESS, help=SUPPRESS)
        return subparser

    start = add("start", "Queue a run, and print its id.")
    start.add_argument("graph", type=name)
    start.add_argument("--input", type=json_object, metavar="JSON", help="the first state, as a JSON object")
    start.add_argument("--at", type=when, metavar="WHEN", help="an ISO 8601 time or duration, or seconds from now")
    start.add_argument("--priority", type=priority, default=0, metavar="N", help="from -100 to 100; higher goes first")
    start.add_argument("--lane", default="", metavar="NAME", help="at equal priority, lanes take turns")
    start.add_argument("--follow", action="store_true", help="print its events until it ends, fails or waits")

    listing = add("list", "List the registered graphs and the newest runs.")
    listing.add_argument("--graph", type=name, help="only this graph's runs")
    listing.add_argument("--status", choices=Run.Status.values, help="only runs with this status")
    listing.add_argument("--limit", type=count, default=50, metavar="N", help="how many runs (default: 50)")

    add("show", "Print a run's status, state, open questions and history.").add_argument("run", type=id_or_its_end)

    graph = add("graph", "Print a graph's structure.")
    graph.add_argument("graph", type=name)
    graph.add_argument("--format", choices=["json", "mermaid", "svg"], default="mermaid", help="default: mermaid")

    add("sweep", "Wake the workers for whatever is overdue. Running workers do this by themselves.")
    add("check", "Exit with status 1 if this code would block or fail a live run.")

    exporting = add("export", "Print one row for each decision.")
    exporting.add_argument("--graph", type=name, default="", help="only this graph's")
    exporting.add_argument("--thread", type=thread, default="", help="only this thread's")
    exporting.add_argument("--since", type=day_or_time, metavar="WHEN", help="the first day, or an ISO 8601 time")
    exporting.add_argument("--until", type=day_or_time, metavar="WHEN", help="the last day, or an ISO 8601 time")
    exporting.add_argument("--format", choices=list(export.FORMATS), default="csv", help="default: csv")

    erase = add("erase", "Remove for good all that an ended run, its forks and the runs that remember it hold.")
    erase.add_argument("run", type=run_id)

    add("rekey", "Wrap every data key with the first of KEYS, so that the others can go.")

    prune = add("prune", "Delete old runs that have ended.")
    prune.add_argument("--older-than", type=days, required=True, metavar="DAYS", help="how long ago they ended")
    prune.add_argument("--keep-tags", type=count, default=0, metavar="N", help="keep each thread's newest N tags")
    prune.add_argument("--dry-run", action="store_true", help="count them, and delete nothing")


def name(text: str) -> str:
    if not text.strip().isprintable():
        raise ArgumentTypeError(f"{text!r:.100} is not a graph's name. The list subcommand shows them.")
    return text.strip()


def thread(text: str) -> str:
    if not text.strip().isprintable():
        raise ArgumentTypeError(f"{text!r:.100} is not a thread. The list subcommand shows them.")
    return text.strip()


def priority(text: str) -> int:
    with suppress(ValueError):
        if abs(int(text)) <= 100:
            return int(text)
    raise ArgumentTypeError(f"give a whole number from -100 to 100, not {text!r:.100}")


def day_or_time(text: str) -> date:
    with suppress(ValueError):
        found = (datetime if ":" in text else date).fromisoformat(text.strip())
        if found.year in export.YEARS:
            return found
    raise ArgumentTypeError(f"give a day such as 2030-01-31, or a time such as 2030-01-31T09:00, not {text!r:.100}")


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text.removeprefix("\ufeff"), parse_float=exact_float)
    except Rounded as error:
        raise ArgumentTypeError(str(error)) from None
    except (ValueError, RecursionError) as error:
        raise ArgumentTypeError(f"this is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ArgumentTypeError("""give a JSON object of state keys, such as '{"amount": "750"}'""")
    return value


def when(text: str) -> datetime | timedelta | float:
    try:
        return float(text) if text.strip().replace(".", "", 1).isdecimal() else from_iso(text)
    except ValueError as error:
        raise ArgumentTypeError(str(error)) from None


def run_id(text: str) -> UUID:
    try:
        return UUID(text.strip())
    except ValueError:
        raise ArgumentTypeError(f"{text!r:.100} is not a run's id. The list subcommand shows them.") from None


def id_or_its_end(text: str) -> UUID | str:
    """The pages show the last 8 characters."""
    return text.strip() if re.fullmatch(r"[0-9a-fA-F]{8,12}", text.strip()) else run_id(text)


def count(text: str) -> int:
    if not text.strip().isdecimal() or len(text.strip()) > 9:
        raise ArgumentTypeError(f"give a whole number from 0 to 999999999, not {text!r:.100}")
    return int(text)


def days(text: str) -> timedelta:
    try:
        age = timedelta(days=float(text))
        if timedelta(0) <= age < date.today() - date(1970, 1, 1):
            return age
    except (ValueError, OverflowError):
        pass
    raise ArgumentTypeError(
        f"give a number of days, 0 or more and reaching back no further than 1970, not {text!r:.100}"
    )
