"""The carrier's webhook. It may come early, twice, late or never."""

import hmac
from typing import Annotated

from django.conf import settings
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST
from pydantic import BaseModel, Field, ValidationError

from agentflow import Conflict, runs
from agentflow.models import Run
from project.shop.flows import fulfilment
from project.shop.models import Order

MAX_BYTES = 4096

Code = Annotated[str, Field(pattern=r"^[\w-]{1,100}$")]


class Shipped(BaseModel, strict=True):
    id: Code
    order: Annotated[int, Field(gt=0, lt=2**63)]
    tracking: Code


def signature(body: bytes) -> str:
    return hmac.new(settings.CARRIER_SECRET.encode(), body, "sha256").hexdigest()


def reply(status: int, text: str) -> HttpResponse:
    return HttpResponse(text, status=status, content_type="text/plain")


@csrf_exempt
@require_POST
def carrier_webhook(request: HttpRequest) -> HttpResponse:
    body = request.read(MAX_BYTES + 1)
    if len(body) > MAX_BYTES:
        return reply(413, f"An event has at most {MAX_BYTES} bytes.")
    if not hmac.compare_digest(request.headers.get("Carrier-Signature", "").encode(), signature(body).encode()):
        return reply(403, "The signature is wrong.")
    try:
        record(Shipped.model_validate_json(body))
    except ValidationError:
        return reply(400, "An event is a JSON object with an id, an order's number and a tracking code.")
    except (Order.DoesNotExist, Run.DoesNotExist):
        return reply(404, "No such order has been placed.")
    except Conflict:
        return reply(409, "Too late: this order is closed.")
    return reply(200, "Received.")


@transaction.atomic
def record(event: Shipped) -> None:
    """The message and the tracking code commit together, so an undo that starts later is sure to see the code."""
    order = Order.objects.select_for_update().get(pk=event.order)  # before the run, as a step locks them
    if order.status in (Order.Status.DECLINED, Order.Status.OUT_OF_STOCK) and not order.tracking:
        raise Conflict(f"{order} is closed, though its run may not have ended yet.")
    runs.send(fulfilment, order.thread, "shipment", event.tracking, idempotency_key=event.id)
    Order.objects.filter(pk=order.pk, tracking="").update(tracking=event.tracking)
