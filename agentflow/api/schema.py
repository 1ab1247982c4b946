"""Describes the routes to drf-spectacular. It is imported only where that app is installed."""

from typing import Any

from drf_spectacular.extensions import OpenApiSerializerFieldExtension
from drf_spectacular.openapi import AutoSchema
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, OpenApiResponse, inline_serializer
from rest_framework import serializers

from agentflow.api import fields, inputs, outputs, wire
from agentflow.graph.file import ANY_TYPE

PREFIX = "Agentflow"
"""Our components share a namespace with the host's."""

_REFUSALS = {
    400: "The request is malformed or invalid.",
    401: "Nobody is signed in.",
    403: "The user may not do this.",
    404: "There is no such row, or the user may not see it.",
    409: "The status of the run, thread or question forbids this.",
    411: "The body has no Content-Length.",
    413: "The body is too large.",
    415: "The body is not JSON, nor JSON with files.",
    429: "The host's throttle refused it.",
}
_pages: dict[type, Any] = {}


class Schema(AutoSchema):
    @property
    def route(self) -> Any:
        view: Any = self.view
        return view.route_for(self.method)

    def get_operation(self, *args: Any, **kwargs: Any) -> Any:
        operation = super().get_operation(*args, **kwargs)
        if operation and self.route.uploads:
            content = operation["requestBody"]["content"]
            content[wire.MULTIPART] = {
                "schema": {
                    "type": "object",
                    "description": 'Each other part is a file, which the JSON names as `{"upload": "PART"}`.',
                    "properties": {wire.JSON_PART: content[wire.JSON]["schema"]},
                    "required": [wire.JSON_PART],
                    "additionalProperties": {"type": "string", "format": "binary"},
                },
                "encoding": {wire.JSON_PART: {"contentType": wire.JSON}},
            }
        return operation

    def map_parsers(self) -> list[Any]:
        return [wire.JSON]

    def get_operation_id(self) -> str:
        return f"agentflow_{self.route.name}"

    def get_tags(self) -> list[str]:
        return ["agentflow"]

    def get_description(self) -> str:  # type: ignore[override]  # spectacular changes DRF's signature
        wanted = " or ".join(f"`agentflow.{name}`" for name in self.route.permissions)
        return super().get_description() + (f"\n\nPermission: {wanted}." if wanted else "")

    def get_serializer_name(self, serializer: Any, direction: Any) -> str:
        return PREFIX + type(serializer).__name__

    def get_override_parameters(self) -> list[Any]:
        found: list[Any] = [self.route.query] if self.route.query is not inputs.Input else []
        if "{id}" in self.path:
            found.append(OpenApiParameter("id", OpenApiTypes.UUID, OpenApiParameter.PATH))
        for name, description in self.route.headers.items():
            found.append(OpenApiParameter(name, str, OpenApiParameter.HEADER, description=description))
        return found

    def get_request_serializer(self) -> Any:
        return None if self.route.body is inputs.Input else self.route.body

    def get_response_serializers(self) -> Any:
        route = self.route
        shape = _page_of(route.returns) if route.many else route.returns
        found: dict[Any, Any] = {(status, wire.JSON): shape for status in route.statuses}
        if route.downloads:
            found = {(200, ANY_TYPE): OpenApiTypes.BINARY}
        if route.streams:
            found[200, wire.EVENT_STREAM] = OpenApiTypes.STR
            found[204] = OpenApiResponse(description="A stream was asked for, but the run is over and all was sent.")
        for status, description in _REFUSALS.items():
            if self.method == "POST" or status in (400, 401, 403, 429) or (status == 404 and "{" in self.path):
                found[status] = OpenApiResponse(outputs.Error, description)
        return found

    def _is_list_view(self, serializer: Any = None) -> bool:
        return False


def _page_of(shape: type[outputs.Output]) -> Any:
    if shape not in _pages:
        links = {name: serializers.URLField(allow_null=True) for name in ("next", "previous")}
        _pages[shape] = inline_serializer(f"{shape.__name__}Page", {**links, "results": shape(many=True)})
    return _pages[shape]


class ChoiceExtension(OpenApiSerializerFieldExtension):  # type: ignore[no-untyped-call]
    """A named component, since spectacular names inline enums by their fields, and would rename the host's."""

    target_class = fields.Choice

    def get_name(self) -> str:
        return f"{PREFIX}{self.target.component}"

    def map_serializer_field(self, auto_schema: AutoSchema, direction: Any) -> dict[str, Any]:
        return {"type": "string", "enum": self.target.names}


class WhenExtension(OpenApiSerializerFieldExtension):  # type: ignore[no-untyped-call]
    target_class = fields.When

    def map_serializer_field(self, auto_schema: AutoSchema, direction: Any) -> dict[str, Any]:
        texts = [{"type": "string", "format": kind} for kind in ("date-time", "duration")]
        return {"anyOf": [*texts, {"type": "number", "minimum": 0}]}


class JsonExtension(OpenApiSerializerFieldExtension):  # type: ignore[no-untyped-call]
    target_class, match_subclasses = fields.Json, True

    def map_serializer_field(self, auto_schema: AutoSchema, direction: Any) -> dict[str, Any]:
        return {"type": "object", "additionalProperties": {}} if isinstance(self.target, fields.Object) else {}
