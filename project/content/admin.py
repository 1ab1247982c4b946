from django.contrib import admin

from project.content.models import Article, Note

admin.site.register(Note, list_display=["topic", "source", "text"])
admin.site.register(Article, list_display=["headline", "published_at"])
