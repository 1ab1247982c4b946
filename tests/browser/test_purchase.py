"""The demo's purchase, from the upload to the supplier's confirmation. `SCREENSHOTS=FOLDER` saves pictures."""

import csv
import os
import re
from contextlib import ExitStack
from datetime import timedelta
from uuid import uuid4

import pytest
from django.core.files.base import ContentFile
from django.utils import timezone
from playwright.sync_api import expect

from agentflow import reviews, runs
from agentflow.models.notice import Notice
from agentflow.testing import drain
from project.purchases import demo
from project.purchases.asking import ask_for
from project.purchases.models import Purchase
from tests.browser.test_walks import follow, press
from tests.support.browser import log_in
from tests.support.factories import PASSWORD, SuperuserFactory, UserFactory
from tests.support.smtp import MailServer
from tests.support.waiting import wait_for_status, wait_until

QUOTE = b"%PDF-1.7 One laser cutter: $7,400"
SUPPLIER = "sales@kerf.example"
BUY, RELEASE = "Buy a laser cutter for $7,400.00?", "Release $7,400.00 for a laser cutter?"
PHONE = {"width": 360, "height": 700}


def look(page, name):
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), f"{name} overflows a phone"
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/purchase-{name}-phone.png", full_page=True)
        page.set_viewport_size({"width": 1100, "height": 700})
        page.screenshot(path=f"{folder}/purchase-{name}-laptop.png", full_page=True)
        page.set_viewport_size(PHONE)


def download(page, control):
    with page.expect_download() as started:
        control.click()
    return started.value.path().read_bytes()


@pytest.fixture
def link_in_mail(site, settings, tmp_path, qcluster):
    """Starts a mail server and a cluster. Gives the link in a mail, once that has come."""

    def find(to, subject):
        def mails():
            return [mail for mail in smtp.received if (mail["To"], mail["Subject"]) == (to, subject)]

        [mail] = wait_until(mails, what=f"{subject!r} to {to}")
        return re.search(r"http\S+", mail.get_payload(decode=True).decode())[0]

    settings.LOGIN_URL, settings.MEDIA_ROOT, settings.AGENTFLOW = "login", tmp_path, {"BASE_URL": site}
    with MailServer() as smtp:
        workers = {**smtp.settings, "MEDIA_ROOT": str(tmp_path)}
        qcluster(agentflow=settings.AGENTFLOW, settings=workers)
        yield find


@pytest.fixture
def phone(browser, site):
    """Opens an address on another person's phone, which runs no script of the page's."""
    with ExitStack() as stack:

        def visit(url, username=None):
            page = stack.enter_context(browser.new_context(viewport=PHONE, java_script_enabled=False)).new_page()
            log_in(page, url, username) if username else page.goto(url)
            return page

        yield visit


def test_a_purchase_goes_from_the_upload_to_the_suppliers_confirmation(site, page, phone, link_in_mail):
    for person in demo.make_people():
        person.set_password(PASSWORD)
        person.save()
        assert not person.is_staff

    # The employee uploads a quote. The response is lost, so her browser sends the form again.
    page.set_viewport_size(PHONE)
    page.goto(f"{site}/purchases/")
    look(page, "login")
    log_in(page, f"{site}/purchases/", "erin")
    typed = {"What to buy": "a laser cutter", "Amount in dollars": "7400", "Supplier": "Kerf Machines"}
    for label, text in typed.items():
        page.get_by_label(f"{label}:", exact=True).fill(text)
    for address in ("sales at kerf", SUPPLIER):
        page.get_by_label("Supplier's email").fill(address)
        page.get_by_label("Quote").set_input_files({"name": "kerf.pdf", "mimeType": "application/pdf", "buffer": QUOTE})
        if address == SUPPLIER:
            page.evaluate("fetch('', {method: 'POST', body: new FormData(document.querySelector('main form'))})")
            assert Purchase.objects.count() == 1
        press(page, "Ask for approval")
        look(page, "sent" if address == SUPPLIER else "refused")
    purchase = Purchase.objects.get()
    expect(page.get_by_role("status")).to_have_text(f"Purchase {purchase.pk} has gone to the buyers.")

    # One buyer follows the request, and the other the reminder. Both press Claim.
    pat = phone(link_in_mail("pat@example.com", BUY), "pat")
    # A reminder that falls due while the request is on its way is merged with it, so its time comes only now.
    wait_until(lambda: not Notice.objects.filter(kind="requested").exists())
    assert Notice.objects.filter(kind="reminder").update(due=0) == 1
    quinn = phone(link_in_mail("quinn@example.com", f"Reminder: {BUY}"), "quinn")
    press(pat, "Claim")
    look(pat, "claimed")
    quinn.get_by_label("Comment").fill("Looks fair to me.")
    press(quinn, "Claim")
    expect(quinn.get_by_role("alert")).to_contain_text("pat has claimed")
    expect(quinn.get_by_text("Looks fair to me.")).to_be_visible()
    look(quinn, "claim-lost")
    follow(quinn, "Inbox")
    expect(quinn.get_by_text("Nothing is waiting for you")).to_be_visible()
    assert download(pat, pat.get_by_role("link", name="kerf.pdf")) == QUOTE
    pat.get_by_label("Comment").fill("The cheapest of three.")
    press(pat, "Approve purchase")

    fay = phone(link_in_mail("fay@example.com", RELEASE), "fay")
    expect(fay.get_by_text("Approved by pat.")).to_be_visible()
    look(fay, "finance")
    press(fay, "Release the money")

    # A mail scanner opens the supplier's link first.
    link = link_in_mail(SUPPLIER, f"Confirm order {purchase.pk} from Example Ltd, for $7,400.00?")
    assert page.request.get(link).ok
    run = runs.about(purchase).get()
    assert not run.pending.get().decisions.exists()
    page.context.clear_cookies()
    log_in(page, f"{site}/admin/purchases/purchase/{purchase.pk}/change/", SuperuserFactory().username)
    expect(page.get_by_role("link", name="Confirm order")).to_be_visible()
    look(page, "admin")

    supplier, delivery = phone(link), timezone.localdate() + timedelta(days=14)
    assert not re.search(r"\b(erin|pat|fay|cheapest)\b", supplier.locator("body").inner_text())
    assert download(supplier, supplier.get_by_role("link", name="kerf.pdf")) == QUOTE
    supplier.get_by_label("Delivery date").fill(delivery.isoformat())
    look(supplier, "guest")
    press(supplier, "Confirm order")
    look(supplier, "guest-done")
    wait_for_status(run, "completed")
    erin = phone(f"{site}/purchases/", "erin")
    expect(erin.get_by_role("listitem")).to_contain_text("Confirmed, for delivery on")
    look(erin, "confirmed")

    page.goto(f"{site}/admin/agentflow/pendingresponse/")
    follow(page, "Export decisions")
    exported = download(page, page.get_by_role("button", name="Download")).decode("utf-8-sig")
    rows = list(csv.DictReader(exported.splitlines(keepends=True)))
    assert [(row["key"], row["who"], row["decision"], row["comment"]) for row in rows] == [
        ("buyer_review", "pat", "approve", "The cheapest of three."),
        ("place_order", "fay", "approve", ""),
        ("supplier_confirmation", SUPPLIER, "approve", ""),
    ]
    assert "kerf.pdf" in rows[0]["values"] and delivery.isoformat() in rows[2]["changes"]


def test_a_buyer_delegates_one_purchase_and_approves_the_rest_together(site, page, settings, tmp_path):
    settings.LOGIN_URL, settings.MEDIA_ROOT = "login", tmp_path
    erin, *_ = demo.make_people()
    demo.seed()
    quote = ContentFile(QUOTE, name="ink.pdf")
    ask_for(erin, form_key=uuid4(), quote=quote, item="ink", amount=40, supplier="Kerf", supplier_email=SUPPLIER)
    drain()
    buyer, deputy = UserFactory(groups=["buyers"]), UserFactory()
    page.set_viewport_size(PHONE)
    log_in(page, f"{site}/agentflow/inbox/", buyer.username)
    look(page, "inbox")
    follow(page, BUY)
    follow(page, "Delegate")
    page.get_by_label("People").fill(deputy.username)
    look(page, "delegate")
    press(page, "Delegate")
    page.goto(f"{site}/agentflow/inbox/")
    follow(page, "Read all 2 together")
    look(page, "together")
    press(page, "Approve those ticked")
    drain()
    assert [question.title for question in reviews.waiting_for(deputy)] == [BUY]
    assert dict(Purchase.objects.values_list("item", "status")) == {
        "printer paper": "ordered",
        "ink": "ordered",
        "a laser cutter": "in_review",
    }
