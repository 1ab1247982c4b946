from django.db import models


class Note(models.Model):
    """Something that the company knows, for research to find."""

    class Source(models.TextChoices):
        HANDBOOK = "handbook"
        INTERVIEWS = "interviews"
        SURVEYS = "surveys"

    source = models.CharField(max_length=20, choices=Source)
    topic = models.CharField(max_length=100)
    text = models.TextField()

    def __str__(self) -> str:
        return self.text


class Article(models.Model):
    headline = models.CharField(max_length=200)
    body = models.TextField()
    published_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.headline
