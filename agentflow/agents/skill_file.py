"""Reads a SKILL.md: YAML front matter between two lines of dashes, then Markdown."""

import logging
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from agentflow import InvalidGraph
from agentflow.agents.extra import needs_extra

logger = logging.getLogger("agentflow.agents")

MAX_FILE_BYTES = 256 * 1024
MAX_DESCRIPTION = 1024

_FRONT_MATTER = re.compile(r"\s*^---[ \t]*\n(.*?)^(?:---|\.\.\.)[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_STANDARD_NAME = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")
_TOOL = re.compile(r"[^\s,()]+(?:\([^)]*\))?")  # `Bash(git add:*)` is one entry
_COMMENT = re.compile(r"[ \t]+#")
_RESTRICTIONS = {"allowedtools": "allowed-tools", "disallowedtools": "disallowed-tools"}


@dataclass(frozen=True)
class SkillFile:
    name: str
    description: str
    instructions: str
    allowed_tools: list[str] | None
    disallowed_tools: list[str]
    warnings: list[str]


def read_text(path: Path) -> str:
    """Raises ValueError, with a cause that does not reveal where the file lies."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES // 1024} KiB")
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8 text: save it as UTF-8") from None
    except OSError as error:
        raise ValueError(f"it cannot be read: {error.strerror}") from None


def tool_names(text: str) -> list[str]:
    return _TOOL.findall(text)


def read_skill_file(path: Path) -> SkillFile:
    try:
        found = _parse(read_text(path))
    except ValueError as error:
        raise InvalidGraph(f"The skill in {path} cannot be loaded: {error}.") from None
    for warning in found.warnings:
        logger.warning("%s: %s", path, warning)
    # Published skills break these rules of the format, and work all the same.
    if not _STANDARD_NAME.fullmatch(found.name):
        logger.warning("%s: the name should be 1 to 64 lowercase letters, digits and single hyphens.", path)
    if found.name != path.absolute().parent.name:
        logger.warning("%s: the name %r should be that of its folder.", path, found.name)
    if len(found.description) > MAX_DESCRIPTION:
        logger.warning("%s: the description should be at most %d characters.", path, MAX_DESCRIPTION)
    return found


def _parse(text: str) -> SkillFile:
    parts = _FRONT_MATTER.match(text)
    if not parts:
        raise ValueError("it must begin with front matter: a line of ---, name and description, and another ---")
    # The blank lines keep YAML's line numbers true. Copied text has no-break spaces, which it does not take for spaces.
    front_matter = "\n" * text.count("\n", 0, parts.start(1)) + parts[1].replace("\xa0", " ")
    entries = _entries(front_matter)
    name, description = (_required(entries, key) for key in ("name", "description"))
    warnings = [
        f"YAML takes the # on line {node.end_mark.line + 1} for a comment, so the {key} ends there. Put it in quotes."
        for key in ("name", "description")
        if (node := entries[key]).style is None and _COMMENT.match(front_matter, node.end_mark.index)
    ]
    for key in sorted(entries.keys() - _RESTRICTIONS.keys()):
        for near in get_close_matches(key, _RESTRICTIONS, n=1, cutoff=0.9):  # It would silently lift the restriction.
            raise ValueError(f"the key {key!r} is unknown. Write {_RESTRICTIONS[near]}")
        if key.endswith("tools"):
            warnings.append(f"the key {key!r} is ignored. Write allowed-tools or disallowed-tools.")
    lists = {spelt: _names(entries[key], spelt) for key, spelt in _RESTRICTIONS.items() if key in entries}
    allowed, disallowed = lists.get("allowed-tools"), lists.get("disallowed-tools", [])
    return SkillFile(name, " ".join(description.split()), parts[2].strip(), allowed, disallowed, warnings)


def _entries(front_matter: str) -> dict[str, Any]:
    """YAML nodes by key. They are never made into objects, so `name: 2048` stays text and no tag runs anything."""
    with needs_extra():
        import yaml
    try:
        root = yaml.compose(front_matter, Loader=yaml.SafeLoader)
    except yaml.reader.ReaderError as error:
        line = front_matter.count("\n", 0, error.position) + 1
        raise ValueError(f"line {line} holds the control character U+{error.character:04X}. Remove it") from None
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or type(error).__name__
        where = f" on line {mark.line + 1}" if mark else ""
        hint = ". Put text that holds a colon in quotes" if "mapping values" in problem else ""
        raise ValueError(f"its front matter is not valid YAML{where}: {problem}{hint}") from None
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("its front matter must be lines of `key: value`, with name and description")
    entries = {}
    for key, value in root.value:
        plain_key = re.sub(r"[-_\s]", "", _text(key, "a key").lower())
        if plain_key in entries:
            raise ValueError(f"{key.value} is given twice, the second time on line {key.start_mark.line + 1}")
        entries[plain_key] = value
    return entries


def _text(node: Any, what: str) -> str:
    if node.id != "scalar":
        raise ValueError(f"{what} on line {node.start_mark.line + 1} must be text, not a {node.id}")
    return "" if node.tag.endswith(":null") else str(node.value).strip()


def _required(entries: dict[str, Any], key: str) -> str:
    if key not in entries or not (text := _text(entries[key], key)):
        raise ValueError(f"its front matter has no {key}. Add a line `{key}: ...`")
    return text


def _names(node: Any, key: str) -> list[str]:
    items = node.value if node.id == "sequence" else [node]
    return [name for item in items for name in tool_names(_text(item, key))]
