from datetime import timedelta

import pytest
from django.utils import timezone

from agentflow import InvalidAnswer, reviews, runs
from agentflow.testing import drain
from project.content.flows import pipeline
from project.content.models import Article, Note
from tests.support.factories import StaffFactory

pytestmark = pytest.mark.django_db


@pytest.fixture
def editor():
    return StaffFactory(groups=["managers"])


@pytest.fixture
def run():
    for source, text in [("surveys", "Most drink it."), ("handbook", "Boil water."), ("handbook", "Wait.")]:
        Note.objects.create(source=source, topic="tea", text=text)
    return runs.invoke(pipeline, {"topic": " tea\r\n"})


def test_research_reports_progress_and_is_merged_in_the_order_of_the_sources(run):
    assert run.state["findings"] == ["Boil water.", "Wait.", "Most drink it."]
    progress = [event.data for event in runs.stream(run) if event.node == "research_handbook" and event.type]
    assert progress == [{"source": "handbook", "read": read, "total": 2} for read in (1, 2)]


def test_a_revision_follows_the_editors_comment_and_does_not_print_it(run, editor):
    first = run.pending.get()
    reviews.answer(first, "request_changes", changes={"body": "Tea is good."}, comment="Mention the water.", by=editor)
    drain()
    second = run.pending.get()
    assert second != first
    assert second.values["body"] == "Tea is good.\n\nBoil water."
    assert not Article.objects.exists()

    reviews.answer(second, changes={"body": "Tea is good with milk."}, by=editor)
    drain()
    assert list(Article.objects.values_list("headline", "body")) == [("A briefing on tea", "Tea is good with milk.")]


@pytest.mark.parametrize("key", ["headline", "body"])
@pytest.mark.parametrize("blank", ["", " \r\n\u00a0"])
def test_an_empty_article_is_not_published(run, editor, key, blank):
    with pytest.raises(InvalidAnswer) as refused:
        reviews.answer(run.pending.get(), changes={key: blank}, by=editor)
    assert refused.value.fields == {key: [f"An article needs a {key}."]}
    drain()
    assert run.pending.exists() and not Article.objects.exists()


def test_a_fork_after_research_puts_a_second_draft_beside_the_first(run, editor):
    researched = next(checkpoint for checkpoint in run.history() if checkpoint.node == "make_outline")
    Note.objects.all().delete()  # so research cannot have run again
    fork = runs.fork(researched, {"tone": "friendly"})
    drain()
    drafts = {question.title: question.values["headline"] for question in reviews.waiting_for(editor)}
    assert drafts == {
        "Publish the formal draft on tea?": "A briefing on tea",
        "Publish the friendly draft on tea?": "Let's talk about tea",
    }

    reviews.answer(run.pending.get(), "reject", by=editor)
    reviews.answer(fork.pending.get(), by=editor)
    drain()
    assert Article.objects.get().headline == "Let's talk about tea"
    assert "Boil water." in Article.objects.get().body


@pytest.mark.parametrize(("topic", "words"), [("  ", "blank"), ("coffee", "No note is about 'coffee'")])
def test_a_topic_with_nothing_to_say_fails_with_the_reason(topic, words):
    assert words in runs.invoke(pipeline, {"topic": topic}).error


def test_the_weekly_digest_lists_the_weeks_articles_but_not_itself():
    for headline in ("Old", "New"):
        Article.objects.create(headline=headline)
    Article.objects.filter(headline="Old").update(published_at=timezone.now() - timedelta(days=8))
    assert [runs.invoke("weekly_digest").state["digest"].body for _ in range(2)] == ["New", "New"]
