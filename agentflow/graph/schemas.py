"""Reads pydantic's core schemas, and adapts copies of them to storage.

A model ignores the config of what holds it, so what lets it store NaN or any bytes has to be put into its schema.
"""

from base64 import b64decode, b64encode
from collections.abc import Callable, Iterator
from typing import Any

from pydantic import Secret, SecretBytes, SecretStr
from pydantic_core import SchemaSerializer, SchemaValidator, core_schema

Schema = dict[str, Any]

PLAIN = frozenset(
    {"none", "nullable", "bool", "int", "float", "str", "list", "tuple", "dict", "typed-dict", "typed-dict-field"}
)
"""Kinds that JSON says all there is to say about."""

_COLLECTIONS = ("list", "tuple", "set", "frozenset", "deque", "dict", "ordered-dict", "counter", "frozendict")
_FIELDS = ("model-field", "dataclass-field", "typed-dict-field")
_HOLD_SCHEMAS = ("schema", "choices", "steps", "definitions", "fields")
_BINARY = "$base64"


def validator(schema: Any, config: Any) -> SchemaValidator:
    """Reads all that `serializer` writes, and stops at a collection's first bad item of what may be a million."""
    # With what pydantic has already built for a model, its fields would keep their own way.
    return SchemaValidator(_copy(schema, config, _for_reading), config, _use_prebuilt=False)


def serializer(schema: Any, config: Any) -> SchemaSerializer:
    return SchemaSerializer(_copy(schema, config, _for_writing), config, _use_prebuilt=False)


def kinds(schema: Any) -> set[str]:
    return {part["type"] for part in _parts(schema)}


def members(schema: Any) -> set[str]:
    """The kinds that its unions choose between."""
    return {kind for part in _parts(schema) if part["type"] == "union" for kind in kinds(part["choices"])}


def field_names(schema: Any) -> set[str]:
    """Those of its models, dataclasses and typed dicts, with their aliases."""
    parts = list(_parts(schema))
    named = [name for part in parts if isinstance(part.get("fields"), dict) for name in part["fields"]]
    named += [part.get(kind) for part in parts if part["type"] in _FIELDS for kind in ("name", "validation_alias")]
    return {name for name in named if isinstance(name, str)}


def is_masked(kind: Any) -> bool:
    """Whether pydantic writes stars in place of such a value."""
    return isinstance(kind, type) and issubclass(kind, SecretStr | SecretBytes | Secret)


def _is_schema(part: Any) -> bool:
    """Otherwise it is fields or choices by name, or a named tuple's parameter."""
    return isinstance(part.get("type"), str)


def _parts(part: Any) -> Iterator[Schema]:
    if isinstance(part, dict):
        if _is_schema(part):
            yield part
        part = [one for name, one in part.items() if not _is_schema(part) or name.endswith(_HOLD_SCHEMAS)]
    for one in part if type(part) in (list, tuple) else ():
        yield from _parts(one)


def _copy(part: Any, config: Any, adapt: Callable[[Schema, Any, Any], Any], name: Any = None) -> Any:
    """A copy, since a model's schema is shared with the host's own use of it."""
    if type(part) in (list, tuple):
        return type(part)(_copy(one, config, adapt) for one in part)
    if not isinstance(part, dict):
        return part
    if not _is_schema(part):
        return {name: _copy(one, config, adapt, name) for name, one in part.items()}
    config = part.get("config", config)
    copy = {
        label: _copy(one, None if label == "keys_schema" else config, adapt) if label.endswith(_HOLD_SCHEMAS) else one
        for label, one in part.items()
    }
    return adapt(copy, config, part.get("name", name))


def _for_reading(part: Schema, config: Any, name: Any) -> Any:
    if part["type"] in _COLLECTIONS:
        return {**part, "fail_fast": True}
    if part["type"] in _FIELDS:
        read, written = part.get("validation_alias", name), part.get("serialization_alias", name)
        paths = [[read]] if isinstance(read, str) else read if isinstance(read[0], list) else [read]
        return part if [written] in paths else {**part, "validation_alias": [*paths, [written]]}
    if _is_written_as_text(part, config):
        binary = core_schema.chain_schema([core_schema.no_info_plain_validator_function(_from_binary), part])
        either = core_schema.union_schema([part, binary], mode="left_to_right")
        return core_schema.json_or_python_schema(either, part)
    return part


def _for_writing(part: Schema, config: Any, name: Any) -> Any:
    if "config" in part:
        return {**part, "config": {"ser_json_inf_nan": "constants", **part["config"]}}
    if _is_written_as_text(part, config):
        return {**part, "serialization": core_schema.wrap_serializer_function_ser_schema(_to_binary, when_used="json")}
    return part


def _is_written_as_text(part: Schema, config: Any) -> bool:
    """A model writes its bytes as UTF-8. An object stands for those that are not, except as a dict's key."""
    is_bytes = part["type"] == "bytes" and not {"serialization", "ref"} & part.keys()
    return is_bytes and config is not None and config.get("ser_json_bytes", "utf8") == "utf8"


def _to_binary(value: Any, handler: Any) -> Any:
    try:
        if isinstance(value, bytes):
            value.decode()
    except UnicodeDecodeError:
        return {_BINARY: b64encode(value).decode()}
    return handler(value)


def _from_binary(plain: Any) -> bytes:
    if not (isinstance(plain, dict) and plain.keys() == {_BINARY} and isinstance(plain[_BINARY], str)):
        raise ValueError(f'expected text, or {{"{_BINARY}": ...}}')
    return b64decode(plain[_BINARY], validate=True)
