"""What each route accepts, in its body and in its query string."""

from collections.abc import Mapping
from decimal import Decimal
from difflib import get_close_matches
from itertools import islice
from typing import Any

from django.http import QueryDict
from rest_framework import serializers

from agentflow.api.errors import MOST_FAULTS, invalid
from agentflow.api.fields import Choice, Flag, Json, Match, Object, Text, When, Whole
from agentflow.errors import _suggest
from agentflow.models import PendingResponse, Run

_OPTIONAL: dict[str, Any] = {"required": False, "allow_null": True}
# The acting user comes from authentication alone, so these are read-only, and ignored as DRF ignores any such field.
_READ_ONLY = ("by", "started_by", "user", "username")


class Input(serializers.Serializer[Any]):
    @classmethod
    def from_body(cls, body: Mapping[str, Any]) -> dict[str, Any]:
        """Refuses an unknown field: a misspelt `changes` must not approve the old amount."""
        known = cls._declared_fields
        unknown = islice((name for name in body if name not in known and name not in _READ_ONLY), MOST_FAULTS)
        if faults := {name: [f"There is no such field. {_suggest(name, known)}"] for name in unknown}:
            raise invalid(faults)
        return cls._validated(body)

    @classmethod
    def from_query(cls, query: QueryDict) -> dict[str, Any]:
        """Refuses a misspelt filter, which would widen a list. Other parameters may be the host's, such as a token."""
        known = list(cls._declared_fields)
        for name, values in query.lists():
            if name in known and len(values) > 1:
                raise invalid({name: ["Give this parameter once."]})
            if name not in known and (nearest := get_close_matches(name[:100].lower(), known, n=1, cutoff=0.7)):
                raise invalid({name: [f"There is no such parameter. Did you mean {nearest[0]!r}?"]})
        return cls._validated({name: value for name in known if (value := query.get(name, "").strip())})

    @classmethod
    def _validated(cls, data: Mapping[str, Any]) -> dict[str, Any]:
        serializer = cls(data=data)
        serializer.is_valid(raise_exception=True)
        return dict(serializer.validated_data)


class Start(Input):
    graph = Text(max_length=100)
    input = Object(**_OPTIONAL, help_text="The first state. See the graph's `input_schema`.")
    thread = Text(max_length=200, **_OPTIONAL)
    if_busy = Choice("IfBusy", ("reject", "join", "enqueue", "replace"), default="reject")
    at = When(**_OPTIONAL, help_text="When to start: an ISO 8601 time or duration, or a number of seconds from now.")
    priority = Whole(min_value=-100, max_value=100, **_OPTIONAL, help_text="Higher goes first. The default is 0.")
    lane = Text(max_length=100, allow_blank=True, **_OPTIONAL, help_text="At equal priority, lanes take turns.")


class Resume(Input):
    update = Object(**_OPTIONAL, help_text="Applied through the reducers.")  # type: ignore[assignment]
    step = Flag(default=False, help_text="Pause again after one node.")


class Retry(Input):
    budget = serializers.DecimalField(
        24, 10, coerce_to_string=True, min_value=Decimal(0), **_OPTIONAL, help_text="Replaces the run's limit."
    )


class Stop(Input):
    undo = Flag(default=True, help_text="False leaves in force whatever has not been undone yet.")


class Message(Input):
    graph = Text(max_length=100)
    thread = Text(max_length=200)
    name = Text(max_length=2000, help_text="The `Wait`'s name, or its path where two share a name.")
    value = Json(**_OPTIONAL, help_text="Of the type of the `Wait`'s `into` key.")
    match = Match(allow_blank=True, **_OPTIONAL, help_text="Required by a `Wait` that has a `match`.")


class Fork(Input):
    changes = Object(**_OPTIONAL, help_text="Values that replace the state's, with no reducers.")


class Edit(Fork):
    goto = Text(max_length=100, **_OPTIONAL, help_text="The next node, for a failed or blocked run.")
    keep_key = Flag(default=False, help_text="Keep the idempotency key and `once` results of the attempted step.")


class Answer(Input):
    # No default, or a client that lost this field would approve.
    decision = Text(max_length=100, help_text="One of the keys of the response's `labels`.")
    changes = Object(**_OPTIONAL, help_text="See the response's `schema`.")
    comment = Text(max_length=10_000, allow_blank=True, **_OPTIONAL)


class Names(serializers.ListField):
    child = Text(max_length=255)

    def to_internal_value(self, data: Any) -> list[Any]:
        if isinstance(data, list) and len(data) > 500:  # DRF's max_length would validate every item first
            raise serializers.ValidationError("Name at most 500. Put more people in a group.")
        return super().to_internal_value(data)


class Reassign(Input):
    users = Names(required=False, help_text="Usernames.")
    groups = Names(required=False, help_text="Group names.")
    guests = Names(required=False, help_text="Email addresses of people with no account.")
    assignment = Text(
        max_length=100, required=False, help_text="The question's, as you read it. If it has changed, this is a 409."
    )


class Page(Input):
    cursor = Text(max_length=200, required=False, help_text="From a page's `next` or `previous`.")


class ThreadFilter(Page):
    graph = Text(max_length=100, required=False)
    thread = Text(max_length=200, required=False)


class RunFilter(ThreadFilter):
    status = Choice("RunStatus", Run.Status.values, required=False)


class PendingFilter(ThreadFilter):
    key = Text(max_length=100, required=False)
    status = Choice(
        "ResponseStatus",
        PendingResponse.Status.values,
        required=False,
        help_text="Lists all with this status that were ever put to you, in place of those that you may answer now.",
    )


class Position(Input):
    after = serializers.IntegerField(min_value=0, max_value=2**53 - 1, default=0, help_text="The last `seq` seen.")
