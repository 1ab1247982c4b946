"""Gives every refusal one shape: {"code", "detail"}, with "fields" for a 400."""

from collections.abc import Iterator, Mapping
from typing import Any

from django.core.exceptions import RequestDataTooBig, TooManyFieldsSent, TooManyFilesSent
from django.http.multipartparser import MultiPartParserError
from rest_framework import exceptions
from rest_framework.response import Response
from rest_framework.views import exception_handler

from agentflow import errors
from agentflow.models import PendingResponse, Run

GENERAL = "__all__"
MOST_FAULTS = 20


class Refusal(exceptions.APIException):
    """`extra` goes into the body beside the code and the detail."""

    def __init__(self, status: int, code: str, detail: str, **extra: Any) -> None:
        super().__init__(detail, code)
        self.status_code, self.extra = status, extra


def invalid(fields: Mapping[str, list[str]]) -> Refusal:
    shown = {name[:100]: messages for name, messages in list(fields.items())[:MOST_FAULTS]}
    return Refusal(400, "invalid", str(errors.InvalidAnswer(shown)), fields=shown)


def forbidden(permission: str, purpose: str = "This") -> Refusal:
    return Refusal(403, "permission_denied", f"{purpose} needs the permission agentflow.{permission}.")


def too_large(limit: str) -> Refusal:
    return Refusal(413, "too_large", f"The body is past {limit}. Keep large values in a model, and refer to them.")


def handle(error: Exception, context: Any) -> Response | None:
    """DRF's exception handler for our views. It also rolls back the request's transaction, if there is one."""
    error = _translated(error)
    response = exception_handler(error, context)
    if response is not None:
        detail = response.data.get("detail", "") if isinstance(response.data, dict) else ""
        extra = error.extra if isinstance(error, Refusal) else {}
        if response.status_code == 400:
            extra = {"fields": {GENERAL: [detail]}, **extra}
        response.data = {"code": getattr(detail, "code", None) or "refused", "detail": str(detail), **extra}
    return response


def _translated(error: Exception) -> Exception:
    match error:
        case exceptions.ValidationError(detail=detail):
            by_field = detail if isinstance(detail, dict) else {GENERAL: detail}
            return invalid({str(name): list(_messages(part)) for name, part in by_field.items()})
        case errors.InvalidAnswer():
            return invalid(error.fields)
        case errors.UnreadableSecret():  # nothing is wrong with the request, so its sender should repeat it
            return Refusal(503, "unreadable_secret", str(error))
        case errors.InvalidState() | errors.MissingInput():
            return invalid({error.key or GENERAL: [str(error)]})
        case errors.NotAllowed():
            return Refusal(403, "not_allowed", str(error))
        case errors.AlreadyAnswered():
            return Refusal(409, "already_answered", str(error))
        case errors.Conflict():
            return Refusal(409, "conflict", str(error))
        case errors.AgentflowError() | TooManyFieldsSent() | TooManyFilesSent() | MultiPartParserError():
            return invalid({GENERAL: [str(error)]})
        case Run.DoesNotExist() | PendingResponse.DoesNotExist():  # pruned during the request
            return exceptions.NotFound()
        case RequestDataTooBig():
            return too_large("DATA_UPLOAD_MAX_MEMORY_SIZE")
    return error


def _messages(detail: Any) -> Iterator[str]:
    if isinstance(detail, dict | list):
        for part in detail.values() if isinstance(detail, dict) else detail:
            yield from _messages(part)
    else:
        yield str(detail)
