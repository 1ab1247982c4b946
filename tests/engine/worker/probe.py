"""Lets a test stop a step in another process at a named point. It uses files, so no transaction hides anything."""

import asyncio
import json
import os
import time
from dataclasses import dataclass
from pathlib import Path

from tests.bank.models import Ledger
from tests.support.waiting import wait_until

EVERYTHING = "everything"


@dataclass(frozen=True)
class Probe:
    folder: str

    def note(self, point, **details):
        """For a step: records that it came here."""
        with Path(self.folder, f"{point}.notes").open("a") as file:
            file.write(json.dumps({"pid": os.getpid(), **details}) + "\n")

    def hold(self, point, **details):
        """For a step: records that it came here, and stays until the test opens the point."""
        self.note(point, **details)
        while not self.is_open(point):
            time.sleep(0.02)

    async def ahold(self, point, **details):
        self.note(point, **details)
        while not self.is_open(point):
            await asyncio.sleep(0.02)

    def is_open(self, point):
        return any(Path(self.folder, f"{name}.open").exists() for name in (point, EVERYTHING))

    def open(self, point=EVERYTHING):
        Path(self.folder, f"{point}.open").touch()

    def notes(self, point):
        path = Path(self.folder, f"{point}.notes")
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def wait(self, point, count=1):
        """For a test: waits until steps have come to the point `count` times, and returns that last one's note."""

        def found():
            return f"{count} arrivals at {point!r}, and found {self.notes(point)}"

        wait_until(lambda: len(self.notes(point)) >= count, what=found)
        return self.notes(point)[count - 1]


def write(ctx, note=None, **fields):
    """A step's business write."""
    Ledger.objects.create(key=ctx.thread, note=note or ctx.node, **fields)


def written(run):
    """The committed business writes of a run and its children, in the order of their names."""
    return sorted(Ledger.objects.filter(key=run.thread).values_list("note", flat=True))


def steps(run):
    return [checkpoint.node for checkpoint in run.history() if checkpoint.kind == "step"]
