"""Sub-agents, skills and retrievers as tools."""

import json

import pytest

from agentflow import Budget, Review, reviews, runs
from agentflow.agents import Agent, OrmRetriever, Skill, Tool
from tests.agents.scripts import Script, call, invoke
from tests.agents.store.data import SOURCES, total
from tests.bank.models import Account
from tests.support.factories import UserFactory

pytestmark = pytest.mark.usefixtures("db")

PRICE = (10_000, 100_000)  # Each scripted call costs 2.


def open_account(name: str) -> None:
    Account.objects.create(name=name, balance=0)


def look_up() -> str:
    return "Found."


def test_a_sub_agent_gets_one_prompt_and_gives_back_only_its_answer():
    inner, outer = Script(call("final_result", response=[1, 2])), Script(call("counter", prompt="Count."), "Done")
    counter = Agent("counter", inner, instructions="You count.\n\nNever guess.", output=list[int], price=PRICE)
    run = invoke(outer, tools=[counter], price=PRICE)
    assert outer.offered()["counter"].description.endswith("You count.")
    assert (inner.heard(), len(inner.requests[0][0]), outer.heard()) == (["Count."], 1, ["[1,2]"])
    assert (len(run.state["messages"]), run.spent) == (4, 6)


@pytest.mark.parametrize(("decision", "made"), [("approve", 1), ("reject", 0)])
def test_a_review_two_agents_down_pauses_and_resumes_with_no_call_repeated(decision, made):
    models = [
        Script(call(tool, **arguments), "Done")
        for tool, arguments in (
            ("manager", {"prompt": "Open."}),
            ("clerk", {"prompt": "Open."}),
            ("open_account", {"name": "a"}),
        )
    ]
    clerk = Agent("clerk", models[2], tools=[Tool(open_account, approval=Review("Open {name}?"))])
    run = invoke(models[0], tools=[Agent("manager", models[1], tools=[clerk])])
    assert (run.status, run.pending.get().title) == ("waiting", "Open a?")
    reviews.answer(run.pending.get(), decision, by=None)
    assert (runs.advance(run).status, Account.objects.count()) == ("completed", made)
    assert [len(model.requests) for model in models] == [2, 2, 2]


def test_handing_a_task_over_may_need_approval():
    inner, outer = Script("Did it"), Script(call("helper", prompt="Do all."), "Done")
    run = invoke(outer, tools=[Tool(Agent("helper", inner), approval=Review("Hand over?", edit=["prompt"]))])
    reviews.answer(run.pending.get(), by=None, changes={"prompt": "Do half."})
    runs.advance(run)
    assert inner.heard() == ["Do half."]
    assert "Do half." in outer.heard()[0]


@pytest.mark.parametrize(("reply", "told"), [(ValueError("down"), "ValueError: down"), ("", "max_turns=1")])
def test_a_sub_agents_failure_goes_back_to_its_supervisor(reply, told):
    outer = Script(call("helper", prompt="Try."), "It failed")
    assert invoke(outer, tools=[Agent("helper", Script(reply), max_turns=1)]).status == "completed"
    assert told in outer.heard()[0]


def test_a_sub_agents_missing_price_fails_the_run():
    outer = Script(call("helper", prompt="Try."))
    run = invoke(outer, tools=[Agent("helper", Script("Hello"))], price=PRICE, budget=Budget(100))
    assert (run.status, "price=" in run.error) == ("failed", True)


def test_a_budget_covers_sub_agents():
    inner = Script(*[call("look_up")] * 9)
    helper = Agent("helper", inner, tools=[look_up], price=PRICE)
    run = invoke(Script(call("helper", prompt="Try.")), tools=[helper], price=PRICE, budget=Budget(7))
    assert (run.status, run.spent, len(inner.requests)) == ("failed", 6, 2)


def test_a_skill_runs_on_its_callers_model_with_only_its_allowed_tools():
    model = Script(call("audit", prompt="Audit."), call("open_account", name="a"), "Audited", "Done")
    skill = Skill("audit", "Audits.", "Look closely.", allowed_tools=["look_up", "Bash"], tools=[look_up, open_account])
    run = invoke(model, tools=[skill, open_account], price=PRICE)
    assert model.offered(0)["audit"].description == "Audits."
    assert (model.instructions(1), list(model.offered(1))) == ("Look closely.", ["look_up"])
    assert "no tool 'open_account'" in model.heard(2)[0]
    assert (model.heard(3), Account.objects.count(), run.spent) == (["Audited"], 0, 8)


def test_allowed_tools_waive_no_approval():
    tools = [Tool(open_account, approval=Review("Open?"))]
    skill = Skill(
        "open", "Opens.", "", allowed_tools="open_account", model=Script(call("open_account", name="a")), tools=tools
    )
    assert invoke(Script(call("open", prompt="Open.")), tools=[skill]).status == "waiting"
    assert not Account.objects.exists()


def test_a_skill_reads_its_own_files_and_nothing_else(tmp_path):
    folder = tmp_path / "policy"
    (folder / "scripts").mkdir(parents=True)
    (folder / "SKILL.md").write_text("---\nname: policy\ndescription: Knows.\nallowed-tools:\n---\nRead.")
    (folder / "scripts" / "run.py").write_text("print(1)")
    (folder / "logo.png").write_bytes(b"\x89PNG\xff")
    for outside in (tmp_path / "policy-old.txt", folder / ".env"):
        outside.write_text("private")
    (folder / "link.txt").symlink_to(tmp_path / "policy-old.txt")
    (folder / "up").symlink_to(tmp_path)
    refused = ["../policy-old.txt", str(tmp_path / "policy-old.txt"), "link.txt", "up/policy-old.txt", ".env", "", "\0"]
    reads = [call("read_skill_file", path=path) for path in ["scripts/run.py", "logo.png", *refused]]
    inner = Script(reads, "Read")
    invoke(Script(call("policy", prompt="?"), "Done"), tools=Skill.load_all(tmp_path, model=inner))
    assert inner.instructions().endswith(":\n- logo.png\n- scripts/run.py")
    script, logo, *others = inner.heard()
    assert (script, "not UTF-8" in logo) == ("print(1)", True)
    assert ["has no file" in text for text in others] == [True] * len(refused)


COUNT = call("run_query", source="sale", aggregates=[total("count")])


def test_a_retriever_answers_as_the_runs_user_and_its_calls_are_charged(store):
    model = Script(call("query_database", question="How many?"), call("run_query", source="x"), COUNT, "One")
    run = invoke(model, tools=[OrmRetriever(SOURCES)], price=PRICE, by=UserFactory(username="bob"))
    query = {"source": "sale", "aggregates": [{"name": "n", "function": "count"}]}
    assert json.loads(model.heard()[0]) == {"rows": [{"n": 1}], "query": query, "truncated": False}
    assert run.spent == 8


def test_a_retriever_that_gives_up_or_has_no_user_is_a_failed_call(store):
    ask = call("sales", question="?")
    tool = Tool(OrmRetriever(SOURCES, model=Script("No."), max_retries=0), name="sales")
    model = Script(ask, "Sorry", ask, "Sorry")
    invoke(model, tools=[tool])
    assert "NotAllowed" in model.heard()[0]
    runs.invoke("assistant", {"prompt": "Go."}, by=UserFactory())
    assert "no valid query" in model.heard()[0]
