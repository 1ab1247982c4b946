"""Event loops that last as long as the process, so that a client which belongs to one can be used again."""

import asyncio
import logging
import os
import re
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, TypeVar
from weakref import WeakSet

from asgiref.sync import SyncToAsync, async_to_sync

T = TypeVar("T")
logger = logging.getLogger("agentflow")
_BLOCKED_AFTER = 1.0
_OTHER_LOOP = re.compile(r"different (event )?loop")


_children: ContextVar[WeakSet[asyncio.Task[Any]] | None] = ContextVar("agentflow_tasks", default=None)


def _create_task(loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> asyncio.Task[Any]:
    task = asyncio.Task(coroutine, loop=loop, **options)
    if (children := _children.get()) is not None:
        children.add(task)
    return task


async def _with_its_tasks(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    """What a failed step has started must not go on acting, beside its next attempt or after its undo."""
    children: WeakSet[asyncio.Task[Any]] = WeakSet()
    token = _children.set(children)
    try:
        return await function(*args)
    except BaseException:
        for task in children:
            task.cancel()
        await asyncio.gather(*children, return_exceptions=True)
        raise
    finally:
        _children.reset(token)


class _Loop:
    def __init__(self) -> None:
        self.loop = asyncio.new_event_loop()
        self.loop.set_task_factory(_create_task)
        self._answered, self._asked_at = threading.Event(), 0.0
        self._answered.set()
        threading.Thread(target=self._run, name="agentflow-loop", daemon=True).start()

    def _run(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # asyncio lets these out of any task
                self.loop.run_forever()

    def is_blocked(self) -> bool:
        if self._answered.is_set():
            self._asked_at = time.monotonic()
            self._answered.clear()
            self.loop.call_soon_threadsafe(self._answered.set)
        return not self._answered.wait(self._asked_at + _BLOCKED_AFTER - time.monotonic())


class Loops:
    """One loop, with a spare for as long as somebody's code blocks it."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # a child inherits a loop, but not its thread

    def _reset(self) -> None:
        self._loops: list[_Loop] = []
        self._lock = threading.Lock()

    def get(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            free = next((one for one in self._loops if not one.is_blocked()), None)
            if free is None:
                if self._loops:
                    logger.warning("Async code has blocked the event loop for a second. Later steps get a spare.")
                self._loops.append(free := _Loop())
            return free.loop

    @property
    def has_spare(self) -> bool:
        return len(self._loops) > 1


_steps = Loops()


def is_from_a_spare(error: BaseException) -> bool:
    """Whether a client may have failed only because it was shared between the loop and its spare."""
    return _steps.has_spare and isinstance(error, RuntimeError) and bool(_OTHER_LOOP.search(str(error)))


def run(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    """Awaits a step's code. Its ORM calls come back to this thread, and so to the step's transaction."""
    here = SyncToAsync.threadlocal  # asgiref runs it on the loop that it believes this thread was called from
    outer = getattr(here, "main_event_loop", None)
    if outer and outer.is_running() and here.main_event_loop_pid == os.getpid():
        return async_to_sync(function)(*args)  # an ASGI server's, whose clients the host may share
    here.main_event_loop, here.main_event_loop_pid, here.task_context = _steps.get(), os.getpid(), None
    try:
        return async_to_sync(_with_its_tasks)(function, *args)
    finally:
        here.main_event_loop = None
