"""What a model is told: the tools on offer, and what was wrong with its arguments."""

import inspect
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

from pydantic import ConfigDict, PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, ValidationError

from agentflow.errors import InvalidGraph

MAX_FAULTS_SHOWN = 10


@dataclass(frozen=True)
class Offer:
    """One tool, as the model sees it."""

    name: str
    description: str
    parameters: dict[str, Any]


class Parameters:
    """Named, typed values that a model fills in."""

    def __init__(self, owner: str, types: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> None:
        def collect(**arguments: Any) -> dict[str, Any]:
            return arguments

        # Pydantic validates a signature as well as a class, and a signature puts no limits on the names.
        collect.__annotations__ = dict(types)
        collect.__signature__ = keyword_signature(types, defaults or {})  # type: ignore[attr-defined]
        self.types = types
        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(cast(Any, collect), config=ConfigDict(allow_inf_nan=False))
            self._adapter.rebuild()  # names a type that is still undefined, where the schema's own error does not
            self.schema = self._adapter.json_schema()
        except PydanticUndefinedAnnotation as error:
            raise InvalidGraph(f"{owner} cannot be resolved: {error.message}. Import it at module level.") from None
        except PydanticUserError as error:
            cause = str(error).splitlines()[0].partition(". Set ")[0]
            raise InvalidGraph(f"{owner} must use types that a model can write as JSON. {cause}.") from None
        if '"x-model' in json.dumps(self.schema, default=str):
            raise InvalidGraph(
                f"{owner} cannot hold a Ref, since the model could then pick any row. "
                "Take the key as an int or a str, and look the row up with ctx.user."
            )

    def parse(self, text: str) -> dict[str, Any]:
        """Every value, defaults included. Raises pydantic's ValidationError."""
        arguments: dict[str, Any] = self._adapter.validate_json(text)
        return arguments


def keyword_signature(names: Mapping[str, Any], defaults: Mapping[str, Any]) -> inspect.Signature:
    kind, empty = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.empty
    return inspect.Signature(
        [inspect.Parameter(name, kind, default=defaults.get(name, empty), annotation=names[name]) for name in names]
    )


def explain(error: ValidationError) -> str:
    faults = error.errors(include_url=False, include_input=False)[:MAX_FAULTS_SHOWN]
    lines = (f"{'.'.join(map(str, fault['loc'])) or 'arguments'}: {fault['msg']}" for fault in faults)
    return f"Invalid arguments. {'; '.join(lines)}."
