"""Forms on a phone, with a slow connection, a lost session and no network. `SCREENSHOTS=FOLDER` saves pictures."""

import threading

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from agentflow.inbox import posting
from agentflow.models import Run
from project.payments.models import GatewayTransfer, Payment
from tests.browser.test_accessibility import OURS_IN_THE_ADMIN, audit  # noqa: F401
from tests.browser.test_walks import invoice_run, press
from tests.support.browser import sign_in
from tests.support.factories import PASSWORD, StaffFactory, SuperuserFactory
from tests.support.waiting import wait_for_status

PHONE = {"width": 360, "height": 700}
COMMENT = "Checked against the order.\nThe <rest> follows."


@pytest.fixture
def double_click(page, monkeypatch):
    """Clicks again while the server is still at the first click, whose answer the browser then throws away."""
    take_turn = posting._take_turn

    def click(name):
        first, second = threading.Event(), threading.Event()

        def slowly(*arguments):
            if first.is_set():
                second.set()
                return take_turn(*arguments)
            earlier = take_turn(*arguments)
            first.set()
            assert second.wait(60)
            return earlier

        button = page.get_by_role("button", name=name, exact=True)
        button.scroll_into_view_if_needed()
        box = button.bounding_box()
        with monkeypatch.context() as patch:
            patch.setattr(posting, "_take_turn", slowly)
            for arrived in (first, second):
                page.mouse.click(box["x"] + 9, box["y"] + 9)
                assert arrived.wait(60)
            expect(page.get_by_text("It was acted on once")).to_be_visible()

    return click


def test_a_payment_is_approved_and_forked_once_by_double_clicks(site, page, qcluster, double_click, audit):  # noqa: F811
    run = invoice_run(840)
    qcluster()
    page.set_viewport_size(PHONE)
    sign_in(page, site, SuperuserFactory(groups=["managers"]))
    page.goto(f"{site}/agentflow/inbox/{run.pending.get().pk}/")
    page.get_by_label("Comment").fill(COMMENT)
    double_click("Approve payment")
    expect(page.get_by_role("status").first).to_contain_text("Approved")
    audit("approved twice")
    wait_for_status(run, "completed")
    assert Payment.objects.count() == GatewayTransfer.objects.count() == 1

    page.goto(f"{site}/admin/agentflow/run/{run.pk}/fork/{run.checkpoints.order_by('pk').first().pk}/")
    press(page, "Preview")
    double_click("Start fork b")
    expect(page.get_by_text("Fork b has started")).to_be_visible()
    audit("forked twice", OURS_IN_THE_ADMIN)
    assert Run.objects.filter(parent=None).count() == 2
    assert not audit.findings


def test_an_answer_outlives_its_session_with_no_script(site, browser):
    pending, user = invoice_run(840).pending.get(), StaffFactory(groups=["managers"])
    with browser.new_context(java_script_enabled=False, viewport=PHONE) as context:
        page = context.new_page()
        sign_in(page, site, user)
        page.goto(f"{site}/agentflow/inbox/{pending.pk}/")
        page.get_by_label("Comment").fill(COMMENT)
        Session.objects.all().delete()
        press(page, "Reject payment")
        expect(page.locator("h1")).to_have_text("Nothing was recorded")
        expect(page.locator("dd").last).to_have_text(COMMENT)
        expect(page.locator("#af-about")).to_have_text(pending.title)  # which the form posted
        assert "Oakline" not in page.content().replace(pending.title, "")

        with context.expect_page() as opened:
            page.get_by_role("link", name="Sign in").click()
        opened.value.get_by_label("Username").fill(user.username)
        opened.value.get_by_label("Password").fill(PASSWORD)
        press(opened.value, "Log in")
        press(page, "Continue")
        expect(page.get_by_role("alert")).to_contain_text(f"You are signed in as {user.username}")
        assert not pending.decisions.exists()
        press(page, "Send it again")
        assert (pending.decisions.get().decision, pending.decisions.get().comment) == ("reject", COMMENT)


def test_text_stays_when_the_network_drops_and_focus_goes_to_a_wrong_field(site, page, audit):  # noqa: F811
    pending = invoice_run(840).pending.get()
    page.set_viewport_size(PHONE)
    sign_in(page, site, SuperuserFactory(groups=["managers"]))
    page.goto(f"{site}/admin/agentflow/run/add/?graph=content_pipeline")
    press(page, "Start")
    expect(page.get_by_label("Topic")).to_be_focused()
    audit("empty start", OURS_IN_THE_ADMIN)

    page.goto(f"{site}/agentflow/inbox/{pending.pk}/")
    press(page, "Reject payment")
    expect(page.get_by_label("Comment")).to_be_focused()
    page.keyboard.type("Not ours.")
    page.context.set_offline(True)
    page.get_by_role("button", name="Reject").click()
    expect(page.get_by_text("The site cannot be reached")).to_be_in_viewport()
    expect(page.get_by_label("Comment")).to_have_value("Not ours.")
    assert "Not ours" not in page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    audit("offline")

    page.context.set_offline(False)
    page.context.clear_cookies()
    press(page, "Reject payment")
    audit("signed out")
    sign_in(page, site, StaffFactory())
    press(page, "Continue")
    audit("new session")
    press(page, "Send it again")
    expect(page.get_by_role("alert")).to_contain_text("That account may not do this now")
    expect(page.locator("dd").last).to_have_text("Not ours.")
    audit("no access")
    assert not pending.decisions.exists() and not audit.findings
