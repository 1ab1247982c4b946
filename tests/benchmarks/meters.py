"""What clusters use of the machine, read from /proc."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

TICKS = os.sysconf("SC_CLK_TCK")


@contextmanager
def sampled(read, interval):
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(interval):
            samples.append(read())

    with ThreadPoolExecutor(1) as thread:
        sampling = thread.submit(sample)
        try:
            yield samples
        finally:
            done.set()
        sampling.result()


def megabytes(clusters):
    """The proportional set size, which counts the pages that forks share once."""
    sizes = re.findall(r"^Pss: +(\d+)", "".join(_files(clusters, "smaps_rollup")), re.M)
    return sum(map(int, sizes)) * 1024 / 1e6


def cpu_seconds(clusters):
    """User and system time, with that of the workers that have ended."""
    return (
        sum(int(ticks) for stat in _files(clusters, "stat") for ticks in stat.rpartition(")")[2].split()[11:15]) / TICKS
    )


def busy_seconds():
    """How long the cores that this process may use have worked for anyone, on average."""
    cores = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    lines = [line.split() for line in Path("/proc/stat").read_text().splitlines()]
    user, nice, system, irq, softirq = 1, 2, 3, 6, 7
    ticks = sum(int(line[kind]) for line in lines if line[0] in cores for kind in (user, nice, system, irq, softirq))
    return ticks / TICKS / len(cores)


def _files(clusters, name):
    groups, found = {cluster.pid for cluster in clusters}, []
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError, FileNotFoundError):
            if os.getpgid(int(folder.name)) in groups:
                found.append((folder / name).read_text())
    return found
