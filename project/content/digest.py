"""Each Monday morning, the week's articles are listed in one more."""

from datetime import datetime, timedelta
from typing import TypedDict

from django.utils import timezone

from agentflow import END, START, Graph, Ref, register
from project.content.models import Article

HEADLINE = "The week in articles"


class DigestState(TypedDict, total=False):
    scheduled_at: datetime
    headlines: list[str]
    digest: Ref[Article]


weekly = Graph("weekly_digest", DigestState, inputs=[], schedule="0 8 * * MON")


@weekly.step
def collect(scheduled_at: datetime | None = None) -> DigestState:
    """The week ends at the tick, however late the run is. For a run that is started by hand, it ends now."""
    end = scheduled_at or timezone.now()
    week = Article.objects.filter(published_at__gte=end - timedelta(days=7), published_at__lt=end)
    articles = week.exclude(headline=HEADLINE).order_by("published_at")
    return {"headlines": [article.headline for article in articles]}


@weekly.step
def publish(headlines: list[str]) -> DigestState:
    return {"digest": Article.objects.create(headline=HEADLINE, body="\n".join(headlines))} if headlines else {}


weekly.edge(START, collect, publish, END)
register(weekly)
