"""One request through pydantic-ai. Only this module and `wire` import it."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import lru_cache
from queue import Empty, SimpleQueue
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from pydantic_ai import direct, exceptions
from pydantic_ai.messages import (
    ModelMessage,
    ModelResponse,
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
from agentflow.event_loop import Loops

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


class Exchange:
    """One request and its response."""

    def __init__(self, model: Any) -> None:
        model = _named(model, frozenset(os.environ.items())) if isinstance(model, str) else model
        if not isinstance(model, Model):
            raise ImproperlyConfigured(f'model takes a pydantic-ai model or "provider:name", not {model!r}.')
        self._model = model
        self._leaves = _leaves(model)
        self._response: ModelResponse | None = None
        self.model_name = model.model_name
        self.received = 0  # characters

    def has_list_price(self) -> bool:
        return all(_list_cost_at(leaf, RequestUsage(input_tokens=1)) is not None for leaf in self._leaves)

    def list_cost(self, tokens_in: int, tokens_out: int) -> Decimal | None:
        """By the response, which knows of cached tokens; else by the dearest model that could have answered."""
        if self._response and self._response.usage.has_values() and (cost := _list_cost(self._response)) is not None:
            return cost
        usage = RequestUsage(input_tokens=tokens_in, output_tokens=tokens_out)
        return max((cost for leaf in self._leaves if (cost := _list_cost_at(leaf, usage)) is not None), default=None)

    def may_be_billed(self, error: BaseException) -> bool:
        """False when the request was refused, or never arrived."""
        unanswered = isinstance(error, StepTimeout) or getattr(error, "phase", None) == "read"
        return unanswered or self.received > 0 or self._response is not None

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
        texts: SimpleQueue[str | None] = SimpleQueue()
        asking = self._request(wire.to_history(instructions, messages), parameters, texts.put)
        request = asyncio.run_coroutine_threadsafe(asking, _loops.get())
        request.add_done_callback(lambda _: texts.put(None))
        try:
            _relay(texts, ctx)
            self._response = request.result()
        finally:
            request.cancel()
        if self._response.finish_reason == "content_filter":
            raise exceptions.ContentFilterError(f"The content filter of model {self.model_name!r} stopped the reply.")
        if self._response.finish_reason == "error":
            raise exceptions.ModelServerError(self.model_name, "The provider ended the reply with an error.")
        return wire.to_message(self._response)

    async def _request(
        self, history: list[ModelMessage], parameters: ModelRequestParameters, on_text: Callable[[Any], None]
    ) -> ModelResponse:
        # The provider's client must not retry by itself: the run's policy and budget have to see every attempt.
        settable = not all("max_retries" in leaf.unsupported_settings for leaf in self._leaves)
        options: dict[str, Any] = {
            "model_request_parameters": parameters,
            "model_settings": ModelSettings(max_retries=0) if settable else None,
        }
        if not all(map(_streams, self._leaves)):
            response = await direct.model_request(self._model, history, **options)
            for piece in replies.pieces_of(response):
                on_text(piece)
            replies.require_whole(response, streamed=False)
            return response
        async with direct.model_request_stream(self._model, history, **options) as stream:
            async for event in stream:
                self.received += 1
                if piece := replies.piece_of(event):
                    on_text(piece)
        replies.require_whole(stream.get(), streamed=True)
        return stream.get()


def _relay(texts: "SimpleQueue[str | None]", ctx: Context | None) -> None:
    """Emits from the step's own thread until the request ends."""
    checked = time.monotonic()
    while True:
        if ctx and time.monotonic() - checked >= SECONDS_BETWEEN_CANCEL_CHECKS:  # Each check is a query.
            if ctx.cancelled:
                # A step that was cancelled instead can record no error, so only a timeout is ever seen.
                raise StepTimeout("The model did not finish its reply within the step's timeout.")
            checked = time.monotonic()
        try:
            text = texts.get(timeout=SECONDS_BETWEEN_CANCEL_CHECKS)
        except Empty:
            continue
        if text is None:
            return
        if ctx and text:
            ctx.emit(text)


def _definition(offer: Offer) -> ToolDefinition:
    return ToolDefinition(name=offer.name, description=offer.description, parameters_json_schema=offer.parameters)
