"""What a provider's reply or error means: whether it can be trusted, and whether to ask again."""

from pydantic_ai import exceptions
from pydantic_ai.messages import (
    ModelResponse,
    ModelResponseStreamEvent,
    PartDeltaEvent,
    PartStartEvent,
    TextPart,
    TextPartDelta,
    ThinkingPart,
    ThinkingPartDelta,
)

from agentflow.agents.messages import storable
from agentflow.graph import outside_errors
from agentflow.graph.context import Reasoning

_PASSING = (
    exceptions.ModelConnectionError,
    exceptions.ModelEmptyResponseError,
    exceptions.ModelInvalidResponseError,
    exceptions.ModelRateLimitError,
    exceptions.ModelRequestTimeout,
    exceptions.ModelServerError,
    exceptions.ModelUnavailableError,
)
# Those that pydantic-ai does not know: Anthropic's, when the prompt leaves no room for `max_tokens`, and llama.cpp's.
_OVERFLOWS = ("exceed context limit", "exceed_context_size_error")


def piece_of(event: ModelResponseStreamEvent) -> str | None:
    """What a model step emits for a stream's event."""
    match event:
        case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return storable(text) or None
        case (
            PartStartEvent(part=ThinkingPart(content=thought))
            | PartDeltaEvent(delta=ThinkingPartDelta(content_delta=thought))
        ):
            return Reasoning(storable(thought)) if thought else None
    return None


def pieces_of(response: ModelResponse) -> list[str]:
    """The same, for a reply that was not streamed."""
    events = (PartStartEvent(index=index, part=part) for index, part in enumerate(response.parts))
    return [piece for event in events if (piece := piece_of(event))]


def require_whole(response: ModelResponse, *, streamed: bool) -> None:
    """Raises a transient error for a reply that broke off, or that the provider gave up on. A paused one passes."""
    name, reason = response.model_name or "", _stop_reason(response)
    if response.state == "suspended" or response.finish_reason == "content_filter":
        return
    # A proxy can close a stream cleanly in mid-reply. Some adapters notice, and the others make up a finish reason.
    is_unconfirmed = streamed and response.provider_url and not reason and not response.usage.has_values()
    if response.state != "complete" or is_unconfirmed:
        raise exceptions.ModelConnectionError(name, "The stream ended before the reply did.", phase="read")
    # A reason that pydantic-ai cannot place, such as Gemini's OTHER, is no natural end either.
    if response.finish_reason == "error" or reason in ("OTHER", "IMAGE_OTHER", "max_messages"):
        raise exceptions.ModelServerError(name, f"The provider gave up on the reply: {reason or 'error'}.")


def filled_the_window(response: ModelResponse) -> bool:
    """pydantic-ai reports this as it does a reply that reached `max_tokens`."""
    return _stop_reason(response) == "model_context_window_exceeded"


def is_overflow(error: BaseException) -> bool:
    """Whether the request was refused as too long for the model."""
    if isinstance(error, exceptions.FallbackExceptionGroup):
        return any(map(is_overflow, error.exceptions))
    status = getattr(error, "status_code", None)
    is_in_words = status == 400 and any(words in str(error) for words in _OVERFLOWS)
    return isinstance(error, exceptions.ModelContextWindowExceededError) or status == 413 or is_in_words


def is_transient(error: BaseException) -> bool:
    if isinstance(error, exceptions.FallbackExceptionGroup):
        return any(map(is_transient, error.exceptions))
    if isinstance(error, exceptions.ModelQuotaExceededError):  # A 429 that no wait cures.
        return False
    is_unreadable = type(error) is exceptions.ModelAPIError  # With no status and no category, it is a garbled reply.
    return is_unreadable or isinstance(error, _PASSING) or outside_errors.is_transient(error)


def _stop_reason(response: ModelResponse) -> str | None:
    """In the provider's own words."""
    return (response.provider_details or {}).get("finish_reason")
