"""What every view shares. Of the host's DRF settings, only authentication and throttling apply."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar
from uuid import UUID

from django.apps import apps
from django.db.models import Model, QuerySet
from django.utils.cache import add_never_cache_headers
from django.utils.module_loading import import_string
from rest_framework.exceptions import NotFound
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from agentflow import access
from agentflow.api import errors, wire
from agentflow.api.inputs import Input
from agentflow.api.outputs import Output
from agentflow.models.audience import is_active

F = TypeVar("F", bound=Callable[..., Any])
M = TypeVar("M", bound=Model)

SIGNED_IN = ()
"""For a route whose rows themselves say who may see them."""


@dataclass(frozen=True)
class Route:
    """One operation. The view enforces it and the OpenAPI schema describes it, so the two cannot drift apart."""

    name: str
    permissions: tuple[str, ...]
    """Any one of them lets a user in."""
    returns: type[Output]
    statuses: tuple[int, ...] = (200,)
    many: bool = False
    body: type[Input] = Input
    query: type[Input] = Input
    headers: Mapping[str, str] = field(default_factory=dict)
    streams: bool = False
    uploads: bool = False
    downloads: bool = False

    def __call__(self, handler: F) -> F:
        vars(handler)["route"] = self
        return handler


class View(APIView):
    http_method_names = ["get", "head", "post"]
    renderer_classes = (wire.Renderer,)
    parser_classes = (wire.Parser, MultiPartParser)  # with the second, DRF accepts a form that middleware has read
    content_negotiation_class = wire.Negotiation
    permission_classes = ()
    versioning_class = None
    schema = import_string("agentflow.api.schema.Schema")() if apps.is_installed("drf_spectacular") else None

    given: dict[str, Any]
    """The validated body of a POST, or query string of a GET."""

    def route_for(self, method: str | None) -> Route:
        name = (method or "").lower()
        if name not in self.http_method_names or not hasattr(self, name):
            self.http_method_not_allowed(self.request)
        route: Route = getattr(self, name).route
        return route

    def check_permissions(self, request: Request) -> None:
        if not is_active(request.user):
            self.permission_denied(request, "Only an active, signed-in user can use this API.")
        wanted = self.route_for(request.method).permissions
        if wanted and not any(access.may(request.user, permission) for permission in wanted):
            raise errors.forbidden(wanted[0])

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        route = self.route_for(request.method)
        if request.method == "POST":
            self.given = route.body.from_body(wire.body_of(request, takes_files=route.uploads))
        else:
            self.given = route.query.from_query(request.query_params)

    def get_exception_handler(self) -> Any:
        return errors.handle

    def finalize_response(self, request: Request, response: Response, *args: Any, **kwargs: Any) -> Response:
        add_never_cache_headers(response)  # a site-wide cache does not vary by a token
        return super().finalize_response(request, response, *args, **kwargs)

    def filters(self, **lookups: str) -> dict[str, Any]:
        """The ORM lookups for those of the named parameters that were given."""
        return {lookup: self.given[name] for name, lookup in lookups.items() if name in self.given}


def require(user: Any, permission: str, purpose: str) -> None:
    if not access.may(user, permission):
        raise errors.forbidden(permission, purpose)


def find(rows: QuerySet[M], id: str) -> M:
    """The same 404 for a row that is hidden as for one that does not exist."""
    try:
        return rows.get(pk=UUID(id.strip()))
    except (ValueError, rows.model.DoesNotExist):  # type: ignore[attr-defined]
        raise NotFound(f"No {rows.model._meta.verbose_name} that you may see has this id.") from None
