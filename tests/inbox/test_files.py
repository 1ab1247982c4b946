"""Files on the pages that guests, claims and deciding together add."""

import pytest
from django.core.files.uploadedfile import SimpleUploadedFile

from agentflow import reviews, runs
from tests.inbox.office import GUEST, buy, keep_files_in_memory, purchases
from tests.inbox.reading import Page, read, typed
from tests.inbox.test_review import url


@pytest.fixture
def pending(db, settings):
    keep_files_in_memory(settings)
    purchases(assign=lambda: ["managers", GUEST])
    return buy().pending.get()


def signed():
    return {"signed_copy": SimpleUploadedFile("signed.pdf", b"Signed")}


def test_a_guest_downloads_only_that_reviews_files_and_only_while_it_is_open(client, pending):
    link = reviews.link(pending, GUEST)
    [download] = read(client, link).links()
    response = client.get(download)
    assert (response.getvalue(), response["Referrer-Policy"]) == (b"Oakline's prices", "no-referrer")
    own, other = (asked.values["quote"]._id for asked in (pending, buy().pending.get()))
    refused = client.get(download.replace(own, other))
    assert (refused.status_code, refused["Referrer-Policy"]) == (404, "no-referrer")
    client.post(link, typed(read(client, link), signed(), decision="approve"))
    assert pending.decisions.get().changes["signed_copy"].size == 6
    assert client.get(download).status_code == 410


def test_a_chosen_file_outlives_claiming_and_letting_go(client, manager, pending):
    page = Page(client.post(url(pending), typed(read(client, url(pending)), signed(), claim="take")))
    page = Page(client.post(url(pending), typed(page, claim="drop"), follow=True))
    client.post(url(pending), typed(page, decision="approve"))
    assert pending.decisions.get().changes["signed_copy"].name == "signed.pdf"


def test_a_lost_race_names_the_file_that_was_not_taken(client, manager, colleague, pending):
    stale = read(client, url(pending))
    reviews.claim(pending, by=colleague)
    text = Page(client.post(url(pending), typed(stale, signed(), claim="take"))).text()
    assert "What you typed Signed copy signed.pdf" in text


def test_files_open_from_the_page_of_several(client, manager, pending):
    [download] = [link for link in read(client, "/agentflow/inbox/together/", id=pending.pk).links() if "files" in link]
    assert client.get(download).getvalue() == b"Oakline's prices"


def test_a_guest_whose_run_was_cancelled_is_not_told_that_it_was_decided(client, pending):
    link = reviews.link(pending, GUEST)
    stale = read(client, link)
    runs.cancel(pending.run)
    text = Page(client.post(link, typed(stale, signed(), decision="approve"))).text()
    assert "It no longer waits for your answer." in text and "signed.pdf" in text
