"""The inbox and the REST API. Include this module under any prefix."""

from django.urls import include, path

app_name = "agentflow"
urlpatterns = [
    path("inbox/", include("agentflow.inbox.urls")),
    path("api/", include("agentflow.api.urls")),
]
