"""A topic is researched in three sources at once, drafted, reviewed until an editor is content, and published."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, TypedDict

from django.core.exceptions import ValidationError
from pydantic import Field

from agentflow import END, START, Answer, Context, Graph, Ref, Review, append, register
from project.content import digest  # noqa: F401  (only `flows` modules are discovered)
from project.content.models import Article, Note

Tone = Literal["formal", "friendly"]

# The writer is a template, so that the demo needs no language model: a headline, an opening and a closing.
VOICES: dict[Tone, tuple[str, str, str]] = {
    "formal": (
        "A briefing on {topic}",
        "This briefing sets out what we know about {topic}.",
        "We will review these findings next quarter.",
    ),
    "friendly": (
        "Let's talk about {topic}",
        "Curious about {topic}? Here is what we found out.",
        "Give it a try, and tell us how it goes!",
    ),
}


class ContentState(TypedDict, total=False):
    topic: Annotated[str, Field(max_length=100)]
    tone: Tone
    findings: Annotated[list[str], append]
    outline: list[str]
    headline: Annotated[str, Field(max_length=200)]
    body: str
    feedback: Answer
    article: Ref[Article]


@dataclass
class Progress:
    source: str
    read: int
    total: int


pipeline = Graph("content_pipeline", ContentState, inputs=["topic", "tone"])


@pipeline.step
def intake(topic: str, tone: Tone = "formal") -> ContentState:
    if not topic.strip():
        raise ValueError("The topic is blank.")
    return {"topic": " ".join(topic.split()), "tone": tone}


def researcher(source: str) -> Callable[[str, Context], ContentState]:
    def research(topic: str, ctx: Context) -> ContentState:
        notes = Note.objects.filter(source=source, topic__iexact=topic).order_by("pk")
        findings = []
        for note in notes:
            findings.append(note.text)
            ctx.emit(Progress(source, read=len(findings), total=len(notes)))
        return {"findings": findings}

    return research


RESEARCH = {f"research_{source}": researcher(source) for source in Note.Source.values}
for name, research in RESEARCH.items():
    pipeline.add(name, research)
    pipeline.edge(name, "make_outline")


@pipeline.step
def make_outline(topic: str, findings: list[str]) -> ContentState:
    if not findings:
        raise LookupError(f"No note is about {topic!r}. Add some in the admin, then start again.")
    return {"outline": list(dict.fromkeys(findings))}


def long_words(text: str) -> set[str]:
    return set(re.findall(r"\w{4,}", text.lower()))


def revise(body: str, outline: list[str], comment: str) -> str:
    """Puts the points that the comment mentions right after the opening. The comment itself is not for readers."""
    opening, *rest = body.split("\n\n")
    wanted = [point for point in outline if long_words(point) & long_words(comment) and point != opening]
    return "\n\n".join([opening, *wanted, *(paragraph for paragraph in rest if paragraph not in wanted)])


def is_not_empty(headline: str, body: str) -> None:
    if blank := [key for key, text in {"headline": headline, "body": body}.items() if not text.strip()]:
        raise ValidationError({key: f"An article needs a {key}." for key in blank})


@pipeline.step
def draft(topic: str, tone: Tone, outline: list[str], body: str = "", feedback: Answer | None = None) -> ContentState:
    if feedback is not None:
        # A revision starts from the text as the editor left it.
        return {"body": revise(body, outline, feedback.comment)}
    headline, opening, closing = (part.format(topic=topic) for part in VOICES[tone])
    return {"headline": headline, "body": "\n\n".join([opening, *outline, closing])}


pipeline.add(
    "review",
    Review(
        "Publish the {tone} draft on {topic}?",
        description="Edit the text and publish it, or request changes and say what it needs in your comment.",
        show=["topic", "tone", "findings"],
        edit=["headline", "body"],
        routes={"request_changes": draft},
        labels={"approve": "Approve and publish", "request_changes": "Request changes", "reject": "Reject"},
        into="feedback",
        check=is_not_empty,
        assign="managers",
    ),
)


@pipeline.step
def publish(headline: str, body: str) -> ContentState:
    return {"article": Article.objects.create(headline=headline, body=body)}


pipeline.edge(START, intake)
pipeline.parallel(intake, list(RESEARCH), join=make_outline)
pipeline.edge(make_outline, draft, "review", publish, END)
register(pipeline)
