"""A buyer checks the quote, finance approves a large one, and the supplier confirms the order as a guest."""

from datetime import date, timedelta
from decimal import Decimal
from typing import Any, TypedDict

from django.core.exceptions import ValidationError
from django.utils import timezone

from agentflow import END, START, Answer, File, Graph, Guest, Ref, Review, register
from project.purchases.models import Purchase

FINANCE_ABOVE = Decimal(2000)
Status = Purchase.Status


class PurchaseState(TypedDict, total=False):
    purchase: Ref[Purchase]
    # Copies, so that a later change to the row cannot alter an approved order, or send it elsewhere.
    requested_by: str
    item: str
    amount: Decimal
    supplier: str
    supplier_email: str
    quote: File
    delivery_date: date
    answer: Answer


# It declares no `inputs`, so neither the admin's form nor HTTP can start it: only `ask_for` does.
approval = Graph("purchase_approval", PurchaseState)


def move(purchase: Purchase, old: Status, new: Status, **fields: Any) -> None:
    """A fork shares the row, so only the first run to get here may go on."""
    if not Purchase.objects.filter(pk=purchase.pk, status=old).update(status=new, **fields):
        raise ValueError(f"Another run has already dealt with {purchase}.")


def call_off(purchase: Purchase) -> None:
    unsettled = Purchase.objects.filter(pk=purchase.pk, status__in=[Status.IN_REVIEW, Status.ORDERED])
    unsettled.update(status=Status.CANCELLED)


@approval.step(undo=call_off)
def open_request(purchase: Purchase) -> None:
    move(purchase, Status.NEW, Status.IN_REVIEW)


FACTS = ["purchase", "requested_by", "amount", "supplier", "supplier_email", "quote"]

approval.add(
    "buyer_review",
    Review(
        "Buy {item} for ${amount:,.2f}?",
        description="Check the amount and the supplier's email against the quote. If you decline, the employee "
        "reads your comment.",
        show=FACTS,
        labels={"approve": "Approve purchase", "reject": "Decline purchase"},
        routes={"reject": "decline"},
        into="answer",
        assign="buyers",  # any one of them, so the inbox offers to claim it
        allow_starter=False,
        remind=[timedelta(minutes=5)],  # soon enough to see one; a company would wait a day
        delegate=True,
        bulk=True,
    ),
)


@approval.step(
    # Large sums are read one by one, and by finance alone: no `bulk`, and no `delegate`.
    approval=Review(
        "Release ${amount:,.2f} for {item}?",
        description=lambda answer: (
            f"Approved by {answer.username or 'the application'}. Above ${FINANCE_ABOVE:,} it needs finance too. "
            "If you decline, the employee reads your comment."
        ),
        show=FACTS,
        labels={"approve": "Release the money", "reject": "Decline purchase"},
        routes={"reject": "decline"},
        into="answer",
        when=lambda amount: amount > FINANCE_ABOVE,
        assign="finance",
        allow_starter=False,
        remind=[timedelta(days=1)],
    )
)
def place_order(purchase: Purchase) -> None:
    move(purchase, Status.IN_REVIEW, Status.ORDERED)


def is_not_past(delivery_date: date) -> None:
    if delivery_date < timezone.localdate():
        raise ValidationError({"delivery_date": "This date has passed."})


approval.add(
    "supplier_confirmation",
    Review(
        # The title is all that the mail says, so it names who is asking.
        lambda purchase, amount: f"Confirm order {purchase.pk} from Example Ltd, for ${amount:,.2f}?",
        description="We accept your quote. Please confirm the order, and say when you will deliver.",
        show=["supplier", "item", "amount", "quote"],  # all that an outsider sees
        edit=["delivery_date"],
        check=is_not_past,
        labels={"approve": "Confirm order", "reject": "Decline order"},
        routes={"reject": "record_refusal"},
        into="answer",
        assign=lambda supplier_email: Guest(supplier_email),
        remind=[timedelta(days=2)],
        deadline=timedelta(days=7),
    ),
)


@approval.step
def record_confirmation(purchase: Purchase, delivery_date: date) -> None:
    move(purchase, Status.ORDERED, Status.CONFIRMED, delivery_date=delivery_date)


@approval.step
def record_refusal(purchase: Purchase, answer: Answer) -> None:
    reason = answer.comment if answer.username else "The supplier did not answer."
    move(purchase, Status.ORDERED, Status.UNCONFIRMED, reason=reason)


@approval.step
def decline(purchase: Purchase, answer: Answer) -> None:
    move(purchase, Status.IN_REVIEW, Status.DECLINED, reason=answer.comment)


approval.edge(START, open_request, "buyer_review", place_order, "supplier_confirmation", record_confirmation, END)
approval.edge(record_refusal, END)
approval.edge(decline, END)
register(approval)
