"""The demos, walked in a real browser against a real server and real workers."""

import re
from decimal import Decimal

from playwright.sync_api import expect

from agentflow import runs
from agentflow.models import Run
from project.content.demo import NOTES, TOPIC
from project.content.models import Article, Note
from project.payments.models import GatewayTransfer, Invoice, Payment
from tests.browser import flows
from tests.support.browser import log_in
from tests.support.factories import AccountFactory, StaffFactory, SuperuserFactory, UserFactory
from tests.support.smtp import MailServer
from tests.support.waiting import wait_for_status


def press(page, name):
    with page.expect_navigation():
        page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    with page.expect_navigation():
        page.get_by_role("link", name=name, exact=True).click()


def node(page, path):
    return page.locator(f'[data-path="{path}"]')


def invoice_run(amount):
    invoice = Invoice.objects.create(supplier="Oakline", email="a@oakline.example", account="DEMO 1", amount=amount)
    return runs.invoke("supplier_payment", {"invoice": invoice}, by=UserFactory())


def test_an_article_is_watched_revised_published_rewound_forked_and_compared(site, page, qcluster):
    for source, text in NOTES:
        Note.objects.create(source=source, topic=TOPIC, text=text)
    log_in(page, f"{site}/admin/agentflow/run/add/", SuperuserFactory(groups=["managers"]).username)
    follow(page, "Content pipeline")
    page.get_by_label("Topic").fill(TOPIC)
    page.get_by_label("Tone").select_option("formal")
    press(page, "Start")
    run_page = page.url
    expect(node(page, "intake")).to_have_class(re.compile("af-queued"))

    qcluster()
    expect(node(page, "review")).to_have_class(re.compile("af-waiting"))
    expect(node(page, "research_surveys")).to_have_class(re.compile("af-visited"))
    follow(page, "Review")
    page.get_by_label("Comment").fill("Mention the warranty.")
    press(page, "Request changes")
    page.goto(run_page)
    expect(node(page, "draft").locator(".af-visits")).to_have_text("2")
    follow(page, "Review")
    expect(page.locator("#af-since blockquote")).to_contain_text("Mention the warranty.")
    expect(page.locator("#af-since ins").first).to_be_visible()
    press(page, "Approve and publish")
    page.goto(run_page)
    expect(page.locator("#af-title")).to_contain_text("Completed")
    assert Article.objects.get().headline == "A briefing on standing desks"
    assert Run.objects.get(parent=None).state["feedback"].changes == {}

    page.locator("#af-timeline").get_by_role("link", name="make_outline").click()
    expect(page.locator("#af-changes dt")).to_have_text("Outline")
    follow(page, "Fork from here")
    page.get_by_label("Tone").select_option("friendly")
    press(page, "Preview")
    expect(page.locator("#af-preview dt")).to_have_text("Tone")
    expect(page.locator("#af-repeats")).to_contain_text("publish")
    press(page, "Start fork b")
    expect(page.locator("#af-status")).to_contain_text("Publish the friendly draft")
    press(page, "Compare")
    expect(page.get_by_role("row", name="Headline").first).to_contain_text("Let's talk about standing desks")


def test_a_large_payment_needs_two_people_and_is_made_once(site, page, browser, qcluster):
    run = invoice_run(Decimal("12400.00"))
    qcluster()
    title, inbox = "Pay $12,400.00 to Oakline?", f"{site}/agentflow/inbox/"
    log_in(page, inbox, StaffFactory(username="alice", groups=["managers"]).username)
    follow(page, title)
    page.get_by_label("Amount").press("Enter")
    assert not run.pending.get().decisions.exists()
    press(page, "Approve payment")
    expect(page.get_by_text("This still needs another person")).to_be_visible()
    assert not Payment.objects.exists()

    # The second approver has a phone, a keyboard and no JavaScript.
    with browser.new_context(java_script_enabled=False, viewport={"width": 390, "height": 800}) as phone:
        second = phone.new_page()
        log_in(second, inbox, StaffFactory(groups=["managers"]).username)
        follow(second, title)
        expect(second.locator("#af-decisions")).to_contain_text("alice Approved")
        second.get_by_label("Comment").press("Tab")
        with second.expect_navigation():
            second.keyboard.press("Enter")
        expect(second.get_by_text(f"Approved: {title}")).to_be_visible()
    wait_for_status(run, "completed")
    assert Payment.objects.get().amount == Decimal("12400.00")


def test_a_payment_that_failed_after_the_money_moved_is_edited_retried_and_made_once(site, page, qcluster):
    run = invoice_run(Decimal("840.00"))
    run_page = f"{site}/admin/agentflow/run/{run.pk}/change/"

    def approve():
        wait_for_status(run, "waiting")
        page.goto(run_page)
        follow(page, "Review")
        press(page, "Approve payment")

    with MailServer() as mail:
        qcluster(flows=["tests.browser.garbled_reply"], settings=mail.settings)
        log_in(page, run_page, SuperuserFactory(groups=["managers"]).username)
        approve()
        assert "garbled" in wait_for_status(run, "failed").error
        assert (GatewayTransfer.objects.count(), Payment.objects.count()) == (1, 0)

        # Whoever edits a payment may not approve it, so someone else mends it.
        approver = page.context.cookies()
        page.context.clear_cookies()
        log_in(page, f"{site}/admin/agentflow/run/{run.pk}/edit/", SuperuserFactory().username)
        page.get_by_label("Supplier").fill("Oakline Timber")
        press(page, "Preview")
        press(page, "Apply the edit")
        press(page, "Retry")

        page.context.add_cookies(approver)
        approve()
        assert wait_for_status(run, "completed", "failed").error == ""
    transfer = GatewayTransfer.objects.get()
    assert (transfer.requests, Payment.objects.get().reference) == (2, str(transfer))
    assert (run.state["supplier"], mail.recipients()) == ("Oakline Timber", ["a@oakline.example"])


def test_progress_arrives_live_and_leaves_a_form_in_use_alone(site, page, qcluster):
    original = runs.start(flows.slow, {"gate": "open"})
    runs.cancel(original)
    run = runs.fork(original.head)
    log_in(page, f"{site}/admin/agentflow/run/{run.pk}/change/", SuperuserFactory().username)
    page.get_by_label("Left side").select_option("b")
    page.get_by_text("Activity").click()
    qcluster(flows=[flows])
    expect(page.locator(".af-progress")).to_have_text(re.compile(r"Pages read\s*3"))
    expect(node(page, "download").locator(".af-busy")).to_be_visible()
    AccountFactory(name="open")
    expect(page.locator("#af-title")).to_contain_text("Completed")
    expect(page.get_by_label("Left side")).to_have_value(str(run.pk))
    expect(page.locator("#af-events")).to_have_attribute("open", "")
    expect(page.locator("#af-events summary")).to_be_focused()


def test_no_page_is_wider_than_a_phone(site, page):
    run = invoice_run(Decimal("840.00"))
    forked, admin = runs.fork(run.head, {"supplier": "x" * 300}), f"{site}/admin/agentflow/run/"
    page.set_viewport_size({"width": 360, "height": 700})
    log_in(page, f"{site}/agentflow/inbox/", SuperuserFactory(groups=["managers"]).username)
    for url in (
        f"{site}/agentflow/inbox/",
        f"{site}/agentflow/inbox/{runs.advance(forked).pending.get().pk}/",
        f"{admin}{forked.pk}/change/",
        f"{admin}{forked.pk}/edit/",
        f"{admin}compare/?left={run.pk}&right={forked.pk}",
        f"{admin}overview/?graph=supplier_payment",
    ):
        assert "default-src 'self'" in page.goto(url).headers["content-security-policy"]
        assert page.locator("html").bounding_box()["width"] == page.locator("html").evaluate("it => it.scrollWidth"), (
            url
        )


def test_every_column_of_the_lists_fits_a_small_laptop(site, page):
    runs.cancel(invoice_run(Decimal("840.00")))
    runs.invoke("supplier_payment", thread="x" * 200)
    page.set_viewport_size({"width": 1100, "height": 700})
    log_in(page, f"{site}/agentflow/inbox/", SuperuserFactory().username)
    for name in ("run", "pendingresponse", "tag"):
        page.goto(f"{site}/admin/agentflow/{name}/")
        assert page.locator(".results").evaluate("it => it.scrollWidth - it.clientWidth") == 0, name
