"""A pretend card gateway. Each call is safe to repeat, and they may come in either order."""

from decimal import Decimal

from project.shop.models import GatewayCharge


class Refused(Exception):
    """The gateway has taken nothing, and asking again will not change that."""


def charge(order_number: int, amount: Decimal, *, idempotency_key: str) -> str:
    """Takes the money once for each key, and returns the receipt."""
    made, _ = GatewayCharge.objects.get_or_create(
        idempotency_key=idempotency_key, defaults={"order_number": order_number, "amount": amount}
    )
    if made.refunded:
        raise Refused("The charge with this key has been called off.")
    if (made.order_number, made.amount) != (order_number, amount):
        raise Refused("This key has been used for a different charge.")
    return str(made)


def refund(*, charge_key: str) -> None:
    """Gives back what that key took. If it took nothing, its request may still be on the way, so the key is barred."""
    GatewayCharge.objects.update_or_create(idempotency_key=charge_key, defaults={"refunded": True})
