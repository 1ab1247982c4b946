"""The keys of a state type, and what can be known to be wrong with them before any run."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Annotated, Any, NotRequired, Required, get_args, get_origin, get_type_hints

from pydantic import BaseModel, PydanticUndefinedAnnotation, TypeAdapter
from typing_extensions import is_typeddict

from agentflow.errors import InvalidState, _suggest
from agentflow.graph import schemas, secret
from agentflow.graph.annotations import TransientMarker, append
from agentflow.graph.file import File
from agentflow.graph.key import Keep as Keep
from agentflow.graph.key import Key as Key
from agentflow.graph.key import Lenient
from agentflow.graph.key import Load as Load
from agentflow.graph.plain import dumps as dumps
from agentflow.graph.plain import dumps_exact as dumps_exact
from agentflow.graph.plain import loads as loads

RESERVED = ("state", "ctx")


class Codec:
    """The keys of one state type. `faults` lists what is wrong with the type itself."""

    def __init__(self, state: Any) -> None:
        self.keys: dict[str, Key] = {}
        self.faults: list[str] = []
        if not is_typeddict(state):
            self.faults.append(f"The state must be a TypedDict class, not {state!r}.")
            return
        try:
            hints = get_type_hints(state, include_extras=True)
        except (NameError, AttributeError) as error:
            self.faults.append(f"The state's annotations cannot be resolved: {error}. Import it at module level.")
            return
        for name, hint in hints.items():
            self.keys[name] = key = _read_annotation(name, hint)
            self.faults += _faults(key)

    def key(self, name: Any) -> Key:
        if name not in self.keys:
            raise InvalidState(f"Unknown state key {name!r:.100}. {_suggest(name, self.stored)}", str(name))
        return self.keys[name]

    @cached_property
    def stored(self) -> dict[str, Key]:
        return {name: key for name, key in self.keys.items() if not key.transient}

    @cached_property
    def may_have_details(self) -> bool:
        return any(not schemas.kinds(key.adapter.core_schema) <= schemas.PLAIN for key in self.stored.values())

    @cached_property
    def secrets(self) -> list[str]:
        return [name for name, key in self.stored.items() if key.is_secret]

    @cached_property
    def has_files(self) -> bool:
        return any(key.has_files for key in self.stored.values())

    def files(self, values: Mapping[str, Any]) -> dict[str, File]:
        """The files in these stored values, by id."""
        keys = (key for name, key in self.stored.items() if name in values)
        return {id: file for key in keys for id, file in key.files(values[key.name]).items()}

    def schema(self, names: Iterable[str]) -> dict[str, Any]:
        """The JSON Schema of an object with these keys."""
        keys = [self.stored[name] for name in names if name in self.stored]
        wrapped, definitions = TypeAdapter.json_schemas(
            [(key.name, "validation", key.adapter) for key in keys], schema_generator=Lenient
        )
        properties = {key.name: wrapped[key.name, "validation"]["prefixItems"][0] for key in keys}
        return {"type": "object", "properties": properties, "additionalProperties": False, **definitions}

    def typed(self, values: Mapping[str, Any], load: Load) -> dict[str, Any]:
        """For reading history: what no longer decodes, such as a deleted row, stays plain JSON."""
        result = {}
        for name, plain in values.items():
            try:
                result[name] = self.key(name).decode(plain, load)
            except InvalidState:
                result[name] = loads(dumps(plain))
        return result


def _read_annotation(name: str, hint: Any) -> Key:
    extras: list[Any] = []
    while (origin := get_origin(hint)) in (Annotated, Required, NotRequired):
        hint, *more = get_args(hint)
        extras = more + extras if origin is Annotated else extras
    reducers = [extra for extra in extras if callable(extra) and not isinstance(extra, type)]
    rest = [extra for extra in extras if extra not in reducers and not isinstance(extra, secret.SecretMarker)]
    return Key(
        name,
        Annotated[hint, *rest] if rest else hint,
        reducer=reducers[-1] if reducers else None,
        transient=any(isinstance(extra, TransientMarker) for extra in extras),
        is_secret=any(isinstance(extra, secret.SecretMarker) for extra in extras),
    )


def _faults(key: Key) -> list[str]:
    where = f"State key {key.name!r}"
    if key.name in RESERVED:
        return [f"{where} has a reserved name. Rename it."]
    if key.transient:
        return [f"{where} is Transient, so it cannot have a reducer."] if key.reducer else []
    if masked := _masked(key.annotation):
        return [f"{where} holds a {masked}, which pydantic writes as stars. Use agentflow's Secret[...] on the key."]
    try:
        key.adapter.rebuild()  # names a type that is still undefined, where the schema's own error does not
        is_list = key.schema.get("type") == "array"
    except PydanticUndefinedAnnotation as error:
        return [f"{where} cannot be resolved: {error.message}. Import it at module level."]
    except Exception as error:  # pydantic raises several unrelated classes for a type that it cannot handle
        if "typing_extensions.TypedDict" in str(error):
            return [f"{where} holds a TypedDict from typing. On Python 3.11, import TypedDict from typing_extensions."]
        cause = str(error).splitlines()[0].partition(". Set ")[0]
        return [f"{where} cannot be stored: {cause}. Use Ref[...] for a model, or Transient[...] for a live object."]
    return [f"{where} uses append, so its type must be a list."] if key.reducer is append and not is_list else []


def _masked(kind: Any, within: tuple[Any, ...] = ()) -> str | None:
    """The name of a type that every value of this one holds, and that no serializer of the host's could reveal."""
    if schemas.is_masked(get_origin(kind) or kind):
        return str((get_origin(kind) or kind).__name__)
    if not (isinstance(kind, type) and issubclass(kind, BaseModel)) or kind in within:
        return None
    hooks = kind.__pydantic_decorators__
    if hooks.field_serializers or hooks.model_serializers or kind.model_config.get("json_encoders"):
        return None
    needed = (one.annotation for one in kind.model_fields.values() if one.is_required() and not one.metadata)
    return next(filter(None, (_masked(one, (*within, kind)) for one in needed)), None)
