"""The examples on the agent pages run, in order, on a scripted model."""

import json
import re
from decimal import Decimal
from pathlib import Path
from typing import get_args

import pytest
from pydantic_ai.models import KnownModelName

from agentflow.agents import OrmRetriever, Source
from project.shop.models import Order, Product
from tests.agents.scripts import Script, call
from tests.support.factories import StaffFactory, UserFactory

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (DOCS / page).read_text(), re.DOTALL | re.MULTILINE)


@pytest.fixture
def follow(db, settings, monkeypatch):
    """`follow(page, model)` runs the page's Python and returns its variables."""
    monkeypatch.setattr("pydantic_ai.models.ALLOW_MODEL_REQUESTS", False)
    lamp = Product.objects.create(name="Desk lamp", price=45, stock=9)
    for pk, name in enumerate(["ada", "someone else"], 1):
        Order.objects.create(pk=pk, customer=name, product=lamp, quantity=2, status="confirmed", charged=90)

    def follow(page, model):
        settings.AGENTFLOW = {"MODEL": model}
        names = {"customer": UserFactory(username="ada"), "manager": StaffFactory(groups=["managers"])}
        for block in blocks(page, "python"):
            exec(compile(block, page, "exec", dont_inherit=True), names)
        assert model.replies == []
        return names

    return follow


class ListedScript(Script):
    """Has a list price, as the page's model does."""

    system = "openai"
    model_name = "gpt-6.1-terra"


def test_the_agents_page(follow):
    verdict = call("final_result", team="billing", urgent=True)
    helpdesk = [call("look_up", order_id=1), call("refund", order_id=1, amount=20), "We refunded $15."]
    supervisor = [call("triage", prompt="A double charge."), verdict, "Billing."]
    names = follow("how-to/agents.md", ListedScript(*helpdesk, verdict, "Hello, Ada.", "Ada.", *supervisor))
    assert Order.objects.get(pk=1).charged == 75
    assert names["text"] == "We refunded $15."
    assert (names["supervised"].state["answer"], names["supervised"].spent > 0) == ("Billing.", True)


def test_the_agents_page_names_a_current_model():
    [name] = re.findall(r'"MODEL": "(.*?)"', (DOCS / "how-to/agents.md").read_text())
    assert name in get_args(KnownModelName.__value__)


def test_the_skills_page(follow, settings, tmp_path):
    settings.BASE_DIR = tmp_path
    folder = tmp_path / "skills" / "refund-policy"
    folder.mkdir(parents=True)
    (folder / "SKILL.md").write_text(blocks("how-to/skills.md", "markdown")[0])
    (folder / "shares.md").write_text("late: 10%")
    model = Script(call("refund-policy", prompt="Late."), call("read_skill_file", path="shares.md"), "10%", "10%.")
    assert follow("how-to/skills.md", model)["run"].state["answer"] == "10%."
    assert (list(model.offered(1)), model.heard(2)) == (["days_late", "read_skill_file"], ["late: 10%"])


def test_the_orm_page(follow):
    page = "how-to/orm-questions.md"
    query = json.loads(blocks(page, "json")[0])
    model = Script(call("run_query", **query), call("ask_shop", question="?"), call("run_query", **query), "$90.")
    result = follow(page, model)["result"]
    assert (result.query, result.rows) == (query, [{"product__name": "Desk lamp", "spent": Decimal(90)}])
    assert f"# {result.rows}" in blocks(page, "python")[0]
    assert '"spent":"90.00"' in model.heard()[0]


@pytest.mark.usefixtures("follow")
def test_the_references_query():
    model = Script(call("run_query", **json.loads(blocks("reference/agents.md", "json")[0])))
    retriever = OrmRetriever([Source(Order.objects.all(), ["status", "quantity", "product__name"])], model=model)
    assert retriever.retrieve("?").rows == [{"product__name": "Desk lamp", "units": 4}]
