"""What the lists share: permissions, search, columns and the filter by workflow."""

from collections.abc import Callable
from datetime import datetime
from typing import TYPE_CHECKING, Any

from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils import timezone
from django.utils.html import format_html
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

from agentflow import access
from agentflow.display import words
from agentflow.graph.registry import GRAPHS
from agentflow.inbox import searching

_MOST_MATCHES_KEPT = 500

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin


def badge(tone: str, text: Any) -> str:
    return format_html('<span class="af-badge af-{}">{}</span>', tone, text)


def time_column(field: str, description: Any) -> Callable[[Any], str]:
    """A column that shows seconds, which the admin's own leaves out."""

    @admin.display(description=description, ordering=field)
    def time_of(row: Any) -> str:
        moment: datetime | None = getattr(row, field)
        if moment is None:
            return ""
        local = timezone.localtime(moment) if timezone.is_aware(moment) else moment
        return format_html('<span class="af-when">{}</span> {}', f"{local:%Y-%m-%d}", f"{local:%H:%M:%S}")

    return time_of


def labelled(field: str, choices: Any, word: str) -> Q:
    """For a word that a badge shows."""
    return Q(**{f"{field}__in": [value for value, label in choices if str(label).lower() == word.lower()]})


class GraphFilter(admin.SimpleListFilter):
    """Lists the registered graphs, since asking the table would read all of it. Search finds the others."""

    title, parameter_name = _("workflow"), "graph"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [(name, words.label(name)) for name in sorted({*GRAPHS, *filter(None, [self.value()])})]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.filter(graph=name.replace("\x00", "")) if (name := self.value()) else queryset


class ReadOnlyAdmin(_ModelAdmin):
    change_list_template = "admin/agentflow/list.html"
    list_per_page = 25
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return access.may(request.user, "view_run")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def get_actions(self, request: HttpRequest, action_location: Any = None) -> dict[str, Any]:
        """Leaves out the site's own actions, which know nothing of the engine's locks."""
        where = () if action_location is None else (action_location,)  # an argument since Django 6.1
        found = super().get_actions(request, *where)
        return {name: action for name, action in found.items() if name in (self.actions or ())}

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        page = {"title": capfirst(self.opts.verbose_name_plural), "is_nav_sidebar_enabled": False}
        return super().changelist_view(request, page | (extra_context or {}))

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        found = super().get_changelist_instance(request)
        if not found.get_filters_params() and not found.query:  # or the whole list would offer to "Show all"
            found.full_result_count = found.result_count
        return found

    def get_search_results(self, request: HttpRequest, queryset: Any, search_term: str) -> tuple[Any, bool]:
        if not (text := search_term.replace("\x00", "")[:200].strip()):
            return queryset, False
        found = queryset.filter(searching.matching(text, *self.search_fields, also=self._also_matching))
        # No index serves a search. Keeping its matches saves the count and the page from each scanning the table.
        matches = list(found.order_by().values_list("pk", flat=True)[: _MOST_MATCHES_KEPT + 1])
        return (found if len(matches) > _MOST_MATCHES_KEPT else queryset.filter(pk__in=matches)), False

    def _also_matching(self, word: str) -> Q:
        """What the list shows beside its `search_fields`."""
        return Q()
