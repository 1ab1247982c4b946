"""Makes a purchase and starts its run, together or not at all."""

from typing import Any
from uuid import UUID

from django.db import transaction

from agentflow import runs
from project.purchases.flows import approval
from project.purchases.models import Purchase


@transaction.atomic
def ask_for(employee: Any, *, form_key: UUID, quote: Any, **details: Any) -> Purchase:
    """Repeated with the same key, it returns the first purchase. With other details or another quote: `Conflict`."""
    purchase, _ = Purchase.objects.get_or_create(requested_by=employee, form_key=form_key, defaults=details)
    state = {"purchase": purchase, "requested_by": employee.get_username(), "quote": quote, **details}
    runs.start(approval, state, thread=f"purchase-{purchase.pk}", by=employee, idempotency_key=str(form_key))
    return purchase
