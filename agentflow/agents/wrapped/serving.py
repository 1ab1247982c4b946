"""The request that a model step really sends, under the same rules as `Agent`'s, and what it costs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from decimal import Decimal
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from pydantic_ai import exceptions
from pydantic_ai.messages import ModelMessage, ModelResponse, TextPart
from pydantic_ai.models import CompletedStreamedResponse, Model, ModelRequestParameters, StreamedResponse
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.wrapper import WrapperModel
from pydantic_ai.settings import ModelSettings

from agentflow.agents import provider, replies, window, wire
from agentflow.agents.llm import SMALLEST_ESTIMATE
from agentflow.agents.override import overriding_model
from agentflow.agents.provider import Bill, Exchange
from agentflow.agents.wrapped.turn import Turn


def override() -> Model | None:
    return None if overriding_model() is None else Exchange(overriding_model())._model


class Served(WrapperModel):
    """Streams the reply to the run's events, whether or not the agent streams, and hands it on only when whole."""

    def __init__(self, model: Model, turn: Turn) -> None:
        super().__init__(override() or model)
        self._turn = turn
        self._parameters: ModelRequestParameters | None = None

    async def request(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
    ) -> ModelResponse:
        turn, turns, ctx = self._turn, window.turns_of(messages), self._turn.routine.ctx
        _require_price(turn, self.wrapped)
        # The provider's client must not retry by itself: the run's policy and budget have to see every attempt.
        if not all("max_retries" in leaf.unsupported_settings for leaf in provider._leaves(self.wrapped)):
            model_settings = {"max_retries": 0, **(model_settings or {})}
        while True:
            history = turn.window.over(turns)
            try:
                response = await self._send(history, model_settings, model_request_parameters)
            except Exception as error:
                if not (narrower := replies.is_overflow(error) and turn.window.narrower(turns)):
                    raise
                turn.window = narrower
                continue
            if not (narrower := replies.filled_the_window(response) and turn.window.narrower(turns)):
                return response
            turn.window = narrower
            charge(turn, history, response)
            if response.parts:  # Readers drop text only when a new attempt begins.
                provider._window_of_attempt(ctx, ctx.attempt + 1, narrower)
                raise exceptions.ModelServerError(self.model_name, "The context window filled up in mid-reply.")

    @asynccontextmanager
    async def request_stream(
        self,
        messages: list[ModelMessage],
        model_settings: ModelSettings | None,
        model_request_parameters: ModelRequestParameters,
        run_context: Any = None,
    ) -> AsyncIterator[StreamedResponse]:
        response = await self.request(messages, model_settings, model_request_parameters)
        parameters = self._parameters or model_request_parameters
        yield CompletedStreamedResponse(response, model_request_parameters=parameters, replay_events=True)

    async def _send(
        self, history: list[ModelMessage], settings: ModelSettings | None, parameters: ModelRequestParameters
    ) -> ModelResponse:
        turn, model, bill = self._turn, self.wrapped, Bill(0)
        is_streamed = _streams(model)
        try:
            if is_streamed:
                async with model.request_stream(history, settings, parameters) as stream:
                    async for event in stream:
                        bill.received += provider._length(event)
                        if piece := replies.piece_of(event):
                            turn.routine.ctx.emit(piece)
                response, self._parameters = stream.get(), stream.model_request_parameters
            else:
                response = await model.request(history, settings, parameters)
                for piece in replies.pieces_of(response):
                    turn.routine.ctx.emit(piece)
            bill.response = None if response.state == "incomplete" else response
            replies.require_whole(response, streamed=is_streamed)
        except Exception as error:
            if bill.received or bill.response or getattr(error, "phase", None) == "read":
                bill.sent = _size(history, parameters)
                turn.unspent += turn.spec.llm._cost(Exchange(model), bill) or 0
            raise
        if response.finish_reason == "content_filter" and response.tool_calls:  # pydantic-ai would make them.
            charge(turn, history, response)
            raise exceptions.ContentFilterError(f"The content filter of model {model.model_name!r} stopped the reply.")
        if response.state == "complete" and not response.tool_calls and not (response.text or "").strip():
            # pydantic-ai would take white space as the answer, where it asks again after an empty reply.
            response.parts = [part for part in response.parts if not isinstance(part, TextPart)]
        response.parts = wire._with_distinct_ids(response.parts)
        return response


def _streams(model: Model) -> bool:
    if isinstance(model, FallbackModel):  # It judges only replies that are not streamed.
        return not model._predicates.response_handlers and all(map(_streams, model.models))
    return _streams(model.wrapped) if isinstance(model, WrapperModel) else provider._streams(model)


def is_budgeted(turn: Turn) -> bool:
    return getattr(turn.routine.ctx, "_budgeted", False)


def _require_price(turn: Turn, model: Model) -> None:
    needs_one = is_budgeted(turn) and turn.spec.llm.price is None and overriding_model() is None
    if needs_one and not Exchange(model).has_list_price():
        raise ImproperlyConfigured(
            f"The price of model {model.model_name!r} is unknown, so a budget cannot count its calls. "
            "Give from_pydantic price=(input, output), per million tokens."
        )


def charge(turn: Turn, history: list[ModelMessage], response: ModelResponse) -> Decimal | None:
    """Returns the cost, or None if it is unknown or only guessed."""
    bill = Bill(0, len(response.text or ""), response)
    if not bill.is_counted and turn.last_request:  # A provider that reports no usage still bills for it.
        bill.sent = _size(history, turn.last_request.model_request_parameters)
    cost = _cost(turn, bill)
    turn.unspent += cost or 0
    return cost if bill.is_counted else None


def estimate(turn: Turn, history: list[ModelMessage]) -> Decimal:
    """What to reserve: the price of sending this with the last request's tools, or that one's cost if it is more."""
    sent = turn.window.over(window.turns_of(history))
    sending = turn.last_request and _cost(turn, Bill(_size(sent, turn.last_request.model_request_parameters)))
    return max(sending or Decimal(0), turn.last_cost or Decimal(0), SMALLEST_ESTIMATE)


def _cost(turn: Turn, bill: Bill) -> Decimal | None:
    return turn.spec.llm._cost(Exchange(turn.last_model), bill) if turn.last_model else None


def _size(history: list[ModelMessage], parameters: ModelRequestParameters) -> int:
    tools = [*parameters.function_tools, *parameters.output_tools]
    instructions = [part.content for part in parameters.instruction_parts or ()]
    return window.tokens_in(history, *instructions, [(one.description, one.parameters_json_schema) for one in tools])
