"""What can be read off an agent before it runs: the type of its answer, and the tools that its code names."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Annotated, Any, get_type_hints

from pydantic import BaseModel
from pydantic_ai import DeferredToolRequests, NativeOutput, PromptedOutput, TextOutput, Tool, ToolOutput, toolsets
from typing_extensions import TypedDict, is_typeddict

from agentflow.agents.wrapped import storing
from agentflow.graph.codec import RESERVED, Codec


@dataclass(frozen=True)
class Known:
    """A tool. `types` are its parameters', or None if they cannot be a review's keys."""

    types: dict[str, Any] | None = field(default=None)
    asks: bool = False
    is_external: bool = False


def answer_type(output: Any) -> Any:
    kinds = list(_outputs(output))
    return Any if Any in kinds or not kinds else storing.one_of(kinds)


def _outputs(output: Any) -> Iterator[Any]:
    if isinstance(output, ToolOutput):
        yield from _outputs(output.output)
    elif isinstance(output, NativeOutput | PromptedOutput):
        yield from _outputs(output.outputs)
    elif isinstance(output, TextOutput):
        yield from _outputs(output.output_function)
    elif isinstance(output, Sequence):
        yield from (kind for one in output for kind in _outputs(one))
    elif inspect.isroutine(output):
        yield _hints(output).get("return", Any)
    elif output is not DeferredToolRequests:  # The run waits for those, so they are never its answer.
        yield type(None) if output is None else output


def tools(agent: Any) -> tuple[dict[str, Known], bool]:
    """Those that are known, and whether there may be others, as from an MCP server."""
    found = [pair for toolset in agent.toolsets for pair in _tools(toolset)]
    return dict(pair for pair in found if pair), None in found


def _tools(toolset: Any) -> Iterator[tuple[str, Known] | None]:
    if isinstance(toolset, toolsets.FunctionToolset):
        for name, tool in toolset.tools.items():
            yield name, Known(_types(tool), asks=bool(tool.requires_approval))
    elif isinstance(toolset, toolsets.ExternalToolset):
        yield from ((tool.name, Known(is_external=True)) for tool in toolset.tool_defs)
    elif isinstance(toolset, toolsets.CombinedToolset):
        yield from (pair for part in toolset.toolsets for pair in _tools(part))
    elif isinstance(toolset, toolsets.WrapperToolset):
        yield from (pair and (_renamed(toolset, pair[0]), pair[1]) for pair in _tools(toolset.wrapped))
    else:
        yield None


def _renamed(toolset: Any, name: str) -> str:
    if isinstance(toolset, toolsets.RenamedToolset):
        return next((new for new, old in toolset.name_map.items() if old == name), name)
    return f"{toolset.prefix}_{name}" if isinstance(toolset, toolsets.PrefixedToolset) else name


def _types(tool: Tool[Any]) -> dict[str, Any] | None:
    schema, hints = tool.function_schema, _hints(tool.function)
    if schema.single_arg_name:
        hints = _fields(hints.get(schema.single_arg_name))
    names = schema.json_schema.get("properties", {})
    if not names.keys() <= hints.keys() or any(name in RESERVED or name.startswith("_") for name in names):
        return None
    defaults = {name: one.default for name, one in inspect.signature(tool.function).parameters.items()}
    types = {name: hints[name] | None if defaults.get(name, ...) is None else hints[name] for name in names}
    types = {name: storing.parameter(kind) for name, kind in types.items()}
    return None if Codec(TypedDict("Parameters", types)).faults else types  # type: ignore[operator]


def _fields(kind: Any) -> dict[str, Any]:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return {
            name: Annotated[one.annotation, *one.metadata] if one.metadata else one.annotation
            for name, one in kind.model_fields.items()
        }
    return _hints(kind) if is_dataclass(kind) or is_typeddict(kind) else {}


def _hints(owner: Any) -> dict[str, Any]:
    try:
        return get_type_hints(owner, include_extras=True)
    except (NameError, AttributeError, TypeError):
        return {}
