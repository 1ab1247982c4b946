"""Files that come with a prompt."""

from base64 import b64encode
from decimal import Decimal

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile
from pydantic_ai import Agent, BinaryContent, RunContext, Tool
from pydantic_ai.messages import UserPromptPart

from agentflow import Budget, Review, reviews, runs
from agentflow.models import Checkpoint
from tests.agents.scripts import Script, call
from tests.agents.wrapped.helpers import answer, booked, pay, wrap
from tests.inbox.reading import read
from tests.support.factories import UserFactory

pytestmark = pytest.mark.django_db
PHOTO = b"\x89PNG, torn" * 30_000


@pytest.fixture(autouse=True)
def media(settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path


def photo(data=PHOTO):
    return SimpleUploadedFile("coat.png", data, "image/png")


def prompts(model):
    """Those of the last request, with each file as its type and bytes."""
    parts = [part for message in model.requests[-1][0] for part in message.parts if isinstance(part, UserPromptPart)]
    items = [one for part in parts for one in ([part.content] if isinstance(part.content, str) else part.content)]
    return [(one.media_type, one.data) if isinstance(one, BinaryContent) else one for one in items]


def test_the_model_gets_the_bytes_after_a_wait_and_in_later_turns_and_no_row_holds_them():
    model = Script(call("pay", amount=5), "Paid.", "Yes.", "No.")
    graph = wrap(Agent(model, tools=[Tool(pay, requires_approval=True)]), release=False)
    run = runs.invoke(graph, {"prompt": "Look.", "attachments": [photo()]}, thread="ada")
    reviews.answer(run.pending.get(), by=None)
    first = ["Look.", "Attached file: coat.png", ("image/png", PHOTO)]
    assert (answer(runs.advance(run)), prompts(model)) == ("Paid.", first)

    answer(runs.invoke(graph, {"prompt": "Torn?"}, thread="ada"))
    assert prompts(model) == [*first, "Torn?"]
    run = runs.invoke(graph, {"prompt": "", "attachments": [photo(b"another")]}, thread="ada")
    assert (answer(run), prompts(model)) == ("No.", [*first, "Torn?", first[1], ("image/png", b"another")])

    assert [len(one.get("attachments", ())) for one in run.state["messages"] if one["role"] == "user"] == [1, 0, 1]
    assert [patch["kept"] for patch in run.state["_history"]] == [0, 4, 6]
    stored = "".join(f"{one.delta}{one.snapshot}" for one in Checkpoint.objects.all())
    assert len(stored) < len(PHOTO) / 5 and b64encode(b"another").decode() not in stored


def test_files_outlast_an_edit_of_the_messages_and_one_that_is_gone_is_said_to_be():
    model = Script("Seen.", "Yes.")
    graph = wrap(Agent(model), release=False)
    answer(runs.invoke(graph, {"prompt": "Look.", "attachments": [photo()]}, thread="ada"))
    run = runs.invoke(graph, {"prompt": "Torn?"}, thread="ada", pause_before=["model"])
    asked, *rest = run.state["messages"]
    gone = {**asked["attachments"][0], "id": "0" * 40, "name": "gone.png"}
    runs.edit(run, {"messages": [{**asked, "attachments": [*asked["attachments"], gone]}, *rest]})
    answer(runs.advance(runs.resume(run)))
    assert prompts(model)[2:] == [
        ("image/png", PHOTO),
        "Attached file: gone.png",
        "(It is no longer available.)",
        "Torn?",
    ]


def test_a_file_that_is_uploaded_again_comes_with_its_new_prompt_too():
    graph = wrap(Agent(model := Script("Seen.", "Seen.")), release=False)
    for _ in range(2):
        answer(runs.invoke(graph, {"prompt": "Look.", "attachments": [photo()]}, thread="ada"))
    assert prompts(model).count(("image/png", PHOTO)) == 2


def test_a_budget_does_not_take_an_images_bytes_for_text():
    graph = wrap(Agent(Script("Seen.")), price=(1, 10), budget=Budget("0.01"))
    run = runs.invoke(graph, {"prompt": "Look.", "attachments": [photo()]})
    assert (answer(run), run.spent) == ("Seen.", Decimal("0.0002"))


def test_dependencies_may_take_the_files_which_cannot_change_under_an_approval():
    def claim(ctx: RunContext) -> str:
        return pay(ctx.deps[0].size)

    agent = Agent(Script(call("claim"), "Paid."), tools=[Tool(claim, requires_approval=True)])
    run = runs.invoke(
        wrap(agent, deps=lambda attachments: attachments), {"prompt": "Go.", "attachments": [photo(b"12")]}
    )
    reviews.answer(run.pending.get(), by=None)
    run = runs.advance(run)
    assert answer(run) == "Paid."
    approved = next(one for one in run.history() if one.node == "approval")
    assert (runs.advance(runs.fork(approved, {"attachments": [photo()]})).status, booked()) == ("blocked", [2])


@pytest.mark.parametrize("count", [0, 1])
def test_a_review_shows_the_files_that_the_model_saw(client, count):
    def mail(attachments: list[str]) -> str:
        return "Sent."

    model = Script(call("pay", amount=5), call("mail", attachments=["a.pdf"]), "Paid.")
    review = Review("Go on?", show=["attachments"], assign="managers")
    graph = wrap(Agent(model, tools=[pay, mail]), approval={"pay": review, "mail": review})
    run = runs.invoke(graph, {"prompt": "Look.", **({"attachments": [photo()]} if count else {})})
    client.force_login(UserFactory(groups=["managers"]))
    links = read(client, f"/agentflow/inbox/{run.pending.get().pk}/").links()
    assert [client.get(link).getvalue() for link in links if "/files/" in link] == [PHOTO] * count

    reviews.answer(run.pending.get(), by=None)
    assert runs.advance(run).pending.get().values == {"attachments": ["a.pdf"]}
    reviews.answer(run.pending.get(), by=None)
    assert (answer(runs.advance(run)), booked(), len(prompts(model))) == ("Paid.", [5], 1 + 2 * count)
