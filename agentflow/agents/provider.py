"""One request through pydantic-ai. The core runs without this module."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from decimal import Decimal
from functools import lru_cache
from queue import Empty, SimpleQueue
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from pydantic_ai import direct, exceptions
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
)
from pydantic_ai.models import Model, ModelRequestParameters, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.usage import RequestUsage

from agentflow import Context, StepTimeout
from agentflow.agents import replies, wire
from agentflow.agents.messages import Message
from agentflow.agents.schemas import Offer
from agentflow.agents.window import BYTES_A_TOKEN, Window, sendable, tokens_in
from agentflow.event_loop import Loops

MOST_PAUSES = 10
SECONDS_BETWEEN_CANCEL_CHECKS = 0.5
_loops = Loops()
"""Apart from the steps' own, since a model's client is shared by all runs, and a step may block its loop."""


@lru_cache(maxsize=64)
def _named(name: str, environment: frozenset[tuple[str, str]]) -> Model:
    """Cached to keep its connections. A provider reads its key and address from the environment."""
    try:
        return infer_model(name)
    except (exceptions.UserError, ImportError) as error:
        raise ImproperlyConfigured(f"Model {name!r} cannot be used. {error}") from error


def _leaves(model: Model) -> list[Model]:
    if isinstance(model, FallbackModel):
        return [leaf for one in model.models for leaf in _leaves(one)]
    return _leaves(model.wrapped) if isinstance(model, WrapperModel) else [model]


def _streams(model: Model) -> bool:
    if isinstance(model, FunctionModel):
        return model.stream_function is not None
    return model.__class__.request_stream is not Model.request_stream


def _list_cost(response: ModelResponse) -> Decimal | None:
    try:
        return response.cost().total_price if response.usage.cost is None else response.usage.cost
    except (LookupError, ValueError):
        return None


def _list_cost_at(model: Model, usage: RequestUsage) -> Decimal | None:
    return _list_cost(
        ModelResponse(
            [], usage=usage, model_name=model.model_name, provider_name=model.system, provider_url=model.base_url
        )
    )


@dataclass
class Bill:
    """One request that the provider took. Where it gave no counts, they are guessed from the sizes."""

    sent: int  # tokens
    received: int = 0  # characters
    response: ModelResponse | None = None

    @property
    def is_counted(self) -> bool:
        return bool(self.response and self.response.usage.has_values() and not self.response.usage.unmeasured_requests)

    @property
    def tokens(self) -> tuple[int, int]:
        if self.response and self.is_counted:
            return self.response.usage.input_tokens, self.response.usage.output_tokens
        return self.sent, self.received // BYTES_A_TOKEN


class Exchange:
    """One reply. It takes several requests if the conversation is too long, or the model pauses."""

    def __init__(self, model: Any) -> None:
        model = _named(model, frozenset(os.environ.items())) if isinstance(model, str) else model
        if not isinstance(model, Model):
            raise ImproperlyConfigured(f'model takes a pydantic-ai model or "provider:name", not {model!r}.')
        self._model = model
        self._leaves = _leaves(model)
        self.model_name = model.model_name
        self.bills: list[Bill] = []

    def has_list_price(self) -> bool:
        return all(_list_cost_at(leaf, RequestUsage(input_tokens=1)) is not None for leaf in self._leaves)

    def list_cost(self, bill: Bill) -> Decimal | None:
        """By the response, which knows of cached tokens; else by the dearest model that could have answered."""
        if bill.response and bill.is_counted and (cost := _list_cost(bill.response)) is not None:
            return cost
        usage = RequestUsage(input_tokens=bill.tokens[0], output_tokens=bill.tokens[1])
        return max((cost for leaf in self._leaves if (cost := _list_cost_at(leaf, usage)) is not None), default=None)

    def foreseen(self, instructions: str, messages: Sequence[Message], offers: Sequence[Offer]) -> Bill:
        return Bill(tokens_in([], instructions, offers, *wire.texts_to_send(messages)))

    def run(
        self,
        instructions: str,
        messages: Sequence[Message],
        tools: Sequence[Offer],
        output: Offer | None,
        ctx: Context | None,
    ) -> Message:
        parameters = ModelRequestParameters(function_tools=[_definition(tool) for tool in tools])
        if output:
            output_tools = [replace(_definition(output), kind="output")]
            parameters = replace(parameters, output_mode="tool", output_tools=output_tools, allow_text_output=False)
        turns, window = wire.to_turns(instructions, messages), wire.window_after(messages)
        if ctx and ctx.attempt > 1:
            window = _window_of_attempt(ctx, ctx.attempt, window)
        while True:
            history = window.over(turns)
            try:
                response = self._reply(history, parameters, tokens_in(history, instructions, tools, output), ctx)
            except Exception as error:
                if not (narrower := replies.is_overflow(error) and window.narrower(turns)):
                    raise
            else:
                if not (narrower := replies.filled_the_window(response) and window.narrower(turns)):
                    break
            window = narrower
            if ctx and any(bill.received for bill in self.bills):  # Readers drop text only when a new attempt begins.
                _window_of_attempt(ctx, ctx.attempt + 1, window)
                raise exceptions.ModelServerError(self.model_name, "The context window filled up in mid-reply.")
        if response.finish_reason == "content_filter":
            raise exceptions.ContentFilterError(f"The content filter of model {self.model_name!r} stopped the reply.")
        reply = wire.to_message(response)
        return reply if window == Window() else {**reply, "window": asdict(window)}

    def _reply(
        self, history: list[ModelMessage], parameters: ModelRequestParameters, size: int, ctx: Context | None
    ) -> ModelResponse:
        pieces: SimpleQueue[Any] = SimpleQueue()
        asking = self._until_it_ends(history, parameters, size, pieces.put)
        request = asyncio.run_coroutine_threadsafe(asking, _loops.get())
        request.add_done_callback(lambda _: pieces.put(None))
        try:
            _relay(pieces, ctx)
            return request.result()
        finally:
            request.cancel()

    async def _until_it_ends(
        self, history: list[ModelMessage], parameters: ModelRequestParameters, size: int, emit: Callable[[Any], None]
    ) -> ModelResponse:
        reply, pauses = await self._request(history, parameters, size, emit), 0
        try:
            while reply.state == "suspended":
                if pauses == MOST_PAUSES:
                    raise exceptions.UnexpectedModelBehavior(f"The model paused its reply more than {pauses} times.")
                await asyncio.sleep(self._model.continuation_delay(reply) or 0)
                more = await self._request(sendable([*history, reply]), parameters, size + tokens_in([reply]), emit)
                if more.provider_response_id and more.provider_response_id == reply.provider_response_id:
                    del self.bills[-2]  # A job that is polled gives its whole reply and usage each time.
                    reply = more
                else:
                    before = reply.parts if more.model_name == reply.model_name else []  # A fallback starts afresh.
                    reply = replace(more, parts=[*before, *more.parts], usage=reply.usage + more.usage)
                    pauses += 1
        except BaseException:
            with suppress(Exception):
                await self._model.cancel_suspended_response(reply)
            raise
        return reply

    async def _request(
        self, history: list[ModelMessage], parameters: ModelRequestParameters, size: int, emit: Callable[[Any], None]
    ) -> ModelResponse:
        # The provider's client must not retry by itself: the run's policy and budget have to see every attempt.
        settable = not all("max_retries" in leaf.unsupported_settings for leaf in self._leaves)
        options: dict[str, Any] = {
            "model_request_parameters": parameters,
            "model_settings": ModelSettings(max_retries=0) if settable else None,
        }
        history = self._model.prepare_messages(history, parameters)
        streamed = all(map(_streams, self._leaves))
        self.bills.append(bill := Bill(size))
        try:
            if streamed:
                async with direct.model_request_stream(self._model, history, **options) as stream:
                    async for event in stream:
                        bill.received += _length(event)
                        if piece := replies.piece_of(event):
                            emit(piece)
                response = stream.get()
            else:
                response = await direct.model_request(self._model, history, **options)
                bill.received = len(response.text or "")
                for piece in replies.pieces_of(response):
                    emit(piece)
        except Exception as error:
            if not bill.received and getattr(error, "phase", None) != "read":  # It was refused, or never arrived.
                self.bills.pop()
            raise
        bill.response = None if response.state == "incomplete" else response  # Its counts would be its first event's.
        replies.require_whole(response, streamed=streamed)
        return response


def _window_of_attempt(ctx: Context, attempt: int, unless_set: Window) -> Window:
    return Window(**ctx.once(f"window of attempt {attempt}", lambda: asdict(unless_set)))


def _length(event: ModelResponseStreamEvent) -> int:
    match event:
        case PartStartEvent(part=part):
            return len(str(getattr(part, "content", None) or getattr(part, "args", None) or " "))
        case PartDeltaEvent(delta=delta):
            return len(str(getattr(delta, "content_delta", None) or getattr(delta, "args_delta", None) or ""))
    return 0


def _relay(pieces: SimpleQueue[Any], ctx: Context | None) -> None:
    """Emits from the step's own thread until the request ends."""
    checked = time.monotonic()
    while True:
        if ctx and time.monotonic() - checked >= SECONDS_BETWEEN_CANCEL_CHECKS:  # Each check is a query.
            if ctx.cancelled:
                # A step that was cancelled instead can record no error, so only a timeout is ever seen.
                raise StepTimeout("The model did not finish its reply within the step's timeout.")
            checked = time.monotonic()
        try:
            piece = pieces.get(timeout=SECONDS_BETWEEN_CANCEL_CHECKS)
        except Empty:
            continue
        if piece is None:
            return
        if ctx:
            ctx.emit(piece)


def _definition(offer: Offer) -> ToolDefinition:
    return ToolDefinition(name=offer.name, description=offer.description, parameters_json_schema=offer.parameters)
