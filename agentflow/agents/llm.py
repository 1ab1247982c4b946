"""One call to a language model, and what it costs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal, InvalidOperation
from typing import TYPE_CHECKING, Any, Self

from django.core.exceptions import ImproperlyConfigured

from agentflow import Context, InvalidGraph, Retry
from agentflow.agents.extra import needs_extra
from agentflow.agents.messages import Message
from agentflow.agents.override import overriding_model
from agentflow.agents.schemas import Offer
from agentflow.conf import setting

if TYPE_CHECKING:
    from agentflow.agents.provider import Bill, Exchange

Price = tuple[Decimal, Decimal]

DEFAULT_RETRY = Retry(attempts=5, delay=2)
# Above zero, so that a budget that is exactly spent starts no further call.
SMALLEST_ESTIMATE = Decimal("1e-10")


def read_price(price: Any) -> Price | None:
    if price is None:
        return None
    try:
        given_in, given_out = (Decimal(str(part)) for part in price)
        if not isinstance(price, str) and all(0 <= part < 10**14 for part in (given_in, given_out)):
            return given_in, given_out
    except (TypeError, ValueError, InvalidOperation):
        pass
    raise InvalidGraph(f"price takes (input, output) per million tokens, like (1.25, 10): got {price!r}.")


def model_retry(given: Retry | None) -> Retry:
    """The policy for a model step, which also knows pydantic-ai's errors."""
    retry = given or DEFAULT_RETRY

    def classify(error: BaseException) -> bool | None:
        verdict = retry.classify(error) if retry.classify else None
        if verdict is not None or not type(error).__module__.startswith("pydantic_ai"):
            return verdict
        from agentflow.agents.replies import is_transient

        return is_transient(error)

    return replace(retry, classify=classify) if isinstance(retry, Retry) else retry


@dataclass(frozen=True)
class Llm:
    """A model, its price and its limits. A borrowed price is another's, and applies only if this one's is unknown."""

    model: Any = None
    price: Price | None = None
    price_is_borrowed: bool = False
    limits: tuple[Any, ...] = ()

    def also_under(self, limits: Any) -> Self:
        """Takes what a step's `limits` does. They are checked with the graph."""
        is_list = isinstance(limits, Iterable) and not isinstance(limits, str)
        return replace(self, limits=(*self.limits, *(limits if is_list else [limits]))) if limits else self

    def or_instead(self, model: Any) -> Self:
        return self if model is None else replace(self, model=model, price_is_borrowed=True)

    def estimate(self, instructions: str, messages: Sequence[Message], tools: Sequence[Offer]) -> Decimal:
        """What to reserve: the price of what will be sent, or the cost of the last call if that is more."""
        last = next((message.get("cost") for message in reversed(messages) if message["role"] == "assistant"), None)
        try:
            exchange = self._exchange(budgeted=False)
        except ImproperlyConfigured:  # The step raises it again, where its policies apply.
            return SMALLEST_ESTIMATE
        sending = self._cost(exchange, exchange.foreseen(instructions, messages, tools))
        return max(Decimal(last or 0), sending or Decimal(0), SMALLEST_ESTIMATE)

    def ask(
        self,
        instructions: str,
        messages: Sequence[Message],
        tools: Sequence[Offer],
        *,
        output: Offer | None = None,
        ctx: Context | None = None,
    ) -> Message:
        """Makes one request. With `ctx`, it emits the text as it arrives and charges the cost, also on failure."""
        costs: list[Decimal | None] = []
        try:
            exchange = self._exchange(budgeted=getattr(ctx, "_budgeted", False))
            try:
                reply = exchange.run(instructions, messages, tools, output, ctx)
            finally:
                costs = [self._cost(exchange, bill) for bill in exchange.bills]
        finally:
            spent = sum(filter(None, costs), Decimal(0))
            if ctx:
                ctx.spend(spent)  # Only now, so that the estimate stands if the worker dies.
        is_known = None not in costs and reply["input_tokens"] is not None
        return {**reply, "cost": f"{spent.normalize():f}" if is_known else None}

    def _exchange(self, *, budgeted: bool) -> "Exchange":
        with needs_extra():
            from agentflow.agents.provider import Exchange
        model = next((one for one in (overriding_model(), self.model, setting("MODEL")) if one is not None), None)
        if model is None:
            raise ImproperlyConfigured('No model is set. Pass model="provider:name", or set AGENTFLOW["MODEL"].')
        exchange = Exchange(model)
        if budgeted and self.price is None and overriding_model() is None and not exchange.has_list_price():
            raise ImproperlyConfigured(
                f"The price of model {exchange.model_name!r} is unknown, so a budget cannot count its calls. "
                "Give the Agent price=(input, output), per million tokens."
            )
        return exchange

    def _cost(self, exchange: "Exchange", bill: "Bill") -> Decimal | None:
        if self.price is None or self.price_is_borrowed:
            listed = exchange.list_cost(bill)
            if listed is not None or self.price is None:
                return listed
        tokens_in, tokens_out = bill.tokens
        return (tokens_in * self.price[0] + tokens_out * self.price[1]) / 1_000_000
