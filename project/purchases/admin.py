from typing import Any

from django.contrib import admin

from agentflow.admin import RunsMixin
from project.purchases.models import Purchase


@admin.register(Purchase)
class PurchaseAdmin(RunsMixin, admin.ModelAdmin):  # type: ignore[type-arg]
    """Read-only, since the run moves the row. To stop a purchase, cancel its run."""

    list_display = ("__str__", "requested_by", "amount", "supplier", "status")
    list_filter = ("status",)

    def has_add_permission(self, *_: Any) -> bool:
        return False

    def has_change_permission(self, *_: Any, **__: Any) -> bool:
        return False

    def has_delete_permission(self, *_: Any, **__: Any) -> bool:
        return False
