"""A host with a login page of its own, another under a language's prefix, and a CMS that takes every other path."""

from django.conf.urls.i18n import i18n_patterns
from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.http import HttpResponseNotFound
from django.urls import include, path, re_path

urlpatterns = [
    path("admin/", admin.site.urls),
    path("agentflow/", include("agentflow.urls")),
    path("door/", LoginView.as_view(), name="login"),
    path("exit/", LogoutView.as_view(), name="logout"),
    *i18n_patterns(path("local.html", LoginView.as_view())),
    re_path(r"^((?:[\w\-]+/)*)$", lambda request, _path: HttpResponseNotFound()),
]
