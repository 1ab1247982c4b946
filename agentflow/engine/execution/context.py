"""The `ctx` that a step is given."""

import asyncio
import dataclasses
import inspect
import math
import time
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from decimal import Decimal
from typing import Any, TypeVar

from asgiref.sync import sync_to_async
from django.contrib.auth import get_user_model
from django.utils import timezone
from pydantic import BaseModel, TypeAdapter
from pydantic_core import PydanticSerializationError, to_json

from agentflow.conf import setting
from agentflow.engine.db.connections import aside
from agentflow.engine.execution.side_writes import Journal
from agentflow.engine.state.visits import Visit
from agentflow.engine.tree import once
from agentflow.errors import AgentflowError, Conflict, InvalidGraph, InvalidState
from agentflow.graph import parts, policies, validation
from agentflow.graph.codec import Key, dumps, loads
from agentflow.graph.context import Pause, Reasoning, Undoing
from agentflow.graph.functions import evaluate, parameters
from agentflow.graph.nodes import Node
from agentflow.graph.review import APPROVE, Answer, Review
from agentflow.models import Run
from agentflow.models.base import load_rows

T = TypeVar("T")
_ANSWER = TypeAdapter(Answer)
_JSON = Key("result", Any)
_POLL = 0.05
_EVENT_OVERHEAD = 256  # about what an empty event takes

current_step: ContextVar[Run | None] = ContextVar("agentflow_step", default=None)


def refuse_own_thread(graph: str, thread: str | None) -> None:
    """A verb would wait for locks that the calling step's own commit needs."""
    if (own := current_step.get()) and (own.graph, own.thread) == (graph, thread):
        raise Conflict("A step cannot act on its own run or thread. Return an update, or use transaction.on_commit().")


class Asking(Pause):
    def __init__(self, key: str, review: Review) -> None:
        super().__init__(key)
        self.key, self.review = key, review


class StepContext:
    """Implements `agentflow.Context`."""

    def __init__(self, visit: Visit, node: Node, journal: Journal, estimate: Decimal) -> None:
        run = visit.run
        self.run_id, self.thread, self.attempt = run.pk, run.thread, run.attempt + 1
        self.node, self.path = node.name, run._path(node.name)
        self.undoing: Undoing | None = None
        self._visit, self._journal, self._deadline = visit, journal, math.inf
        self._shared = journal.live  # whether other connections can see the run
        self._atomic = node.atomic
        self._memo = run._memo
        self._once = once.results(run)
        self._emitted = 0
        self._reserved = estimate
        self._cost = Decimal(self._memo.cost)
        self._pauses: list[Pause] = []
        self._ended = self._lost = False
        self._polled = 0.0
        self._user: list[Any] = []

    @property
    def _budgeted(self) -> bool:
        return self._visit.run._options.budgeted and not self.undoing

    @property
    def user(self) -> Any:
        if not self._user:
            self._read(self._load_user)
        return self._user[0]

    def _load_user(self) -> None:
        pk = self._visit.run.started_by_id
        self._user = [None if pk is None else load_rows(get_user_model(), [pk]).get(pk)]

    @property
    def idempotency_key(self) -> str:
        return self._visit.run._visit_key

    @property
    def cancelled(self) -> bool:
        now, run = time.monotonic(), self._visit.run
        if self._ended or self._pauses or now > self._deadline:
            return True
        if not self._lost and now - self._polled > _POLL and (self._shared or not _in_event_loop()):
            self._lost = not self._read(Run.objects.filter(pk=run.pk, token=run.token).exists)
            self._polled = time.monotonic()
        return self._lost

    def emit(self, value: Any, *, wait: bool = False) -> None:
        self._check_usable()
        is_object = isinstance(value, BaseModel) or dataclasses.is_dataclass(value)
        try:
            payload = _as_json(value)
            loads(payload)
        except (PydanticSerializationError, ValueError, RecursionError) as error:
            raise InvalidState(f"ctx.emit takes a string, dict, dataclass or pydantic model: {error}") from None
        self._emitted += _EVENT_OVERHEAD + _checked_size(payload, "The value given to ctx.emit")
        if self._emitted > (limit := max(setting("MAX_EMITTED_BYTES"), setting("MAX_STATE_BYTES") + _EVENT_OVERHEAD)):
            raise InvalidState(
                f"This attempt of {self.path!r} has emitted more than MAX_EMITTED_BYTES ({limit:,}). "
                "Emit less, or spread the work over several steps."
            )
        kind = "reasoning" if isinstance(value, Reasoning) else "custom"
        self._journal.add(kind, type(value).__name__ if is_object else "", payload.decode())
        if wait:
            self._journal.wait()

    def once(self, name: str, fn: Callable[[], Any]) -> Any:
        self._check_usable()
        stored = self._once
        if not isinstance(name, str):
            raise InvalidState(f"ctx.once takes a string as its name, not {type(name).__name__}.")
        if name in stored:
            value = _JSON.decode(stored[name]["value"], None)
            return _ready(value) if stored[name].get("awaited") else value
        result = fn()
        if inspect.isawaitable(result):
            return self._keep_later(name, result)
        value = self._keep(name, result)
        self._journal.wait()
        return value

    async def _keep_later(self, name: str, result: Awaitable[Any]) -> Any:
        value = self._keep(name, await result, awaited=True)
        await sync_to_async(self._journal.wait)()  # other steps share the loop
        return value

    def _keep(self, name: str, result: Any, **notes: bool) -> Any:
        plain = _once_result(name, result)
        self._once[name] = entry = {"value": plain, **notes}
        self._journal.add("once", name, entry)
        return _JSON.decode(plain, None)

    def ask(self, key: str, review: Review) -> Answer:
        self._check_usable()
        faults = [*validation.name_faults(key), *validation.review_faults(self._visit.plan, review)]
        if review.check or review.form:
            faults.append("check and form cannot be stored with the question. Use a Review node or a gate.")
        for option in ("quorum", "assign"):
            function = getattr(review, option)
            if callable(function) and set(self._visit.plan.stored_keys(parameters(function))) & set(review.edit):
                faults.append(
                    f"{option} reads a key in edit, and could not follow a change. Use a Review node or a gate."
                )
        if faults:
            raise InvalidGraph(f"ctx.ask({key!r}) is invalid: {' '.join(faults)}")
        if approval := self._memo.approvals.get(key):
            return _ANSWER.validate_python(approval["answer"])
        if review.when and not evaluate(review.when, self._visit.view()):
            return Answer(APPROVE, "", {}, None, timezone.now())
        raise Asking(key, review)

    def spend(self, amount: Decimal | float | str) -> None:
        self._check_open()
        more = policies.amount(amount, "ctx.spend's amount") - self._reserved
        self._reserved, self._cost = Decimal(0), self._cost + more
        self._journal.add("spend", None, more)
        self._journal.wait()

    def _check_open(self) -> None:
        if self._ended:
            raise AgentflowError(f"The context of {self.path!r} was used after its step had ended.")

    def _check_usable(self) -> None:
        self._check_open()
        if self._pauses:
            raise self._pauses[0]

    def _read(self, query: Callable[[], T]) -> T:
        """On the step's own connection if it has one that this thread may use."""
        return aside(query).result() if self._shared and (not self._atomic or _in_event_loop()) else query()


def _as_json(value: Any) -> bytes:
    try:
        return to_json(value, inf_nan_mode="constants", bytes_mode="base64")
    except PydanticSerializationError:
        return to_json(parts.spoken(value), inf_nan_mode="constants", bytes_mode="base64")


def _once_result(name: str, result: Any) -> Any:
    try:
        plain = _JSON.encode(result, load_rows)
    except InvalidState:
        raise InvalidState(
            f"ctx.once({name!r}) was called, but gave a {type(result).__name__} that is not plain JSON, so it was not "
            "stored. Return only strings, numbers, booleans, None, lists and dicts."
        ) from None
    _checked_size(dumps(plain).encode(), f"The result of ctx.once({name!r})")
    return plain


def _in_event_loop() -> bool:
    return asyncio._get_running_loop() is not None


async def _ready(value: Any) -> Any:
    return value


def _checked_size(text: bytes, what: str) -> int:
    if len(text) > (limit := setting("MAX_STATE_BYTES")):
        raise InvalidState(f"{what} is past MAX_STATE_BYTES ({limit:,}).")
    return len(text)
