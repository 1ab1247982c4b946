"""A coroutine that stops at each call it wants made, so that steps can make them and a journal can answer them again.

It lives on an event loop. Whichever step has it drives it from the step's own thread, and runs its sync code there.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, cast

from asgiref.sync import AsyncToSync, SyncToAsync

from agentflow import AgentflowError, Context, StepTimeout
from agentflow.agents.wrapped import failures
from agentflow.errors import _Diverged
from agentflow.graph.plain import dumps_exact, loads

Entry = dict[str, Any]
"""A call's `key`, with its `value`, its `error`, or `same` if the value is that of the key's last entry."""

_SECONDS_BETWEEN_CANCEL_CHECKS = 0.5
_WAIT_FOR_OTHER_TASKS = 0.5
_current: ContextVar["Routine | None"] = ContextVar("routine", default=None)


def context() -> Context:
    """The context of the step that is running a wrapped agent's code."""
    if (routine := _current.get()) is None:
        raise AgentflowError(
            "context() works only in an agent that from_pydantic is running. Other steps and tools take ctx."
        )
    return routine.ctx


def copied(plain: Any) -> Any:
    return loads(dumps_exact(plain))


@dataclass(frozen=True)
class Outcome:
    value: Any = None
    error: BaseException | None = None


@dataclass(eq=False)
class Request:
    """A call that the coroutine waits for. `key` is what a replay must ask for again, in plain words."""

    kind: str
    key: str
    body: Callable[[], Awaitable[Any]] | None = None
    about: dict[str, Any] = field(default_factory=dict)
    orders: "asyncio.Queue[Outcome | None]" = field(default_factory=asyncio.Queue)
    """None to run the body, and then what to return or raise."""
    outcome: Outcome | None = None
    raised: BaseException | None = None
    """What its body met, though it may have returned that as a value."""
    is_rolled_back: bool = False


making: ContextVar[Request | None] = ContextVar("making", default=None)
"""The call whose body is running, or has started this task."""


class Routine(Executor):
    def __init__(self, loop: asyncio.AbstractEventLoop, ctx: Context) -> None:
        self.ctx = cast(Context, _LiveContext(self, ctx.user))
        self.end: Outcome | None = None
        self.is_replaying = self.has_given_its_key = False
        self._loop, self._step = loop, ctx
        self._mail: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._pending: list[Request] = []
        self._values: dict[str, Any] = {}
        self._variables: list[tuple[ContextVar[Any], Any]] = []
        self._task: Future[None] | None = None
        self._is_closed = False

    # The coroutine's side.

    async def call(self, request: Request) -> Any:
        if self._is_closed:
            raise asyncio.CancelledError
        self._mail.put(partial(self._pending.append, request))
        try:
            while (order := await request.orders.get()) is None:
                self._mail.put(partial(setattr, request, "outcome", await self._attempt(request)))
        except asyncio.CancelledError:
            self._mail.put(partial(self._withdraw, request))
            raise
        if order.error:
            raise order.error
        return order.value

    async def fail(self, error: BaseException) -> None:
        """Ends with an error that the coroutine gets no chance to catch."""
        self._mail.put(partial(self._finish, Outcome(error=error)))
        await asyncio.Event().wait()

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Runs sync code on the step's thread, and so in the step's transaction."""
        if self._is_closed:
            raise AgentflowError("This code's step has ended, so nothing that it wrote could be rolled back.")
        future: Future[Any] = Future()
        request = making.get()

        def job() -> None:
            if not future.set_running_or_notify_cancel():
                return
            if request and request.is_rolled_back:  # It would commit with whichever step comes next.
                future.set_exception(AgentflowError("The call that started this task has failed, and was rolled back."))
                return
            noted = dict(vars(SyncToAsync.threadlocal))
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)
            finally:  # asgiref notes our loop on this thread, and would run later async steps on it.
                vars(SyncToAsync.threadlocal).clear()
                vars(SyncToAsync.threadlocal).update(noted)

        self._mail.put(job)
        return future

    async def _attempt(self, request: Request) -> Outcome:
        for variable, value in self._variables:
            variable.set(value)
        before = making.set(request)
        try:
            return Outcome(await request.body() if request.body else None)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            return Outcome(error=error)
        finally:
            making.reset(before)

    async def _main(self, main: Callable[[], Awaitable[Any]]) -> None:
        _current.set(self)
        # asgiref's own way to choose the thread of sync_to_async, and so of the async ORM.
        AsyncToSync.executors.current = None
        marker = SyncToAsync.thread_sensitive_context.set(cast(Any, _Marker())).var.get()
        SyncToAsync.context_to_thread_executor[marker] = self
        try:
            end = Outcome(await main())
        except BaseException as error:
            end = Outcome(error=error)
        finally:
            del SyncToAsync.context_to_thread_executor[marker]
        self._mail.put(partial(self._finish, end))

    # The step's side.

    def start(self, main: Callable[[], Awaitable[Any]]) -> None:
        self._task = asyncio.run_coroutine_threadsafe(self._main(main), self._loop)

    @contextmanager
    def driven_by(self, ctx: Context) -> Iterator[None]:
        """What a step that fails has told the coroutine will not commit, so the coroutine ends with it."""
        self._step = ctx
        self._variables = [item for item in copy_context().items() if item[0].name.startswith("agentflow_")]
        try:
            yield
        except BaseException:
            self.close()
            raise

    def next(self, key: str = "") -> Request | None:
        """What the coroutine waits for, or None once it has ended. Of several, it is the one with this key."""
        self._serve(lambda: self._pending or self.end)
        return None if self.end else self._find(key) or self._pending[0]

    def expect(self, key: str) -> Request:
        """The request that was made at this point before. Another task may be about to make it."""
        found = self.next(key)
        if found and found.key != key:
            self._serve(lambda: self._find(key) or self.end, _WAIT_FOR_OTHER_TASKS)
            found = self.next(key)
        if found and found.key == key:
            return found
        if self.end and self.end.error:
            raise self.end.error
        raise _Diverged(
            f"The code no longer does what this run recorded. The record has {key}, where the code now has "
            f"{found.key if found else 'its end'}. Restore the code, or cancel the run."
        )

    def perform(self, request: Request) -> Outcome:
        """Makes the call. The coroutine does not learn of the outcome until `answer`."""
        if request.body is None:
            return Outcome()
        self.has_given_its_key = False
        self._loop.call_soon_threadsafe(request.orders.put_nowait, None)
        self._serve(lambda: request.outcome)
        return cast(Outcome, request.outcome)

    def answer(self, request: Request, outcome: Outcome) -> Entry:
        """Lets the coroutine go on. The entry that this returns would do so again."""
        if request in self._pending:
            self._pending.remove(request)
        copy = Outcome(copied(outcome.value), outcome.error)  # A change in place would be made again by each replay.
        self._loop.call_soon_threadsafe(request.orders.put_nowait, copy)
        if outcome.error:
            return {"key": request.key, "error": failures.dump(outcome.error)}
        if outcome.value is None:
            return {"key": request.key}
        if request.about.get("recurs"):
            if self._values.get(request.key) == outcome.value:
                return {"key": request.key, "same": True}
            self._values[request.key] = outcome.value
        return {"key": request.key, "value": outcome.value}

    def replay(self, journal: Sequence[Entry]) -> None:
        for position, entry in enumerate(journal, 1):
            request = self.expect(entry["key"])
            self.is_replaying = position < len(journal)
            value = self._values[request.key] if "same" in entry else entry.get("value")
            self.answer(request, Outcome(value, failures.load(entry["error"]) if "error" in entry else None))

    def close(self) -> None:
        self._is_closed = True
        if self._task:
            self._task.cancel()

    def _find(self, key: str) -> Request | None:
        return next((request for request in self._pending if request.key == key), None)

    def _withdraw(self, request: Request) -> None:
        request.outcome = request.outcome or Outcome(error=StepTimeout(f"The agent gave up on {request.key}."))
        with suppress(ValueError):
            self._pending.remove(request)

    def _finish(self, end: Outcome) -> None:
        self.end = self.end or end

    def _serve(self, is_done: Callable[[], object], patience: float = float("inf")) -> None:
        checked = started = time.monotonic()
        while not is_done() and time.monotonic() - started < patience:
            if time.monotonic() - checked >= _SECONDS_BETWEEN_CANCEL_CHECKS:  # Each check is a query.
                if self._has_lost_its_step():
                    raise StepTimeout(f"The step {self._step.path!r} ran past its timeout.")
                checked = time.monotonic()
            try:
                job = self._mail.get(timeout=_SECONDS_BETWEEN_CANCEL_CHECKS)
            except Empty:
                continue
            job()

    def _has_lost_its_step(self) -> bool:
        """An atomic step's query would open its transaction, or meet one that the tool has broken."""
        step: Any = self._step
        return bool(time.monotonic() > step._deadline or step._ended if step._atomic else step.cancelled)


class _Marker:
    _exited = False


class _LiveContext:
    """Stands for the context of whichever step has the routine, so it is safe to keep. A loop may not load `user`."""

    def __init__(self, routine: Routine, user: Any) -> None:
        self._routine, self.user = routine, user

    def __getattr__(self, name: str) -> Any:
        self._routine.has_given_its_key |= name == "idempotency_key"
        return getattr(self._routine._step, name)
