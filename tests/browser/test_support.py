"""The demo's support chat on a phone, with a real cluster."""

import os

import pytest
from playwright.sync_api import expect

from agentflow import reviews, runs
from agentflow.models import Run
from project.shop.models import Order
from project.support.demo import CUSTOMER, seed
from project.support.flows import MODEL_NAME
from project.support.models import Refund
from tests.support.browser import log_in
from tests.support.factories import UserFactory

pytestmark = pytest.mark.skipif(bool(MODEL_NAME), reason="AGENTFLOW_MODEL names a real model")

FITS = "[document.documentElement, document.querySelector('main')].every(box => box.scrollWidth <= box.clientWidth)"
NOTE_EACH_TEXT = """() => {
  window.texts = new Set();
  const note = () => texts.add([...document.querySelectorAll(".assistant .text")].at(-1)?.textContent ?? "");
  new MutationObserver(note).observe(document.getElementById("log"), { childList: true, subtree: true });
}"""


def test_a_customer_is_refunded_on_a_phone(site, page, qcluster, monkeypatch):
    def say(text):
        page.get_by_label("Message").fill(text)
        page.get_by_role("button", name="Send").click()

    def look(name):
        assert page.evaluate(FITS)
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/support-{name}.png")

    monkeypatch.setattr("agentflow.agents.chat.reply.DURATION", 3)  # so that the page has to reconnect
    seed()
    order, manager, log = Order.objects.get(), UserFactory(groups=["managers"]), page.get_by_role("log")
    page.set_viewport_size({"width": 360, "height": 640})
    log_in(page, f"{site}/support/", UserFactory(username=CUSTOMER).username)

    # No worker runs yet.
    say("Is anybody there?")
    expect(log.locator(".assistant")).to_have_count(1)
    page.reload()
    expect(log).to_have_text("Is anybody there?")
    expect(page.get_by_role("status")).to_have_text("Working on it…")
    runs.cancel(Run.objects.get())
    expect(log).to_contain_text("This reply was stopped before it was finished.")

    qcluster()
    say(f"Order {order.pk} arrived damaged. <b>{'W' * 60}</b>")
    expect(page.get_by_role("status")).to_contain_text("Waiting for a manager")
    expect(log).to_contain_text("<b>WWW")
    look("waiting")
    reviews.answer(reviews.waiting_for(manager).get(), by=manager, comment="She complains a lot.")
    expect(log).to_contain_text(f"Refunded $120.00 on order {order.pk}. We are sorry for the trouble.")
    assert Refund.objects.get().amount == 120 and "complains" not in page.content()

    # The request arrives, and its response is lost.
    page.evaluate(NOTE_EACH_TEXT)
    page.route("**/support/messages", lambda route: (route.fetch(), route.abort()), times=1)
    say("Thanks")
    expect(page.get_by_role("alert")).to_contain_text("cannot reach the shop")
    expect(log).to_contain_text('"late" or "wrong".')
    assert Run.objects.filter(parent=None).count() == 3

    page.evaluate("texts.clear()")
    say("Bye")
    expect(log.get_by_text('"late" or "wrong".')).to_have_count(2)
    assert page.evaluate("[...texts].filter(text => text.startsWith('I ') && !text.endsWith('.')).length") > 0
    look("done")

    page.context.clear_cookies(name="sessionid")
    say("Still there?")
    expect(page.get_by_role("alert")).to_contain_text("signed out")
    expect(page.get_by_label("Message")).to_have_value("Still there?")
    look("signed-out")
    page.reload()
    look("login")
