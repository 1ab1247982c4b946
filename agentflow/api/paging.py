"""Cursor pages: {"next", "previous", "results"}."""

from collections.abc import Callable, Sequence
from typing import Any

from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from rest_framework.exceptions import NotFound
from rest_framework.pagination import Cursor, CursorPagination
from rest_framework.request import Request
from rest_framework.response import Response

from agentflow.api.errors import invalid
from agentflow.api.outputs import Output

PAGE_SIZE = 50


class _Pager(CursorPagination):
    def __init__(self, check_position: Callable[[str], object], ordering: str = "pk") -> None:
        self.check_position, self.ordering, self.page_size = check_position, ordering, PAGE_SIZE

    def decode_cursor(self, request: Request) -> Cursor | None:
        if not request.query_params.get("cursor", "").strip():
            return None
        try:
            cursor: Any = super().decode_cursor(request)
            if cursor.position is not None:
                self.check_position(cursor.position)
        except (NotFound, ValueError, ValidationError):
            raise invalid({"cursor": ["This is not a cursor of this list. Follow `next` or `previous`."]}) from None
        return Cursor(*cursor)


def respond(
    shape: type[Output], rows: Any, *, next: str | None = None, previous: str | None = None, **context: Any
) -> Response:
    return Response({"next": next, "previous": previous, "results": shape(rows, many=True, context=context).data})


def page(request: Request, shape: type[Output], rows: QuerySet[Any], *, newest_first: bool) -> Response:
    """A page of a table, whose primary keys rise with time."""
    key = rows.model._meta.pk
    pager = _Pager(lambda position: key.run_validators(key.to_python(position)), "-pk" if newest_first else "pk")
    found = pager.paginate_queryset(rows, request)
    return respond(shape, found, next=pager.get_next_link(), previous=pager.get_previous_link(), request=request)


def page_of_sequence(
    request: Request, shape: type[Output], rows: QuerySet[Any], keys: Sequence[Any], **context: Any
) -> Response:
    """A page of the rows with these keys, in their order. The sequence may only grow at its end."""
    pager: Any = _Pager(int)
    pager.base_url, cursor = request.build_absolute_uri(), pager.decode_cursor(request)
    start = min(max(int(cursor.position or 0), 0), len(keys)) if cursor else 0
    end = start + PAGE_SIZE
    wanted = [rows.model._meta.pk.to_python(key) for key in keys[start:end]]
    found = rows.in_bulk(wanted)

    def link(index: int) -> Any:
        return pager.encode_cursor(Cursor(0, False, max(index, 0)))

    return respond(
        shape,
        [found[key] for key in wanted if key in found],
        next=link(end) if end < len(keys) else None,
        previous=link(start - PAGE_SIZE) if start else None,
        request=request,
        **context,
    )
