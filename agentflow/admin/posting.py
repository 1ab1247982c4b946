"""Puts every route of a ModelAdmin behind the guard that the inbox's forms have."""

from typing import Any

from django.contrib.auth.views import redirect_to_login
from django.http import HttpRequest
from django.urls import URLPattern, reverse

from agentflow.inbox import posting


def guarded(model_admin: Any) -> Any:
    class Guarded(model_admin):  # type: ignore[misc]
        def get_urls(self) -> list[URLPattern]:
            site = self.admin_site

            def login_url(request: HttpRequest) -> str:
                return redirect_to_login(request.get_full_path(), reverse("admin:login", current_app=site.name)).url

            routes: list[URLPattern] = super().get_urls()
            for route in routes:
                route.callback = posting.guarded(route.callback, site.has_permission, login_url)
            return routes

    return Guarded
