"""A host that mounts no admin site."""

from django.urls import include, path

urlpatterns = [path("flows/", include("agentflow.urls"))]
