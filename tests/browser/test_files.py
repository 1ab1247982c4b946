"""Files, chosen and downloaded in a real browser."""

from django.urls import reverse

from agentflow import runs
from tests.browser.test_walks import press
from tests.files import flows
from tests.files.flows import Line, order, pdf, read
from tests.files.storage import storages_in
from tests.support.browser import log_in
from tests.support.factories import StaffFactory


def chosen(name, content):
    return {"name": name, "mimeType": "text/html", "buffer": content}


def test_a_reviewer_downloads_a_file_and_replaces_it_past_an_error(site, page, settings, tmp_path):
    settings.STORAGES, settings.AGENTFLOW = storages_in(tmp_path / "bucket"), {"MAX_FILE_BYTES": 1024}
    given = order(quote=pdf(b"old", "Angebot für Müller.pdf"), photos=[pdf(name="a.png")], lines=[Line("taxi", pdf())])
    run = runs.invoke(flows.purchase, given)
    log_in(
        page,
        site + reverse("agentflow:review", args=[run.pending.get().pk]),
        StaffFactory(groups=["managers"]).username,
    )
    with page.expect_download() as started:
        page.get_by_role("link", name="Angebot für Müller.pdf").click()
    assert started.value.path().read_bytes() == b"old"

    page.get_by_label("Quote", exact=True).set_input_files(chosen("new.html", b"<p>new"))
    page.get_by_label("Photos", exact=True).set_input_files(chosen("huge.png", bytes(1025)))
    page.get_by_label("Remove a.png").check()
    press(page, "Approve")
    assert page.get_by_text("“huge.png” is too large").is_visible()
    press(page, "Approve")
    run.refresh_from_db()
    assert (read(run.state["quote"]), run.state["photos"]) == (b"<p>new", [])
