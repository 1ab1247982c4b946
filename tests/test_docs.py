"""The manual's Python examples run, page by page, and its links lead somewhere."""

import re
import sys
from importlib import import_module
from types import ModuleType

import pytest

from tests import bank
from tests.released.interface import MODULES
from tests.support.factories import AccountFactory, UserFactory
from tests.support.processes import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# These need a scripted model or a web server, so they are run beside the tests of their subject.
RUN_ELSEWHERE = {"agents.md", "pydantic-ai.md", "skills.md", "orm-questions.md", "http.md"}
EXAMPLE = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.name not in RUN_ELSEWHERE and EXAMPLE.search(page.read_text())], ids=name
)
def test_the_examples_run(page, db, monkeypatch, settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path
    module = ModuleType("example")
    for alias, real in (("example", module), ("bank", bank), ("bank.flows", module), ("bank.models", bank.models)):
        monkeypatch.setitem(sys.modules, alias, real)
    vars(module).update(INSTALLED_APPS=[], DATABASES={"default": {}}, urlpatterns=[])
    if page.name != "tutorial.md":  # which makes its own
        vars(module).update(
            account=AccountFactory(name="Acme", balance=10_000),
            clerk=UserFactory(username="clerk"),
            ana=UserFactory(username="ana", groups=["managers"]),
            ben=UserFactory(username="ben", groups=["managers"]),
            cfo=UserFactory(username="cfo", groups=["directors"]),
        )
    text = page.read_text()
    for example in EXAMPLE.finditer(text):
        if example[1].startswith("# bank/models.py"):  # tests.bank stands in here, and tests/release uses the real one
            continue
        at_its_line = "\n" * text.count("\n", 0, example.start(1)) + example[1]
        exec(compile(at_its_line, page, "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_the_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", EXAMPLE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]


@pytest.mark.parametrize("module", [f"agentflow{name}" for name in (*MODULES, ".admin", ".models")])
def test_the_reference_lists_exactly_what_is_exported(module):
    text = (ROOT / "docs/reference/interface.md").read_text()
    rows = re.findall(rf"^\| `{re.escape(module)}` \|(.*?)\|", text, re.MULTILINE)
    listed = set(re.findall(r"`(\w+)`", "".join(rows)))
    # Durability is left out of __all__, since importing it needs the extra `llm`.
    assert listed - {"Durability"} == set(import_module(module).__all__)
