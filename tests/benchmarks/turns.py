"""Runs a row's contenders in turn, each in its own process and on its own database."""

import os
import signal
import traceback
from contextlib import ExitStack, closing, contextmanager, suppress
from importlib import import_module

from tests.benchmarks.workloads import FORK, connect
from tests.support.databases import postgres_database, sqlite_database
from tests.support.waiting import wait_until

LONGEST_TRIAL = 900


class ContenderFailed(Exception):
    pass


class Contender:
    """Names a generator, `module.function(url, **options)`, that warms up and then yields the numbers of each trial.

    `once` is for one that is slow and hardly varies.
    """

    def __init__(self, path, *, sqlite=False, once=False, **options):
        self.module, self.function = path.split(".")
        self.sqlite, self.once, self.options = sqlite, once, options
        self.is_ours = self.module.startswith("ours")

    def trials(self, url):
        if self.is_ours:
            from tests.benchmarks.host import set_up

            set_up(url)
        yield from getattr(import_module(f"tests.benchmarks.{self.module}"), self.function)(url, **self.options)


def take_turns(contenders, server_url, repeat):
    """What each trial gave, as {"contender.number": values}."""
    samples = {}
    with connect(server_url) as db:
        db.execute("CHECKPOINT")  # the last row's writes are not this one's cost
    with ExitStack() as stack:
        turns = []
        for name, contender in contenders.items():
            url = stack.enter_context(sqlite_database() if contender.sqlite else postgres_database(server_url))
            turns.append((name, stack.enter_context(_process(name, contender, url))))
        for lap in range(repeat):
            for name, trial in turns:
                if lap == 0 or not contenders[name].once:
                    for number, value in trial().items():
                        samples.setdefault(f"{name}.{number}", []).append(value)
            turns.reverse()  # nobody always goes first
    return samples


@contextmanager
def _process(name, contender, url):
    """Yields a function that thaws the contender's processes, has them do one trial, and freezes them again."""
    pipe, far_end = FORK.Pipe()
    process = FORK.Process(target=_serve, args=(contender, url, far_end))
    process.start()
    os.setpgid(process.pid, process.pid)
    far_end.close()
    is_busy = False

    def trial():
        nonlocal is_busy
        is_busy = True
        os.killpg(process.pid, signal.SIGCONT)
        try:
            pipe.send("go")
            reply = pipe.recv() if pipe.poll(LONGEST_TRIAL) else f"No result in {LONGEST_TRIAL} s."
        except (EOFError, ConnectionError):
            reply = "Its process died."
        if isinstance(reply, str):
            raise ContenderFailed(f"{name} failed:\n{reply}")
        os.killpg(process.pid, signal.SIGSTOP)
        is_busy = False
        return reply

    try:
        yield trial
    finally:
        with suppress(ProcessLookupError, ConnectionError):
            os.killpg(process.pid, signal.SIGCONT)
            if is_busy:
                process.terminate()
            else:
                pipe.send(None)
        # It gets time to stop its cluster. A timed join would also wait for the workers that it forked.
        with suppress(AssertionError):
            wait_until(lambda: not process.is_alive(), timeout=30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


def _serve(contender, url, pipe):
    try:
        with closing(contender.trials(url)) as trials:
            while pipe.recv():
                pipe.send(next(trials))
    except Exception:
        pipe.send(traceback.format_exc())
    finally:
        os._exit(0)  # without waiting for a peer's threads
