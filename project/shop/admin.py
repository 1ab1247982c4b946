from django.contrib import admin, messages
from django.db.models import QuerySet
from django.http import HttpRequest
from django.test import RequestFactory

from agentflow.admin import RunsMixin
from project.shop.models import GatewayCharge, Order, Product, Reservation
from project.shop.views import Shipped, carrier_webhook, signature


@admin.action(description="Play the carrier: report as shipped", permissions=["change"])
def play_the_carrier(_: object, request: HttpRequest, orders: QuerySet[Order]) -> None:
    """Hands the webhook's view what the carrier would post to it."""
    for order in orders:
        body = Shipped(id=f"event-{order.pk}", order=order.pk, tracking=f"ZX-{order.pk:06}").model_dump_json().encode()
        posted = RequestFactory().post("/", body, "application/json", headers={"Carrier-Signature": signature(body)})
        response = carrier_webhook(posted)
        level = messages.SUCCESS if response.status_code == 200 else messages.ERROR
        messages.add_message(request, level, f"{order}: {response.content.decode()}")


@admin.register(Order)
class OrderAdmin(RunsMixin, admin.ModelAdmin):  # type: ignore[type-arg]
    list_display = ("id", "customer", "product", "quantity", "status", "charged", "tracking")
    actions = (play_the_carrier,)


admin.site.register(Product, list_display=["name", "price", "stock"])
admin.site.register(Reservation, list_display=["order", "quantity"])
admin.site.register(GatewayCharge, list_display=["__str__", "order_number", "amount", "refunded"])
