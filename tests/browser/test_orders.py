"""Mending a payment, sending a message and undoing an order, in a real browser."""

import re

from playwright.sync_api import expect

from agentflow import runs, testing
from tests.admin.flows import page_of
from tests.admin.orders import Shop
from tests.browser.test_walks import follow, node, press
from tests.support.browser import log_in
from tests.support.factories import SuperuserFactory


def test_an_order_is_mended_sent_a_stray_message_and_undone(site, page):
    shop = Shop("charge", match=lambda parcel: parcel)
    run = runs.invoke(shop.graph, {"amount": 5, "parcel": "P1"})
    log_in(page, site + page_of(run), SuperuserFactory().username)
    follow(page, "Edit state")
    page.get_by_label("Amount").fill("6")
    press(page, "Preview")
    expect(page.locator("#af-kept")).to_contain_text("keeps its reference")
    press(page, "Apply the edit")
    shop.broken.clear()
    press(page, "Retry")
    testing.drain()
    expect(node(page, "shipped")).to_have_class(re.compile("af-waiting"))
    assert shop.keys == [shop.keys[0]] * 2

    follow(page, "Send “Shipped”…")
    page.get_by_label("For").fill("P2")
    page.get_by_label("Arrives").fill("2027-01-04")
    press(page, "Send")
    expect(page.locator("#af-messages")).to_contain_text("for P2")

    page.get_by_text("Cancel…").click()
    expect(page.locator("#af-cancel li")).to_have_text(["Charge", "Reserve stock"])
    press(page, "Cancel and undo")
    expect(page.locator("#af-status")).to_contain_text("Undoing charge")
    testing.drain()
    expect(node(page, "reserve_stock")).to_have_class(re.compile("af-undone"))
    expect(page.locator("#af-messages")).to_contain_text("The run stopped without taking these.")
    assert shop.log == ["reserve", "charge", "refund", "release"]
