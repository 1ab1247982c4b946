"""A payment's reviewers in German, on a phone, from the mail to the ledger. `SCREENSHOTS=FOLDER` saves pictures."""

import os
import re
from decimal import Decimal
from email.header import decode_header, make_header

from playwright.sync_api import expect

from agentflow import runs
from tests.bank.models import Ledger
from tests.browser import german_flows
from tests.browser.test_walks import follow, press
from tests.support.browser import sign_in
from tests.support.factories import AccountFactory, UserFactory
from tests.support.smtp import MailServer
from tests.support.waiting import wait_for_status, wait_until


def test_a_payment_is_lowered_seconded_and_confirmed_in_german(site, page, settings, qcluster):
    def look(name):
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth"), f"{name} overflows a phone"
        if folder := os.environ.get("SCREENSHOTS"):
            page.screenshot(path=f"{folder}/german-{name}.png", full_page=True)

    def open_mail(to):
        mail = wait_until(lambda: [one for one in smtp.received if one["To"] == to], what=f"mail to {to}")[0]
        text = mail.get_payload(decode=True).decode()
        assert text.startswith(f"Wartet auf Ihre Entscheidung: {make_header(decode_header(mail['Subject']))}")
        page.goto(re.search(r"Hier prüfen: (\S+)", text)[1])

    settings.LANGUAGE_CODE, settings.USE_THOUSAND_SEPARATOR, settings.AGENTFLOW = "de", True, {"BASE_URL": site}
    anna, bernd = (
        UserFactory(username=name, email=f"{name}@example.com", groups=["Kasse"]) for name in ("anna", "bernd")
    )
    AccountFactory()
    page.set_viewport_size({"width": 360, "height": 700})
    with MailServer() as smtp:
        qcluster(flows=[german_flows], agentflow=settings.AGENTFLOW, settings={**smtp.settings, "LANGUAGE_CODE": "de"})
        run = runs.start(german_flows.zahlung, {"betrag": Decimal("3720.00")})
        sign_in(page, site, anna)
        open_mail("anna@example.com")
        expect(page.get_by_label("Betrag")).to_have_value("3720,00")
        page.get_by_label("Betrag").fill("2,500")
        page.get_by_label("Kommentar").fill("Ohne die doppelte Position.")
        press(page, "Genehmigen")
        expect(page.get_by_text("Schreiben Sie 2500 oder 2,5.")).to_be_visible()
        look("1-refused")
        page.get_by_label("Betrag").fill("2.500")
        press(page, "Genehmigen")
        expect(page.get_by_text("Ihre Genehmigung ist erfasst.")).to_be_visible()

        sign_in(page, site, bernd)
        page.goto(f"{site}/agentflow/inbox/")
        look("2-inbox")
        pending = run.pending.get()
        page.goto(f"{site}/agentflow/inbox/together/?id={pending.pk}")
        yes, no = (page.get_by_role("button", name=f"Ausgewählte {verb}").bounding_box() for verb in ("gen", "abl"))
        assert yes["y"] == no["y"] or (yes["x"], yes["width"]) == (no["x"], no["width"])
        look("3-together")
        page.goto(f"{site}/agentflow/inbox/{pending.pk}/")
        comment, button = page.get_by_text("Ohne die doppelte"), page.get_by_role("button", name="Genehmigen")
        assert comment.bounding_box()["y"] < button.bounding_box()["y"]
        look("4-second")
        press(page, "Genehmigen")
        expect(page.get_by_text("Genehmigt: Betrag 2.500,00 (vorher 3.720,00)")).to_be_visible()

        open_mail(german_flows.SUPPLIER.email)
        look("5-guest")
        page.get_by_label("Betrag").fill("2.499,50")
        press(page, "Genehmigen")
        expect(page.get_by_role("heading", name="Ihre Antwort ist erfasst")).to_be_visible()
        look("6-guest-done")
        wait_for_status(run, "completed")
    assert Ledger.objects.get().amount == Decimal("2499.50")

    page.goto(f"{site}/agentflow/inbox/?tab=decided")
    look("7-decided")
    follow(page, "Betrag 2.500,00 (vorher 3.720,00), erneut angefragt als „2500 € an Kerf zahlen?“")
    expect(page.get_by_text("Der Vorgang ist abgeschlossen.")).to_be_visible()
    look("8-closed")
