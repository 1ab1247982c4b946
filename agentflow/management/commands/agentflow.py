"""`manage.py agentflow`. docs/reference/command.md describes each subcommand."""

import json
import os
import sys
from collections import Counter
from collections.abc import Iterable
from datetime import date, timedelta
from io import TextIOWrapper
from typing import Any
from uuid import UUID

from django.core.management import BaseCommand, CommandError, CommandParser
from django.db import Error as DatabaseError
from django.db.models import Q

from agentflow import AgentflowError, export, get_graph, runs, upkeep
from agentflow.display import svg
from agentflow.graph.registry import GRAPHS
from agentflow.management import text
from agentflow.management.arguments import add_subcommands
from agentflow.models import Run

BAD_ARGUMENTS, INTERRUPTED, READER_GONE = 2, 130, 141


class Command(BaseCommand):
    help = "Starts, inspects and looks after workflow runs."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.called_from_command_line = False  # so that a mistake gets one line, not a screen of usage
        add_subcommands(parser)

    def run_from_argv(self, argv: list[str]) -> None:
        try:
            super().run_from_argv(argv)
        except CommandError as error:
            if "--traceback" in argv:
                raise
            self.stderr.write(text.printable(str(error)))
            sys.exit(BAD_ARGUMENTS)
        except KeyboardInterrupt:
            sys.exit(INTERRUPTED)
        except BrokenPipeError:  # as after `| head`; Python flushes once more on its way out
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            sys.exit(READER_GONE)

    def handle(self, *args: Any, subcommand: str, **options: Any) -> None:
        try:
            getattr(self, f"_{subcommand}")(**options)
        except AgentflowError as error:
            raise CommandError(text.printable(str(error))) from error
        except DatabaseError as error:
            cause = text.printable(str(error).partition("\n")[0])
            raise CommandError(f"The database failed: {cause}. Is it running, and migrated?") from error

    def _start(self, *, graph: str, input: dict[str, Any] | None, follow: bool, **options: Any) -> None:
        run = runs.start(graph, input, at=options["at"], priority=options["priority"], lane=options["lane"])
        self._print([str(run.pk)])
        if follow:
            self._follow(run)

    def _follow(self, run: Run) -> None:
        self._note("Following. It moves only while a qcluster is running, and goes on after Ctrl-C.")
        self._print(map(text.event_line, runs.stream(run)))
        run.refresh_from_db()
        if run.status in ("failed", "blocked"):
            raise CommandError(text.printable(text.outcome(run)))
        self._print([text.outcome(run)])

    def _list(self, *, graph: str | None, status: str | None, limit: int, **_: Any) -> None:
        filters = {field: value for field, value in (("graph", graph), ("status", status)) if value}
        newest = list(Run.objects.filter(parent=None, **filters).order_by("-created_at")[: limit + 1])
        if graph and not newest and not Run.objects.filter(graph=graph).exists():
            get_graph(graph)  # A misspelt name is an error, but the runs of a graph since removed are still listed.
        self._print([f"Graphs: {', '.join(sorted(GRAPHS)) or 'none'}", ""])
        self._print(text.run_list(newest[:limit]) if newest else ["No runs."])
        if len(newest) > limit:
            self._note(f"These are the newest {limit}. Raise --limit for more.")

    def _show(self, *, run: UUID | str, **_: Any) -> None:
        self._print(text.run_details(_find(run)))

    def _erase(self, *, run: UUID, **_: Any) -> None:
        reached: list[Run] = []
        runs._erase(_find(run), None, reached.extend)
        self._print([f"Erased {one.pk}." for one in reached] or [f"Run {run} was already erased."])

    def _graph(self, *, graph: str, format: str, **_: Any) -> None:
        found = get_graph(graph)
        if format == "mermaid":
            self.stdout.write(found.to_mermaid())
        elif format == "json":
            self.stdout.write(json.dumps(found.to_json(), indent=2))
        else:
            self.stdout.write(svg.draw(found.to_json()))

    def _sweep(self, **_: Any) -> None:
        self._print([f"Woke the workers for {_runs(upkeep.sweep())}."])

    def _check(self, **_: Any) -> None:
        blocked = failing = 0
        for run, reason in upkeep.misfits():
            blocked += 1
            self._print([f"{run.pk}  {run.graph}  {reason}"])
        for run, reason, fails in upkeep.forecasts():
            failing += fails
            self._print([f"{run.pk}  {run.graph}  {'' if fails else 'Warning: '}{reason}"])
        if blocked:
            advice = "Add aliases or an upgrade, or let them end. For a secret, do as its line says."
            raise CommandError(f"This code would block {_runs(blocked)}. {advice}")
        if failing:
            raise CommandError(f"This code would fail {_runs(failing)}. Add a default or an upgrade, or edit them.")
        self._print(["This code fits every live run."])

    def _export(self, *, graph: str, thread: str, since: date | None, until: date | None, **options: Any) -> None:
        chosen = export.decisions(Q(), graph=graph, thread=thread, since=since, until=until)
        if since and until and export.end_of(until) < export.start_of(since):
            raise CommandError("--until is before --since. Swap them.", returncode=BAD_ARGUMENTS)
        if graph and not Run.objects.filter(graph=graph).exists():
            get_graph(graph)
        if isinstance(out := self.stdout._out, TextIOWrapper):  # the file's form does not depend on the terminal's
            out.reconfigure(encoding="utf-8", newline="")
        for chunk in export.FORMATS[options["format"]](chosen):
            self.stdout.write(chunk, ending="")

    def _prune(self, *, older_than: timedelta, keep_tags: int, dry_run: bool, **_: Any) -> None:
        done, total = "Would delete" if dry_run else "Deleted", 0
        for batch in upkeep.prune(older_than, keep_tags, dry_run):
            total += batch
            self._note(f"{done} {_runs(total)} so far...")
        self._print([f"{done} {_runs(total)}."])

    def _rekey(self, **_: Any) -> None:
        total = Counter[str]()
        for batch in upkeep.rekey():
            total += batch
            self._note(f"Read {total.total():,} data keys so far...")
        self._print([f"Data keys changed: {total['changed']:,}. Already under the first key: {total['current']:,}."])
        if lost := total["unreadable"]:
            raise CommandError(f"None of KEYS opens {lost:,} of the data keys. Put their key back, and run this again.")

    def _print(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.stdout.write(text.printable(line))
            self.stdout.flush()

    def _note(self, line: str) -> None:
        """For the person watching, so apart from the output that a script reads."""
        self.stderr.write(line, style_func=str)


def _find(run: UUID | str) -> Run:
    found = list(Run.objects.filter(Q(pk=run) if isinstance(run, UUID) else Q(id__iendswith=run))[:2])
    if len(found) > 1:
        raise CommandError(f"Several ids end in {run}, such as {found[0].pk} and {found[1].pk}. Give a whole one.")
    if found:
        return found[0]
    raise CommandError(f"No run has the id {run}. The list subcommand shows them.")


def _runs(number: int) -> str:
    return f"{number:,} run{'' if number == 1 else 's'}"
