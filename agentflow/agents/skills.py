"""Skills: instructions and files that an agent can hand a task to, in the Agent Skills format."""

import logging
import os
import re
from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from itertools import islice
from pathlib import Path
from typing import Any, Self

from agentflow import InvalidGraph
from agentflow.agents.skill_file import read_skill_file, read_text, tool_names
from agentflow.agents.tools import Tool

logger = logging.getLogger("agentflow.agents")

READ_TOOL = "read_skill_file"
SKILL_FILE = "SKILL.md"
MAX_FILES_LISTED = 200


class Skill:
    """Runs as a sub-agent, with those of `tools` that `allowed_tools` names and `disallowed_tools` does not."""

    def __init__(
        self,
        name: str,
        description: str,
        instructions: str,
        *,
        allowed_tools: Iterable[str] | None = None,
        disallowed_tools: Iterable[str] = (),
        model: Any = None,
        tools: Iterable[Any] = (),
    ) -> None:
        self.name, self.description, self.instructions = name, description, instructions
        self.allowed_tools = None if allowed_tools is None else _listed(allowed_tools)
        self.disallowed_tools = _listed(disallowed_tools)
        self._tool_name = re.sub(r"[^A-Za-z0-9_-]+", "-", name)[:64]
        self._model = model
        self._tools = tuple(map(Tool, tools))
        self._folder: Path | None = None
        self._files: list[str] = []
        self._warn_of_unknown("allowed-tools", self.allowed_tools or [])
        self._warn_of_unknown("disallowed-tools", self.disallowed_tools)

    def __repr__(self) -> str:
        return f"<Skill {self.name}>"

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, model: Any = None, tools: Iterable[Any] = ()) -> Self:
        """Loads a skill's folder, or its SKILL.md."""
        file = Path(path)
        if file.is_dir():
            file = _skill_file(file) or file / SKILL_FILE
        found = read_skill_file(file)
        skill = cls(
            found.name,
            found.description,
            found.instructions,
            allowed_tools=found.allowed_tools,
            disallowed_tools=found.disallowed_tools,
            model=model,
            tools=tools,
        )
        skill._folder = file.parent.resolve()
        beside = (name for name in _files_in(skill._folder) if name != file.name)
        skill._files = list(islice(beside, MAX_FILES_LISTED))
        return skill

    @classmethod
    def load_all(cls, folder: str | os.PathLike[str], *, model: Any = None, tools: Iterable[Any] = ()) -> list[Self]:
        """Loads each folder in `folder` that holds a SKILL.md, in order of name."""
        folder, tools = Path(folder), tuple(tools)
        if not folder.is_dir():
            raise InvalidGraph(f"The skills in {folder} cannot be loaded: there is no such folder.")
        inside = sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith("."))
        files = list(filter(None, map(_skill_file, inside)))
        if not files and _skill_file(folder):
            raise InvalidGraph(f"{folder} is one skill, not a folder of skills. Use Skill.load for it.")
        if not files:
            pattern = folder.absolute() / "*" / SKILL_FILE
            raise InvalidGraph(f"No skill was found at {pattern}. Give each skill a folder of its own there.")
        return [cls.load(file, model=model, tools=tools) for file in files]

    def _warn_of_unknown(self, key: str, names: list[str]) -> None:
        known = [tool.name for tool in self._tools]
        for name in names if known else ():
            if _without_pattern(name) in (*known, READ_TOOL) and (key == "disallowed-tools" or "(" not in name):
                continue
            near = get_close_matches(_without_pattern(name).lower(), known, n=1, cutoff=0.75)
            if near or not name[:1].isupper():  # `Read` and the like are meant for other programs.
                hint = f"Did you mean {near[0]!r}?" if near else f"Its tools are: {', '.join(known)}."
                logger.warning("Skill %r: %r in %s names none of its tools. %s", self.name, name, key, hint)

    def _permitted_tools(self) -> tuple[Tool, ...]:
        tools = [tool for tool in self._tools if self.allowed_tools is None or tool.name in self.allowed_tools]
        if self._files:
            tools.append(Tool(self._read, name=READ_TOOL))
        barred = set(map(_without_pattern, self.disallowed_tools))  # No pattern is checked, so it bars the whole tool.
        return tuple(tool for tool in tools if tool.name not in barred)

    def _full_instructions(self) -> str:
        if not self._files or all(tool.name != READ_TOOL for tool in self._permitted_tools()):
            return self.instructions
        listing = "\n".join(f"- {name}" for name in self._files)
        return f"{self.instructions}\n\nYou can read these files with read_skill_file, but not run them:\n{listing}"

    def _read(self, path: str) -> str:
        """Returns the text of one of this skill's files. `path` is relative to the skill's folder."""
        assert self._folder is not None
        file = _within(self._folder, path)
        if file is None:
            raise FileNotFoundError(f"This skill has no file {path!r:.200}.")
        return read_text(file)


def _listed(names: Iterable[str]) -> list[str]:
    return tool_names(names) if isinstance(names, str) else list(names)


def _without_pattern(name: str) -> str:
    return name.partition("(")[0]


def _skill_file(folder: Path) -> Path | None:
    return min((path for path in folder.iterdir() if path.name.lower() == SKILL_FILE.lower()), default=None)


def _within(folder: Path, relative: str) -> Path | None:
    """The file, if it lies inside the folder once links are followed, and is not hidden as `.env` is."""
    try:
        file = (folder / relative).resolve(strict=True)
        hidden = any(part.startswith(".") for part in file.relative_to(folder).parts)
    except (OSError, RuntimeError, ValueError):
        return None
    return file if file.is_file() and not hidden else None


def _files_in(folder: Path) -> Iterator[str]:
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for name in sorted(names):
            relative = Path(parent, name).relative_to(folder).as_posix()
            if _within(folder, relative):
                yield relative
