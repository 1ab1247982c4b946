"""Serializer fields that are strict about types, and that ignore the host's DRF formats."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from rest_framework import ISO_8601, serializers

from agentflow.api.times import from_iso
from agentflow.errors import _suggest


class Text(serializers.CharField):
    def to_internal_value(self, data: Any) -> str:
        if not isinstance(data, str):
            self.fail("invalid")
        return super().to_internal_value(data)


class Match(Text):
    """Text, or a whole number. A fraction's text would not be the one that was sent: 1.50 is read as 1.5."""

    def to_internal_value(self, data: Any) -> str:
        return super().to_internal_value(str(data) if type(data) is int else data)


class Flag(serializers.BooleanField):
    def to_internal_value(self, data: Any) -> bool:
        if not isinstance(data, bool):
            self.fail("invalid")
        return data


class Whole(serializers.IntegerField):
    def to_internal_value(self, data: Any) -> int:
        if type(data) is not int:
            self.fail("invalid")
        return data


class Choice(Text):
    """One of some names. `component` names the set in the OpenAPI schema."""

    def __init__(self, component: str, names: Iterable[str], **options: Any) -> None:
        super().__init__(**options)
        self.component, self.names = component, list(names)

    def to_internal_value(self, data: Any) -> str:
        if (name := super().to_internal_value(data)) not in self.names:
            raise serializers.ValidationError(f"It cannot be {name!r:.100}. {_suggest(name, self.names)}")
        return name


class Json(serializers.Field[Any, Any, Any, Any]):
    """Any JSON value, passed on as it is."""

    def to_internal_value(self, data: Any) -> Any:
        return data

    def to_representation(self, value: Any) -> Any:
        return value


class Object(Json):
    def to_internal_value(self, data: Any) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise serializers.ValidationError("Expected a JSON object of state keys and their values.")
        return data


class Moment(serializers.DateTimeField):
    def __init__(self, **options: Any) -> None:
        super().__init__(format=ISO_8601, **options)

    def enforce_timezone(self, value: Any) -> Any:
        # Under USE_TZ=False a stored time is naive, and in the process's zone, which Django sets to TIME_ZONE.
        return value.astimezone()


class When(serializers.Field[Any, Any, Any, Any]):
    """A time or a duration. The verb refuses whatever else is not a number of seconds."""

    def to_internal_value(self, data: Any) -> Any:
        try:
            return from_iso(data) if isinstance(data, str) else data
        except ValueError as error:
            raise serializers.ValidationError(str(error)) from None


class Amount(serializers.CharField):
    """A decimal as text, with no trailing zeros."""

    def to_representation(self, value: Any) -> str:
        return f"{Decimal(value).normalize():f}"


class Username(serializers.CharField):
    def to_representation(self, value: Any) -> str:
        return str(value.get_username())
