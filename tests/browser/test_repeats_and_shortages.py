"""Warnings of repeats and shortages, with real workers. `SCREENSHOTS=FOLDER` saves pictures of them."""

import os
from decimal import Decimal

from playwright.sync_api import expect

from agentflow import reviews, runs
from agentflow.models import Run
from project.payments.models import Payment
from tests.browser.test_walks import follow, invoice_run, press
from tests.support.browser import sign_in
from tests.support.factories import StaffFactory, SuperuserFactory
from tests.support.kit import after
from tests.support.smtp import MailServer
from tests.support.waiting import wait_for_status, wait_until

RUNS = "/admin/agentflow/run"


def look(page, name):
    """On a phone, nothing may overflow."""
    for device, width in (("phone", 375), ("laptop", 1280)):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/{name}-{device}.png", full_page=True)


def test_a_fork_of_a_fork_warns_its_maker_and_its_reviewer_of_the_originals_payment(site, page, qcluster):
    manager, original = StaffFactory(groups=["managers"]), invoice_run(Decimal("840.00"))
    with MailServer() as mail:
        qcluster(settings=mail.settings)
        reviews.answer(original.pending.get(), by=manager)
        original = wait_for_status(original, "completed")
        fork = wait_for_status(runs.fork(after(original, "validate")), "waiting", "failed")

        sign_in(page, site, SuperuserFactory(groups=["managers"]))
        page.goto(f"{site}{RUNS}/{fork.pk}/fork/{fork.head_id}/")
        expect(page.get_by_label("Cancel fork b")).to_be_checked()
        press(page, "Preview")
        expect(page.locator("#af-repeats")).to_contain_text("has run once (fork a)")
        expect(page.locator("#af-barred")).to_contain_text("you may not answer")
        look(page, "fork-preview")
        press(page, "Start fork c")
        expect(page.get_by_text("Fork b has been cancelled.")).to_be_visible()

        third = wait_for_status(Run.objects.get(fork_label="c", parent=None), "waiting")
    sign_in(page, site, manager)
    page.goto(f"{site}/agentflow/inbox/{third.pending.get().pk}/")
    expect(page.locator("#af-repeat")).to_contain_text("has run once (fork a)")
    look(page, "fork-review")
    assert Payment.objects.count() == 1


def test_an_edit_that_bars_the_only_approver_warns_them_and_mails_the_operators(site, page, qcluster):
    approver = StaffFactory(groups=["managers"], permissions=["view_run", "fork_run"])
    operator = StaffFactory(permissions=["view_run", "change_pendingresponse"])
    run = invoice_run(Decimal("840.00"))
    with MailServer() as mail:
        qcluster(settings=mail.settings, agentflow={"BASE_URL": site})
        sign_in(page, site, approver)
        page.goto(f"{site}{RUNS}/{run.pk}/edit/")
        page.get_by_label("Supplier").fill("Oakline Timber")
        press(page, "Preview")
        expect(page.locator("#af-barred")).to_contain_text("Too few others could answer")
        look(page, "edit-preview")
        press(page, "Apply the edit")
        wait_until(lambda: operator.email in mail.recipients())
    [warning] = [one for one in mail.received if one["To"] == operator.email]

    sign_in(page, site, operator)
    page.goto(f"{site}{RUNS}/")
    follow(page, run.pending.get().title)
    expect(page.locator("#af-shortage")).to_contain_text("Nobody can answer this.")
    look(page, "shortage")
    page.goto(warning.get_payload(decode=True).decode().split()[-1])
    page.get_by_label("People").fill(approver.username)
    press(page, "Reassign")
    expect(page.get_by_text("Nobody whom you named could answer this.")).to_be_visible()
    page.get_by_label("People").fill(operator.username)
    press(page, "Reassign")
    assert list(reviews.waiting_for(operator)) == [run.pending.get()]
