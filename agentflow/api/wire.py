"""JSON in and out, the same under any host's DRF settings."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, compress
from typing import Any, NoReturn

from django.conf import settings
from django.core.files.base import ContentFile
from django.http import HttpRequest, UnreadablePostError
from pydantic_core import to_json
from rest_framework import negotiation, parsers, renderers
from rest_framework.exceptions import ParseError
from rest_framework.request import Request

from agentflow.api.errors import Refusal, too_large
from agentflow.api.numbers import Rounded, exact_float
from agentflow.conf import setting

JSON = "application/json"
MULTIPART, JSON_PART = "multipart/form-data", "json"
EVENT_STREAM = "text/event-stream"
MAX_NESTING = 100
_ENVELOPE_BYTES = 64 * 1024
_TOO_DEEP = f"The body is nested more than {MAX_NESTING} levels deep. Flatten it."
_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")


def encode(data: Any) -> bytes:
    """Strict JSON on one line. NaN and the infinities become strings, which a float key also accepts."""
    return to_json(data, inf_nan_mode="strings", fallback=str)


class Renderer(renderers.BaseRenderer):
    media_type, format, charset = JSON, "json", None

    def render(self, data: Any, accepted_media_type: str | None = None, renderer_context: Any = None) -> bytes:
        return b"" if data is None else encode(data)


class Parser(parsers.BaseParser):
    media_type = JSON

    def parse(self, stream: Any, media_type: str | None = None, parser_context: Any = None) -> Any:
        request = parser_context["request"]._request
        if request.content_type == MULTIPART:
            return parsers.DataAndFiles(request.POST, request.FILES)
        _check_length(int(request.META["CONTENT_LENGTH"]))
        if request.content_type == JSON:
            return _decode(stream)
        raise _not_json()


class Negotiation(negotiation.BaseContentNegotiation):
    """Always JSON, so that a client that asked for a stream can still read why it was refused."""

    def select_parser(self, request: Request, parsers: Iterable[parsers.BaseParser]) -> parsers.BaseParser:
        return Parser()

    def select_renderer(self, request: Request, renderers: Any, format_suffix: str | None = None) -> tuple[Any, str]:
        return Renderer(), JSON


def body_of(request: Request, *, takes_files: bool = False) -> Any:
    if "Transfer-Encoding" in request.headers and not request.META.get("CONTENT_LENGTH"):
        # DRF would read it as empty, and the verb would then act without its arguments.
        raise Refusal(411, "length_required", "Send the body with a Content-Length, not in chunks.")
    if request._request.content_type == MULTIPART:
        return _json_part(request._request, takes_files=takes_files)
    return request.data if request.stream is not None else {}


def uploads_of(request: Request) -> dict[str, Any]:
    return {name: upload for name, upload in request._request.FILES.items() if name != JSON_PART}


def _json_part(request: HttpRequest, *, takes_files: bool) -> dict[str, Any]:
    parts: list[tuple[str, Any]] = [*request.POST.lists(), *request.FILES.lists()]
    if not parts:  # Django's test client sends an empty form where it is given no data
        return {}
    if not takes_files:
        raise _not_json()
    names = [name for name, values in parts for _ in values]
    if JSON_PART not in names or set(request.POST) - {JSON_PART}:
        raise _not_json(f" With files, put the JSON in a part named {JSON_PART!r}, and each file in one of its own.")
    _object([(name, None) for name in names])
    part = request.FILES.get(JSON_PART) or ContentFile(request.POST[JSON_PART].encode(errors="surrogatepass"))
    _check_length(part.size or 0)
    return _decode(part)


def _not_json(more: str = "") -> Refusal:
    return Refusal(415, "unsupported_media_type", f"Send the body as JSON, with Content-Type: {JSON}.{more}")


def _check_length(length: int) -> None:
    if (hosts := settings.DATA_UPLOAD_MAX_MEMORY_SIZE) is not None and length > hosts:
        raise too_large(f"DATA_UPLOAD_MAX_MEMORY_SIZE ({hosts:,} bytes)")
    if length > (ours := setting("MAX_STATE_BYTES")) + _ENVELOPE_BYTES:
        raise too_large(f"MAX_STATE_BYTES ({ours:,} bytes)")


def _decode(stream: Any) -> dict[str, Any]:
    try:
        data = json.loads(stream.read(), object_pairs_hook=_object, parse_float=exact_float, parse_constant=_constant)
    except Rounded as error:
        raise ParseError(str(error)) from None
    except RecursionError:
        raise ParseError(_TOO_DEEP) from None
    except (ValueError, UnreadablePostError) as error:
        raise ParseError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(data, dict):
        raise ParseError("The body must be a JSON object.")
    _check_content(data)
    return data


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        [(name, _)] = Counter(name for name, _ in pairs).most_common(1)
        raise ParseError(f"The body gives {name!r:.100} twice. Give it once.")
    return found


def _constant(name: str) -> NoReturn:
    raise ParseError(f'{name} is not valid JSON. Send it as the string "{name}".')


def _check_content(data: dict[str, Any]) -> None:
    level: list[Any] = [data]
    for _ in range(MAX_NESTING):
        parts = [*chain.from_iterable(level), *chain.from_iterable(map(dict.values, _only(level, dict)))]
        if _UNSTORABLE.search("".join(_only(parts, str))):
            raise ParseError("The body holds a NUL character or a lone surrogate. Remove it.")
        if not (level := list(_only(parts, dict, list))):
            return
    raise ParseError(_TOO_DEEP)


def _only(parts: list[Any], *kinds: type) -> Iterator[Any]:
    """Has no loop in Python, since a body can hold a million parts."""
    return compress(parts, map(set(kinds).__contains__, map(type, parts)))
