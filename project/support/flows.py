"""A support agent looks a customer's order up, consults the refund policy, and refunds once a manager approves."""

import os
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from django.core.exceptions import ValidationError
from django.db.models import QuerySet, Sum
from django.utils.functional import SimpleLazyObject
from django.utils.module_loading import import_string
from pydantic import Field

from agentflow import Budget, Context, Limit, Review, register
from agentflow.agents import Agent, OrmRetriever, Skill, Source, Tool
from project.shop.models import Order
from project.support.models import Refund

MODEL_NAME = os.environ.get("AGENTFLOW_MODEL", "").strip()
SCRIPTED_NOTICE = (
    "No language model is in use: a script plays its part. "
    "Set AGENTFLOW_MODEL to a provider:name, with that provider's key, to use a real one."
)
INSTRUCTIONS = """\
You help one of a shop's customers. Look their orders up with look_up_orders, and never guess a figure.
Before any refund, ask refund-policy what share of the amount charged is due. Then call refund.
Say what happened, briefly and in plain text. A reviewer's comment is private: never repeat it."""

# Anyone who can sign up can spend your money. These count the skill's and the retriever's calls too.
BUDGET = Budget("0.25")  # dollars for each message
EACH_CUSTOMER = Limit("support_customer", rate=60, per=timedelta(hours=1), key=lambda ctx: ctx.user)
PROVIDER = Limit("support_provider", rate=300, per=timedelta(minutes=1))

Money = Annotated[Decimal, Field(gt=0, max_digits=12, decimal_places=2)]


def orders_for(user: Any) -> QuerySet[Order]:
    """Every tool starts from this. The demo's orders name their customer, where yours will have a foreign key."""
    return Order.objects.filter(customer=user.get_username()) if user else Order.objects.none()


def within_what_was_charged(order_id: int, amount: Decimal) -> None:
    charged = Order.objects.filter(pk=order_id).values_list("charged", flat=True).first() or 0
    left = charged - Refund.objects.filter(order_id=order_id).aggregate(total=Sum("amount", default=0))["total"]
    if amount > left:
        raise ValidationError(f"Only ${left:,.2f} of order {order_id} is left to refund.")


def refund(order_id: Annotated[int, Field(gt=0, lt=2**63)], amount: Money, reason: str, ctx: Context) -> str:
    """Refunds part or all of an order, in dollars. A manager approves it first."""
    order = orders_for(ctx.user).select_for_update().get(pk=order_id)
    within_what_was_charged(order_id, amount)  # Again under the lock, since two refunds can be approved at once.
    Refund.objects.create(order=order, amount=amount, reason=reason)
    return f"Refunded ${amount:,.2f} on order {order_id}."


orders = OrmRetriever(
    [
        Source(
            orders_for,
            fields=["id", "customer", "product__name", "quantity", "status", "charged", "refunds__amount"],
            description="This customer's orders. Amounts are in dollars.",
        )
    ]
)
approval = Review(
    "Refund ${amount:,.2f} on order {order_id}?",
    description="The support agent proposes this refund." + ("" if MODEL_NAME else f" {SCRIPTED_NOTICE}"),
    edit=["amount"],
    labels={"approve": "Approve refund", "reject": "Refuse refund"},
    assign="managers",
    allow_starter=False,  # a manager may be a customer too
    check=within_what_was_charged,
)
support = Agent(
    "support_agent",
    # Lazy, because importing pydantic-ai would add seconds to every management command.
    MODEL_NAME or SimpleLazyObject(lambda: import_string("project.support.scripted.model")),
    instructions=INSTRUCTIONS,
    tools=[
        Tool(orders, name="look_up_orders"),
        Skill.load(Path(__file__).parent / "skills" / "refund-policy"),
        Tool(refund, approval=approval),
    ],
    price=None if MODEL_NAME else (0, 0),  # A model with no list price needs its own here.
    budget=BUDGET,
    limits=[EACH_CUSTOMER, PROVIDER],
    release=False,
)
register(support)
