import html
import json
import re

import pytest
from django.urls import reverse

from agentflow import Guest, reviews, runs
from agentflow.models import Run
from tests.files import flows
from tests.files.flows import Line, order, pdf, read
from tests.files.test_pruning import prune
from tests.support.factories import StaffFactory, SuperuserFactory, UserFactory


@pytest.fixture
def manager(db, client):
    client.force_login(UserFactory(groups=["managers"]))


@pytest.fixture
def operator(db, client):
    client.force_login(SuperuserFactory())


def review_of(run):
    return reverse("agentflow:review", args=[run.pending.get().pk])


def links(response):
    found = re.findall(r'<a href="([^"]*/files/[^"]*)"[^>]*><bdi>(.*?)</bdi>', response.text)
    return {html.unescape(name): url for url, name in found}


def fetch(client, url):
    response = client.get(url)
    return b"".join(response.streaming_content) if response.status_code == 200 else response.status_code


def ticked(response):
    """What a browser would send again of the files that were chosen before."""
    fields = {}
    for name, value in re.findall(
        r'<input type="checkbox" name="(value-[^"]*)" value="([^"]*)" checked>', response.text
    ):
        fields.setdefault(name, []).append(value)
    return fields


def approve(client, run, **fields):
    return client.post(
        review_of(run), {"decision": "approve", **{f"value-{name}": one for name, one in fields.items()}}
    )


def test_a_reviewer_sees_and_downloads_only_the_questions_files(client, manager):
    name = "<img src=x>.pdf"
    run = runs.invoke(
        flows.purchase, order(quote=pdf(b"q" * 2048, name), secret=pdf(), lines=[Line("taxi", pdf(b"taxi"))])
    )
    page = client.get(review_of(run))
    assert "2.0\xa0KB" in page.text and name not in page.text and "multipart/form-data" in page.text
    assert {name: fetch(client, url) for name, url in links(page).items()} == {name: b"q" * 2048, "quote.pdf": b"taxi"}
    url = links(page)[name]
    assert fetch(client, url.replace(run.state["quote"]._id, run.state["secret"]._id)) == 404
    client.force_login(StaffFactory(permissions=["view_run"]))
    assert fetch(client, url) == 404
    client.logout()
    assert fetch(client, url) == 302


def test_a_reviewer_replaces_adds_and_removes_files(client, manager):
    run = runs.invoke(flows.purchase, order(photos=[pdf(b"a"), pdf(b"b")], terms=pdf()))
    state, url = run.state, review_of(run)
    removed = {"photos-remove": state["photos"][0]._id, "terms-remove": state["terms"]._id}
    assert (
        approve(client, run, quote=pdf(b"new", "new.pdf"), photos=[pdf(b"c"), pdf(b"")], **removed).status_code == 302
    )
    state = runs.advance(run).state
    assert (read(state["quote"]), [read(one) for one in state["photos"]]) == (b"new", [b"b", b"c", b""])
    assert state["terms"] is None
    assert fetch(client, links(client.get(url))["new.pdf"]) == b"new"


def test_a_guest_downloads_and_uploads_while_their_link_lives(client, db, settings):
    settings.AGENTFLOW = {"BASE_URL": "http://testserver"}
    run, guest = runs.invoke(flows.purchase, order(secret=pdf())), Guest("supplier@example.com")
    link = reviews.link(reviews.reassign(run.pending.get(), [guest], by=None), guest)
    url = html.unescape(links(client.get(link))["quote.pdf"])
    assert fetch(client, url) == b"quote"
    assert fetch(client, url.replace(run.state["quote"]._id, run.state["secret"]._id)) == 404
    assert client.post(link, {"decision": "approve", "value-terms": pdf(b"signed")}).status_code == 302
    assert read(runs.advance(run).state["terms"]) == b"signed"
    assert fetch(client, url) == 410


def test_an_untouched_form_changes_nothing(client, manager):
    run = runs.invoke(flows.purchase, order(lines=[Line("taxi", pdf())]))
    pending, lines = run.pending.get(), json.dumps(run.head._plain_state()["lines"])
    assert approve(client, run, quote="", photos="", lines=lines).status_code == 302
    assert pending.decisions.get().changes == {}


def test_too_large_a_file_is_refused_and_all_else_is_kept(client, manager, settings):
    settings.AGENTFLOW = {"MAX_FILE_BYTES": 5}
    run = runs.invoke(flows.purchase, order())
    page = approve(client, run, quote=pdf(b"new"), photos=[pdf(b"123456", "big.png"), pdf(b"small")], amount="77")
    assert "“big.png” is too large. A file can be at most 5\xa0bytes." in page.text and 'value="77"' in page.text
    assert client.post(review_of(run), {"decision": "approve", **ticked(page)}).status_code == 302
    state = runs.advance(run).state
    assert (read(state["quote"]), [read(one) for one in state["photos"]]) == (b"new", [b"small"])


@pytest.mark.parametrize("spoil", [lambda receipt: "x" + receipt, lambda receipt: [prune(), receipt][1]])
def test_an_altered_or_pruned_receipt_asks_for_the_file_again(client, manager, spoil):
    run = runs.invoke(flows.purchase, order())
    [receipt] = ticked(approve(client, run, quote=pdf(b"new"), amount="many"))["value-quote-kept"]
    assert "Choose it again" in approve(client, run, **{"quote-kept": spoil(receipt)}).text
    assert run.pending.exists()


def test_raw_json_names_uploads_and_nobody_elses_files(client, manager):
    run = runs.invoke(flows.purchase, order(secret=pdf()))

    def lines(receipt):
        return json.dumps([{"what": "taxi", "receipt": receipt}])

    def taxi():
        return {"lines-files": pdf(b"taxi", "taxi.pdf")}

    assert "already holds" in approve(client, run, lines=lines(run.head._plain_state()["secret"])).text
    assert "does not use “taxi.pdf”" in approve(client, run, lines=lines(None), **taxi()).text
    assert approve(client, run, lines=lines({"upload": "taxi.pdf"}), **taxi()).status_code == 302
    assert read(runs.advance(run).state["lines"][0].receipt) == b"taxi"


def test_a_reviews_own_form_takes_a_file(client, manager):
    run, untouched = (runs.invoke(flows.formed, order()) for _ in range(2))
    assert "quote.pdf" in links(client.get(review_of(run)))
    page = approve(client, run, quote=pdf(name="quote.exe"), amount=5)
    assert "Only a PDF" in page.text and "Choose it again" in page.text
    assert approve(client, run, quote=pdf(b"new"), amount=5).status_code == 302
    assert approve(client, untouched, amount=5).status_code == 302
    assert [read(runs.advance(one).state["quote"]) for one in (run, untouched)] == [b"new", b"quote"]


def test_a_start_clicked_twice_makes_one_run_whose_page_links_the_file(client, operator):
    url = reverse("admin:agentflow_run_add") + "?graph=files_purchase"
    for _ in range(2):
        page = client.post(url, {"value-quote": pdf(), "drawn": "0"}, follow=True)
    assert Run.objects.count() == 1
    assert fetch(client, links(page)["quote.pdf"]) == b"quote"
    client.force_login(StaffFactory(groups=["managers"]))
    assert fetch(client, links(page)["quote.pdf"]) == 403


def test_an_edit_keeps_its_upload_from_the_preview_to_the_confirmation(client, operator):
    run = runs.invoke(flows.purchase, order())
    url = reverse("admin:agentflow_run_edit", args=[run.pk])
    page = client.post(url, {"value-quote": pdf(b"new", "new.pdf")})
    seal = re.search(r'name="confirm" value="(\w+)"', page.text)[1]
    page = client.post(url, {"confirm": seal, **ticked(page)}, follow=True)
    assert {name: fetch(client, url) for name, url in links(page).items()} == {"quote.pdf": b"quote", "new.pdf": b"new"}


def test_a_message_sent_twice_counts_once_and_another_file_counts_again(client, operator):
    run = runs.invoke(flows.delivery)
    url = reverse("admin:agentflow_run_send", args=[run.pk]) + "?name=again"
    for content in (b"one", b"one", b"two"):
        page = client.post(url, {"value-papers": pdf(content), "drawn": "0"}, follow=True)
    assert Run.objects.get().unread == 2
    assert fetch(client, links(page)["quote.pdf"]) == b"two"
