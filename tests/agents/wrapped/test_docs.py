"""The examples on the guide's page run, in order, on a scripted model."""

from agentflow.testing import override_model
from project.shop.models import Order, Product
from tests.agents.scripts import Script, call
from tests.agents.test_docs import blocks
from tests.support.factories import StaffFactory, UserFactory


class Carrier:
    def book(self, address, *, key, reference):
        self.reference = reference


def test_the_guide(db, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "test")
    monkeypatch.setattr("pydantic_ai.models.ALLOW_MODEL_REQUESTS", False)
    lamp = Product.objects.create(name="Desk lamp", price=45, stock=9)
    Order.objects.create(pk=1, customer="ada", product=lamp, quantity=2, status="confirmed", charged=90)
    names = {
        "customer": UserFactory(username="ada"),
        "manager": StaffFactory(groups=["managers"]),
        "carrier": Carrier(),
    }
    model = Script(
        *[call("refund", order_id=1, amount=20), "We refunded $15."],
        *[call("look_up", order_id=1), "$75."],
        *[call("book_pickup", address="1 High Street"), "On Tuesday."],
    )
    with override_model(model):
        for block in blocks("how-to/pydantic-ai.md", "python"):
            exec(compile(block, "pydantic-ai.md", "exec", dont_inherit=True), names)
    assert model.heard(3) == [{"status": "confirmed", "charged": "75.00"}]
    assert (model.heard(), model.replies) == (["Tuesday at 10"], [])
