"""A pretend payment gateway with the worst habit of real ones: it moves the money, then loses its reply."""

from decimal import Decimal

from django.db.models import F

from project.payments.models import GatewayTransfer

FEE = Decimal("0.25")
LOST_REPLIES = 1
REQUESTS_A_SECOND = 5  # the quota that its callers must keep to


def send(account: str, amount: Decimal, *, idempotency_key: str) -> str:
    """Moves the money once for each key, and returns the transfer's reference. Every request costs `FEE`."""
    transfer, _ = GatewayTransfer.objects.get_or_create(
        idempotency_key=idempotency_key, defaults={"account": account, "amount": amount}
    )
    GatewayTransfer.objects.filter(pk=transfer.pk).update(requests=F("requests") + 1)
    if (transfer.account, transfer.amount) != (account, amount):
        # A run stores its error's text in the open, so this leaves the account out.
        raise ValueError(f"This key has already sent ${transfer.amount:,.2f}, as {transfer}.")
    if transfer.requests < LOST_REPLIES:
        raise TimeoutError("The gateway did not answer.")
    return str(transfer)
