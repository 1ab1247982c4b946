"""A sample article, in two tones."""

from django.contrib.auth.models import User

from agentflow import runs
from project.content.flows import pipeline
from project.content.models import Note

TOPIC = "standing desks"
NOTES = [
    (Note.Source.HANDBOOK, "Set the desk at elbow height, with the top of the screen at eye level."),
    (Note.Source.HANDBOOK, "Every desk comes with a five-year warranty on its motor."),
    (Note.Source.INTERVIEWS, "Northwind Studio's designers stand for calls and sit for detailed work."),
    (Note.Source.SURVEYS, "Most of our customers change position two or three times a day."),
]


def seed(starter: User) -> None:
    """Drafts an article, then forks it after the research for a second tone, unless earlier drafts are still open."""
    if runs.incomplete(pipeline).exists():
        return
    for source, text in NOTES:
        Note.objects.get_or_create(source=source, topic=TOPIC, text=text)
    formal = runs.invoke(pipeline, {"topic": TOPIC, "tone": "formal"}, thread="standing-desks", by=starter)
    researched = next(checkpoint for checkpoint in formal.history() if checkpoint.node == "make_outline")
    runs.fork(researched, {"tone": "friendly"}, by=starter)
