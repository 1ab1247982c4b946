import re

import pytest

from agentflow import InvalidGraph
from agentflow.agents import Skill, Tool
from tests.agents.scripts import Script, call, invoke

CLEAN = """\
---
name: refunds
description: Decides how much to refund.
allowed-tools: look_up refund
---
# Refunds

Be fair.
"""
TOOLS = "allowed-tools: look_up refund"


def write(folder, text, name="refunds"):
    (folder / name).mkdir()
    (folder / name / "SKILL.md").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


SPELLINGS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "byte-order mark": "\ufeff" + CLEAN,
    "blank lines first": "\n\n" + CLEAN,
    "spaces after the dashes": CLEAN.replace("---", "---  "),
    "no-break spaces": CLEAN.replace(": ", ":\xa0"),
    "no final newline": CLEAN.rstrip(),
    "folded": CLEAN.replace("Decides how", ">\n  Decides\n  how"),
    "literal": CLEAN.replace("Decides how", "|\n  Decides\n  how"),
    "quoted": CLEAN.replace("name: refunds", 'name: "refunds"'),
    "other keys": CLEAN.replace(TOOLS, f"{TOOLS}\nlicense: MIT\nmetadata:\n  version: 1.0"),
    "commas": CLEAN.replace(TOOLS, "allowed-tools: look_up, refund,"),
    "flow list": CLEAN.replace(TOOLS, "allowed-tools: [look_up, refund]"),
    "block list": CLEAN.replace(TOOLS, "allowed-tools:\n  - look_up\n  - refund"),
    "underscore": CLEAN.replace("allowed-tools", "allowed_tools"),
    "camel case": CLEAN.replace("allowed-tools", "allowedTools"),
}


@pytest.mark.parametrize("text", SPELLINGS.values(), ids=SPELLINGS)
def test_a_skill_loads_the_same_however_it_was_saved(tmp_path, text, caplog):
    skill = Skill.load(write(tmp_path, text))
    assert (skill.name, skill.description) == ("refunds", "Decides how much to refund.")
    assert (skill.instructions, skill.allowed_tools) == ("# Refunds\n\nBe fair.", ["look_up", "refund"])
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("", None),
        ("allowed-tools:", []),
        ("allowed-tools: []", []),
        ("allowed-tools: Bash(git add:*), Read", ["Bash(git add:*)", "Read"]),
    ],
)
def test_only_an_absent_list_allows_every_tool(tmp_path, line, expected):
    assert Skill.load(write(tmp_path, CLEAN.replace(TOOLS, line))).allowed_tools == expected


def test_a_rule_in_the_body_does_not_end_it(tmp_path):
    assert Skill.load(write(tmp_path, CLEAN + "---\nMore.") / "SKILL.md").instructions.endswith("fair.\n---\nMore.")


BROKEN = {
    "empty": ("", "must begin with front matter"),
    "never closed": ("---\nname: refunds\n", "must begin with front matter"),
    "no name": (CLEAN.replace("name: refunds\n", ""), "has no name"),
    "no description": (CLEAN.replace("Decides how much to refund.", ""), "has no description"),
    "a colon": (CLEAN.replace("Decides", "Use when: it decides"), "line 3.*in quotes"),
    "a control character": (CLEAN.replace("Decides", "\x1b"), r"line 3 holds the control character U\+001B"),
    "not a mapping": ("---\n- a\n---\n", "lines of `key: value`"),
    "a list for a name": (CLEAN.replace("name: refunds", "name: [a]"), "name on line 2 must be text"),
    "a mapping for the tools": (CLEAN.replace(TOOLS, "allowed-tools: {a: b}"), "allowed-tools on line 4"),
    "the tools twice": (CLEAN.replace(TOOLS, f"{TOOLS}\nallowed_tools: all"), "twice.*line 5"),
    "a misspelt restriction": (CLEAN.replace("allowed-tools", "allowed-tool"), "Write allowed-tools"),
    "a misspelt bar": (CLEAN.replace("allowed-tools", "disalowed-tools"), "Write disallowed-tools"),
    "not utf-8": (CLEAN.encode("utf-16"), "save it as UTF-8"),
    "too large": (CLEAN + "x" * 300_000, "larger than 256 KiB"),
}


@pytest.mark.parametrize(("text", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_skill_names_the_file_and_the_cause(tmp_path, text, cause):
    with pytest.raises(InvalidGraph, match=cause) as refusal:
        Skill.load(write(tmp_path, text))
    assert str(tmp_path / "refunds" / "SKILL.md") in str(refusal.value)


def test_a_missing_skill_or_folder_is_named(tmp_path):
    with pytest.raises(InvalidGraph, match=r"SKILL\.md.*No such file"):
        Skill.load(tmp_path)
    with pytest.raises(InvalidGraph, match="no such folder"):
        Skill.load_all(tmp_path / "nowhere")
    with pytest.raises(InvalidGraph, match=re.escape(f"No skill was found at {tmp_path}/*/SKILL.md")):
        Skill.load_all(tmp_path)
    with pytest.raises(InvalidGraph, match=r"Use Skill\.load"):
        Skill.load_all(write(tmp_path, CLEAN))


def test_a_skill_that_bends_the_format_loads_with_warnings(tmp_path, caplog):
    skill = Skill.load(write(tmp_path, f"---\nname: PDF Tools\ndescription: {'x' * 1025}\n---\n"))
    assert skill.name == "PDF Tools"
    assert len(caplog.messages) == 3


def test_load_all_takes_each_skill_folder_in_order(tmp_path):
    for name in ("b", "a", ".hidden"):
        write(tmp_path, CLEAN.replace("refunds", name), name)
    (tmp_path / "assets").mkdir()
    (tmp_path / "README.md").touch()
    assert [skill.name for skill in Skill.load_all(tmp_path)] == ["a", "b"]


GIVEN = [Tool(lambda: None, name=name) for name in ("look_up", "refund")]


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("Decides how", "Ticket #12 decides how", "# on line 3 for a comment"),
        ("Decides how much to refund.", '"Ticket #12" # a real comment', None),
        (TOOLS, "allowed-tools: look_up refnud", "Did you mean 'refund'?"),
        (TOOLS, "allowed-tools: Refund", "Did you mean 'refund'?"),
        (TOOLS, "allowed-tools: pay", "Its tools are: look_up, refund."),
        (TOOLS, "allowed-tools: refund Read Bash(git:*)", None),
        (TOOLS, "disallowed-tools: refunds", "Did you mean 'refund'?"),
        (TOOLS, "denied-tools: refund", "is ignored"),
    ],
)
def test_front_matter_that_does_not_do_what_it_seems_to_gets_a_warning(tmp_path, caplog, old, new, warning):
    Skill.load(write(tmp_path, CLEAN.replace(old, new)), tools=GIVEN)
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


@pytest.mark.parametrize("lines", ["disallowed-tools: refund", f"{TOOLS}\ndisallowedTools: [refund(large)]"])
def test_a_disallowed_tool_is_not_offered(db, tmp_path, lines):
    model = Script(call("refunds", prompt="?"), "No.", "No.")
    invoke(model, tools=[Skill.load(write(tmp_path, CLEAN.replace(TOOLS, lines)), tools=GIVEN)])
    assert list(model.offered(1)) == ["look_up"]
