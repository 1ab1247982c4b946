"""An operator mends runs on real workers, and the pages say what was done and by whom."""

import os
import re
from pathlib import Path

from playwright.sync_api import expect

from agentflow import runs
from tests.browser import flows
from tests.browser.test_walks import follow, node, press
from tests.support.browser import sign_in
from tests.support.factories import SuperuserFactory, UserFactory
from tests.support.waiting import wait_for_status


def check_widths(page, name):
    """Nothing is cut off on a laptop. On a phone only the admin's own lists scroll, within their box."""
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=Path(folder) / f"record-{name}-{width}.png", full_page=True)
        boxes = "html, .af-scroll" if width < 400 else "html, .af-scroll, .results"
        assert page.locator(boxes).evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)"), width


def test_the_pages_follow_the_record_of_runs_that_are_retried_skipped_and_forked(site, page, qcluster):
    qcluster(flows=[flows])
    starter = UserFactory(username="samantha.okonkwo@purchasing.example.com")
    run, other = (runs.start(flows.declined, thread=f"order-{number}", by=starter) for number in (1, 2))
    for one in (run, other):
        wait_for_status(one, "failed")
    sign_in(page, site, SuperuserFactory(username="olga"))
    page.goto(f"{site}/admin/agentflow/run/?q=samantha")
    check_widths(page, "list")
    page.locator("#action-toggle").check()
    page.locator("select[name=action]").select_option("retry")
    with page.expect_navigation():
        page.locator("button[name=index]").click()
    check_widths(page, "bulk")
    runs.release(other, by=starter)
    press(page, "Retry")
    expect(page.locator(".messagelist")).to_contain_text(
        "order-2” is left alone. Its status is now: Failed and released"
    )
    expect(page.locator(".messagelist")).to_contain_text("Retrying 1 run.")

    follow(page, "order-1")
    expect(page.locator("#af-status")).to_contain_text("2 attempts failed")
    runs.edit(run, None, goto="report", by=starter)
    expect(page.locator("#af-timeline")).to_contain_text("Skipped charge_the_customers_card, and moved on to report")
    expect(node(page, "report")).to_have_class(re.compile("af-waiting"))
    check_widths(page, "skipped")
    press(page, "Retry")
    expect(page.locator("#af-title")).to_contain_text("Completed")

    first = run.history()[0]
    runs.fork(first, by=starter)
    page.reload()
    page.get_by_label("Left side").select_option(label="b")
    wait_for_status(runs.fork(first), "failed")
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # an ended run's page polls rarely
    expect(page.locator("#af-family li").last).to_have_text(re.compile(r"Fork c\s+from Input\s+Failed"))
    expect(page.get_by_label("Left side").locator(":checked")).to_have_text("b")
    page.locator("#af-events summary").click()
    expect(page.locator("#af-events li", has_text="Retried").first).to_contain_text("by olga")
    check_widths(page, "run")

    follow(page, "Browser declined")
    expect(page.locator("#af-nodes tr", has_text="charge_the_customers_card").locator(".af-badge")).to_have_text("5")
    check_widths(page, "overview")
    page.goto(f"{site}/admin/agentflow/tag/")
    check_widths(page, "tags")
