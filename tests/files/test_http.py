import json

import pytest
from django.test import Client

from agentflow import END, START, Graph, Interrupt, register, runs
from agentflow.models import Run
from tests.api.helpers import EVERY_PERMISSION, ROOT, Api
from tests.files import flows
from tests.files.flows import order, pdf, read
from tests.support.factories import UserFactory

UPLOAD = {"upload": "scan"}


@pytest.fixture
def api(db):
    return Api(UserFactory(permissions=EVERY_PERMISSION, groups=["managers"]))


def upload(api, path, body, expect=200, **parts):
    response = api.client.post(ROOT + path, {"json": json.dumps(body), **(parts or {"scan": pdf(b"scan")})})
    assert response.status_code == expect, response.content
    return response.json()


def download(api, path):
    response = api.client.get(ROOT + path)
    return b"".join(response.streaming_content) if response.status_code == 200 else response.status_code


def test_a_file_goes_up_with_a_start_and_comes_down(api):
    given = {"quote": UPLOAD, "lines": [{"what": "taxi", "receipt": {"upload": "b"}}]}
    run = upload(api, "runs/", {"graph": "files_purchase", "input": given}, 201, scan=pdf(), b=pdf(b"taxi", 'é".html'))
    quote, receipt = run["state"]["quote"], run["state"]["lines"][0]["receipt"]
    assert (quote["name"], quote["size"], quote["content_type"]) == ("quote.pdf", 5, "application/pdf")
    assert download(api, f"runs/{run['id']}/files/{quote['id']}/") == b"quote"
    response = api.client.get(f"{ROOT}runs/{run['id']}/files/{receipt['id']}/")
    assert b"".join(response.streaming_content) == b"taxi"
    assert response["Content-Disposition"].startswith("attachment; filename*=utf-8''%C3%A9")
    assert (response["Content-Type"], response["X-Content-Type-Options"]) == ("application/octet-stream", "nosniff")
    assert "no-store" in response["Cache-Control"] and response["Content-Length"] == "4"


def test_an_answer_adds_to_a_list_and_its_author_can_read_it_back(api):
    run = runs.invoke(flows.purchase, order(photos=[pdf(b"old")]))
    path = f"pending/{run.pending.get().pk}/"
    changes = {"photos": [*api.get(path)["values"]["photos"], UPLOAD]}
    answered = upload(api, f"{path}answer/", {"decision": "approve", "changes": changes})
    ids = [one["id"] for one in answered["decisions"][0]["changes"]["photos"]]
    assert [download(api, f"{path}files/{id}/") for id in ids] == [b"old", b"scan"]


def test_edits_forks_resumes_and_messages_take_files(api):
    run = runs.invoke(flows.purchase, order())
    upload(api, f"runs/{run.pk}/edit/", {"changes": {"terms": UPLOAD}})
    fork = upload(api, f"checkpoints/{run.head_id}/fork/", {"changes": {"terms": UPLOAD}}, 201)
    assert [read(Run.objects.get(pk=pk).state["terms"]) for pk in (run.pk, fork["id"])] == [b"scan"] * 2

    def ask(papers):
        if not papers:
            raise Interrupt("Bring papers")

    graph = Graph("asking", flows.Papers)
    graph.add("ask", ask)
    graph.edge(START, "ask", END)
    paused, waiting = runs.invoke(register(graph)), runs.invoke(flows.delivery, thread="t")
    upload(api, f"runs/{paused.pk}/resume/", {"update": {"papers": [UPLOAD]}})
    upload(api, "messages/", {"graph": "files_delivery", "thread": "t", "name": "signed", "value": [UPLOAD]})
    assert [read(runs.advance(one).state["papers"][0]) for one in (paused, waiting)] == [b"scan"] * 2


def test_json_cannot_name_a_file_from_elsewhere(api):
    theirs = runs.start(flows.purchase, order(quote=pdf(b"theirs"))).head._plain_state()["quote"]
    run = runs.invoke(flows.purchase, order(secret=pdf(b"secret"), notes=theirs))
    runs.start(flows.delivery, thread="t")
    pending, secret = run.pending.get().pk, run.head._plain_state()["secret"]
    for path, body in [
        ("runs/", {"graph": "files_purchase", "input": {"quote": theirs}}),
        (f"runs/{run.pk}/edit/", {"changes": {"lines": [{"what": "x", "receipt": theirs}]}}),
        (f"checkpoints/{run.head_id}/fork/", {"changes": {"photos": [theirs]}}),
        (f"pending/{pending}/answer/", {"decision": "approve", "changes": {"quote": secret}}),
        ("messages/", {"graph": "files_delivery", "thread": "t", "name": "signed", "value": [theirs]}),
    ]:
        assert "already holds" in api.post(path, body, 400)["detail"]
    assert [download(api, f"pending/{pending}/files/{one['id']}/") for one in (theirs, secret)] == [404, 404]


def test_json_cannot_rename_a_file(api):
    run = runs.invoke(flows.purchase, order())
    quote = run.head._plain_state()["quote"]
    edited = api.post(f"runs/{run.pk}/edit/", {"changes": {"terms": {**quote, "name": "x.exe", "size": 1}}})
    assert edited["state"]["terms"] == quote


def test_a_viewer_gets_what_their_runs_hold_or_inherited(db, settings):
    settings.AGENTFLOW = {"VISIBLE_RUNS": f"{__name__}.only_forks"}
    source, other = (runs.invoke(flows.purchase, order(quote=pdf(content))) for content in (b"source", b"other"))
    fork, api = runs.fork(source.head), Api(UserFactory(permissions=["view_run"]))
    runs.edit(fork, {"quote": pdf(b"own")})
    ids = [Run.objects.get(pk=run.pk).state["quote"]._id for run in (source, fork, other)]
    found = [download(api, f"runs/{fork.pk}/files/{id}/") for id in (*ids, "..", "%00")]
    assert found == [b"source", b"own", 404, 404, 404]


def only_forks(user, found):
    return found.exclude(fork_label="a")


def test_bad_uploads_are_explained(api, settings, stored):
    settings.AGENTFLOW = {"MAX_FILE_BYTES": 4}
    start = {"graph": "files_purchase", "input": {"quote": UPLOAD}}
    assert "too large" in upload(api, "runs/", start, 400, scan=pdf(b"12345"))["fields"]["quote"][0]
    assert "No value uses" in upload(api, "runs/", start, 400, scan=pdf(b"1"), more=pdf(b"2"))["fields"]["more"][0]
    assert "No value uses" in upload(api, "runs/", {"graph": "files_purchase"}, 400)["fields"]["scan"][0]
    assert "upload" in upload(api, "runs/", start, 400, other=pdf(b"1"))["fields"]["quote"][0]
    assert "twice" in upload(api, "runs/", start, 400, scan=[pdf(b"1"), pdf(b"2")])["detail"]
    assert "part named 'json'" in upload(api, "runs/", start, 415, thread="t")["detail"]
    assert api.send("POST", "runs/", b"x", content_type="multipart/form-data").status_code == 400
    assert stored() == [] and not Run.objects.exists()


def test_a_session_uploads_with_its_csrf_token_and_the_json_as_a_file(api):
    client, token = Client(enforce_csrf_checks=True), "a" * 32
    client.force_login(api.user)
    client.cookies["csrftoken"] = token
    body = json.dumps({"graph": "files_purchase", "input": {"quote": UPLOAD}}).encode()
    for headers, status in (({}, 403), ({"X-CSRFToken": token}, 201)):
        response = client.post(f"{ROOT}runs/", {"json": pdf(body, "body.json"), "scan": pdf()}, headers=headers)
        assert response.status_code == status, response.content
