"""axe-core on every page: light on a laptop, and dark on a phone. `SCREENSHOTS=FOLDER` saves pictures of them."""

import os
import shutil
from pathlib import Path

import pytest
from django.apps import apps
from django.utils.text import slugify

from agentflow import reviews
from tests.browser.test_walks import follow, press
from tests.conftest import missing
from tests.inbox.office import Office, buy
from tests.support.browser import sign_in
from tests.support.factories import AccountFactory, SuperuserFactory, UserFactory
from tests.support.npm import node_modules

LOOKS = {"light": {"width": 1200, "height": 800}, "dark": {"width": 360, "height": 700}}
AUDIT = """async ([within, options]) => {
    const fading = () => document.getAnimations().filter(one => one instanceof CSSTransition);
    while (fading().length) fading().forEach(one => one.finish());
    const { violations } = await axe.run(within, options);
    return violations
        .filter(rule => ["serious", "critical"].includes(rule.impact))
        .flatMap(rule => rule.nodes.map(node => `${rule.id}: ${node.html.slice(0, 150)} ${node.any[0]?.message}`));
}"""
# The admin's own frame, filters and tables are Django's markup.
OURS_IN_THE_ADMIN = ".af, [class*=af-]:not(body)"
ADMIN_PAGES = [
    "run/",
    "run/overview/",
    "run/overview/?graph=purchase",
    "run/add/",
    "run/add/?graph=purchase",
    "run/{run}/change/",
    "run/{failed}/change/",
    "run/{fork}/change/",
    "run/{run}/edit/",
    "run/{run}/fork/{checkpoint}/",
    "run/{listening}/send/?name=delivered",
    "run/compare/?left={ended}&right={fork}",
    "pendingresponse/",
    "pendingresponse/{review}/change/",
    "pendingresponse/export/",
    "tag/",
    "notice/",
]


@pytest.fixture
def audit(request, tmp_path, page):
    """Checks the page that is open. The test fails at its end, with the findings of every page."""
    if not shutil.which("npm"):
        missing("Node")
    cache = request.config.cache.mkdir("axe") if hasattr(request.config, "cache") else tmp_path
    page.add_init_script(path=node_modules(Path(__file__).with_name("package.json"), cache) / "axe-core/axe.min.js")

    def check(name, within="html"):
        for scheme, size in LOOKS.items():
            page.emulate_media(color_scheme=scheme)
            page.set_viewport_size(size)
            options = {"resultTypes": ["violations"], "preload": False}
            if scheme == "dark":  # only these rules depend on the colours or the width
                options["runOnly"] = ["color-contrast", "link-in-text-block", "scrollable-region-focusable"]
            check.findings += [f"{name}, {scheme}: {one}" for one in page.evaluate(AUDIT, [within, options])]
            if page.evaluate("document.documentElement.scrollWidth") > size["width"]:
                check.findings.append(f"{name}, {scheme}: wider than the screen")
            if folder := os.environ.get("SCREENSHOTS"):
                page.screenshot(path=Path(folder, f"{slugify(name.replace('/', ' '))}-{scheme}.png"), full_page=True)

    check.findings = []
    return check


def test_the_audit_finds_a_fault(page, audit):
    page.goto("data:text/html,<input>")
    audit("faulty")
    assert any("label: <input>" in finding for finding in audit.findings)


def test_the_inbox_and_the_guests_pages(site, page, audit, settings):
    office, inbox = Office(settings), f"{site}/agentflow/inbox/"
    contested, *_ = (buy(amount).pending.get() for amount in (80, 450, 1200))
    sign_in(page, site, UserFactory(username="bea", groups=["buyers"], permissions=["change_pendingresponse"]))

    page.goto(f"{inbox}{contested.pk}/")
    page.get_by_label("Amount").fill("lots")
    page.get_by_label("Amount").press("Enter")
    press(page, "Claim")
    audit("review")
    press(page, "Let go")
    reviews.claim(contested, by=office.people["former"])
    press(page, "Claim")
    audit("lost claim")
    reviews.unclaim(contested, by=None)

    page.goto(f"{inbox}?tab=open")
    audit("all open")
    page.goto(f"{inbox}{contested.pk}/reassign/")
    page.get_by_label("Guests").fill("ann at example")
    press(page, "Reassign")
    audit("reassign")

    page.goto(inbox)
    audit("inbox")
    for box in page.get_by_role("checkbox").all():
        box.press("Space")
    press(page, "Read those ticked")
    audit("together")
    reviews.answer(contested, "reject", by=office.people["former"])
    press(page, "Approve those ticked")
    assert page.locator("h1").inner_text() == "2 of 3 answers are recorded"
    audit("together result")
    follow(page, "Back to the inbox")
    page.get_by_role("link", name="Decided").click()
    audit("decided")
    assert page.goto(f"{inbox}{office.ids['run']}/").status == 404
    audit("not yours")

    page.goto(f"{inbox}{buy().pending.get().pk}/")
    page.get_by_label("Comment").fill("Agreed by phone")
    page.context.clear_cookies()
    press(page, "Approve")
    assert page.locator("h1").inner_text() == "Nothing was recorded"
    audit("unsent")

    page.context.clear_cookies()
    referrers = []
    page.on("request", lambda request: referrers.append(request.headers.get("referer", "")))
    page.goto(f"{inbox}guest/{office.pending.pk}/?key={office.key}")
    audit("guest")
    with page.expect_download() as download:
        page.get_by_role("link", name="quote.pdf").click()
    assert download.value.path().read_text() == "Oakline's prices"
    page.get_by_label("Signed copy").set_input_files({"name": "signed.pdf", "mimeType": "text/plain", "buffer": b"Ann"})
    press(page, "Approve")
    audit("guest done")
    assert office.pending.decisions.get().changes["signed_copy"].name == "signed.pdf"
    assert set(referrers) == {""}
    assert not audit.findings, "\n".join(audit.findings)


def test_the_admins_pages(site, page, audit, settings):
    office, account = Office(settings), AccountFactory()
    buy(about=[account])
    sign_in(page, site, SuperuserFactory(groups=["buyers"]))
    for path in ADMIN_PAGES:
        assert page.goto(f"{site}/admin/agentflow/{path.format(**office.ids)}").ok
        audit(path, OURS_IN_THE_ADMIN)
    page.goto(f"{site}/admin/agentflow/run/{office.ids['erasable']}/change/")
    follow(page, "Erase…")
    audit("erase", OURS_IN_THE_ADMIN)
    press(page, "Erase for good")
    assert "This run was erased" in page.locator("#af-erased").inner_text()
    audit("erased", OURS_IN_THE_ADMIN)
    page.goto(f"{site}/admin/agentflow/run/")
    page.locator("#action-toggle").check()
    page.locator("select[name=action]").select_option("cancel")
    page.locator("button[name=index]").click()
    page.locator("#af-chosen").wait_for()
    audit("bulk", OURS_IN_THE_ADMIN)
    settings.ROOT_URLCONF = "tests.admin.row_urls"
    assert page.goto(f"{site}/office/bank/account/{account.pk}/change/").ok
    audit("row", OURS_IN_THE_ADMIN)
    assert not audit.findings, "\n".join(audit.findings)


def test_the_demos_pages(site, page, audit):
    page.goto(f"{site}/login/")
    audit("demo login")
    sign_in(page, site, SuperuserFactory())
    assert page.goto(f"{site}/purchases/").ok
    page.locator("form:has([name=quote])").evaluate("form => { form.noValidate = true; form.requestSubmit(); }")
    page.locator(".errorlist").first.wait_for()
    audit("demo purchases")
    if apps.is_installed("project.support"):
        assert page.goto(f"{site}/support/").ok
        audit("demo support")
    assert not audit.findings, "\n".join(audit.findings)
