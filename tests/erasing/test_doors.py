"""Erasing on the run page, over HTTP and by the command, and an erased run behind each of them."""

import json
import re
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.test import Client

from agentflow import runs
from agentflow.models import Checkpoint, PendingResponse, Run, Tag
from agentflow.models.event import Event
from tests.api.helpers import Api, every_row
from tests.erasing import flows
from tests.erasing.flows import MARK, Story, tables_with
from tests.files.storage import Bucket
from tests.support import kit
from tests.support.factories import StaffFactory, SuperuserFactory

pytestmark = pytest.mark.django_db
RUNS = "/admin/agentflow/run/"


@pytest.fixture
def dora():
    return StaffFactory(username="dora", permissions=["view_run", "delete_run"])


def client_of(user):
    client = Client()
    client.force_login(user)
    return client


def confirmation(client, run):
    """The page's text, and a function that sends its form."""
    page = client.get(f"{RUNS}{run.pk}/erase/").text
    body = {"confirm": re.search(r'name="confirm" value="(\w+)"', page)[1]}
    return page, lambda: client.post(f"{RUNS}{run.pk}/erase/", body, follow=True).text


def command(*arguments):
    call_command("agentflow", *map(str, arguments), stdout=(out := StringIO()))
    return out.getvalue()


def test_the_page_says_what_goes_and_sent_twice_it_acts_once(settings, dora):
    story, client = Story(settings), client_of(dora)
    assert 'id="af-erase"' in client.get(f"{RUNS}{story.run.pk}/change/").text
    page, send = confirmation(client, story.run)
    assert all(words in page for words in ("these 2 runs", "Fork b", "What goes", "What stays", "cannot be reversed"))
    assert tables_with(MARK)

    assert "The run has been erased." in send()
    before = every_row()
    page = send()

    assert "had already been erased" in page and "by dora." in page and 'id="af-erase"' not in page
    assert (every_row(), tables_with(MARK), Event.objects.filter(kind="erased").count()) == (before, set(), 2)


def test_the_page_erases_no_run_that_it_did_not_show(dora):
    graph, client = flows.remembering(), client_of(dora)
    run = runs.invoke(graph, {"text": "one"}, thread="t")
    _, send = confirmation(client, run)
    later = runs.start(graph, {"text": "two"}, thread="t")
    assert 'id="af-erase"' not in client.get(f"{RUNS}{later.pk}/change/").text
    page, send_while_live = confirmation(client, run)
    assert "one of these is live" in page and "Erase for good" not in page
    assert "cannot be erased while" in send_while_live()
    runs.advance(later)
    assert "nothing was erased" in send()
    assert not Run.objects.exclude(erased_at=None).exists()


def test_the_page_offers_to_finish_when_the_storage_failed(
    dora, stored, monkeypatch, django_capture_on_commit_callbacks
):
    run, client = runs.invoke(kit.flow("a", state=flows.Scanned), {"scan": flows.scan()}), client_of(dora)
    with monkeypatch.context() as patch, django_capture_on_commit_callbacks(execute=True):
        patch.setattr(Bucket, "delete", lambda *_arguments: kit.boom())
        runs.erase(run)
    assert "Finish erasing" in client.get(f"{RUNS}{run.pk}/change/").text and stored()
    with django_capture_on_commit_callbacks(execute=True):
        client.post(f"{RUNS}{run.pk}/erase/")
    assert "Finish erasing" not in client.get(f"{RUNS}{run.pk}/change/").text and not stored()


def by_lane(user, found):
    return found.filter(lane="ours")


def test_nobody_erases_a_run_that_is_hidden_from_them(settings, dora):
    settings.AGENTFLOW = {"VISIBLE_RUNS": f"{__name__}.by_lane"}
    graph, client, api = flows.remembering(), client_of(dora), Api(dora)
    ours = runs.invoke(graph, {"text": "one"}, thread="t", lane="ours")
    _, send = confirmation(client, ours)
    theirs = runs.start(graph, {"text": "two"}, thread="t", lane="theirs")

    api.post(f"runs/{theirs.pk}/erase/", expect=404)
    refusals = [api.post(f"runs/{ours.pk}/erase/", expect=409)["detail"], send()]
    refusals.append(client.get(f"{RUNS}{ours.pk}/erase/", follow=True).text)

    assert all("one that you may not see" in text and str(theirs.pk) not in text for text in refusals)
    assert not Run.objects.exclude(erased_at=None).exists()
    runs.erase(runs.cancel(theirs))
    assert "The run has been erased." in send()  # on the list, since its lane has gone too


def test_over_http(dora):
    graph, api = kit.flow(kit.ask()), Api(dora)
    run = runs.invoke(graph, {"text": MARK}, thread=MARK)
    assert api.post(f"runs/{run.pk}/erase/", expect=409)["code"] == "conflict"
    assert api.get(f"runs/{runs.cancel(run).pk}/")["erased_at"] is None

    body = api.post(f"runs/{run.pk}/erase/")

    assert (body["erased_by"], body["status"], body["state"], tables_with(MARK)) == ("dora", "cancelled", {}, set())
    assert body["erased_at"] and api.post(f"runs/{run.pk}/erase/") == body


def test_by_the_command():
    run = runs.invoke(kit.flow(kit.ask()), {"text": MARK})
    with pytest.raises(CommandError, match="while it is waiting"):
        command("erase", run.pk)
    with pytest.raises(CommandError, match="No run has the id"):
        command("erase", run.head_id)
    runs.cancel(run)
    assert command("erase", f" {run.pk}\r") == f"Erased {run.pk}.\n"
    assert command("erase", run.pk) == f"Run {run.pk} was already erased.\n"
    assert tables_with(MARK) == set()
    assert re.search(r"Erased +\d{4}-.* by the application", command("show", run.pk))


def test_an_erased_run_opens_everywhere_and_says_so(settings):
    story, boss = Story(settings), SuperuserFactory(groups=["managers"])
    file = story.run.state["scan"]._id
    run, client, api = runs.erase(story.run, by=boss), client_of(boss), Api(boss)
    pages = [RUNS, f"{RUNS}compare/?left={run.pk}&right={story.fork.pk}", f"{RUNS}{run.pk}/erase/"]
    pages += ["/admin/agentflow/pendingresponse/", "/admin/agentflow/pendingresponse/export/?format=csv"]
    pages += ["/agentflow/inbox/?tab=decided", f"{RUNS}{run.pk}/edit/", f"{RUNS}{run.pk}/fork/{run.head_id}/"]
    routes = ["runs/", "tags/", "pending/?status=answered"]
    for one in Run.objects.all():
        pages.append(f"{RUNS}{one.pk}/change/")
        routes += [f"runs/{one.pk}/{part}" for part in ("", "checkpoints/", "events/")]
        assert "Erased" in command("show", one.pk)
    for one in Checkpoint.objects.all():
        pages.append(f"{RUNS}{one.root_id}/change/?at={one.pk}")
        routes.append(f"checkpoints/{one.pk}/")
    for one in PendingResponse.objects.all():
        pages += [f"/admin/agentflow/pendingresponse/{one.pk}/change/", f"/agentflow/inbox/{one.pk}/"]
        routes.append(f"pending/{one.pk}/")
    pages += [f"/admin/agentflow/tag/{one.pk}/change/" for one in Tag.objects.all()]

    for url in pages:
        response = client.get(url, follow=True)
        text = response.getvalue().decode()
        assert response.status_code == 200 and "erased" in text.lower() and MARK not in text, url
    for url in (f"{RUNS}overview/?graph=claims", "/admin/agentflow/tag/", "/admin/agentflow/notice/"):
        assert client.get(url).status_code == 200
    for route in routes:
        assert MARK not in json.dumps(api.get(route))
    assert b"erased" in api.stream(f"runs/{run.pk}/events/").getvalue()
    api.get(f"runs/{run.pk}/files/{file}/", expect=404)
    assert Client().get(story.guests_link).status_code == 404
    for route in (f"runs/{run.pk}/edit/", f"checkpoints/{run.head_id}/fork/"):
        assert "has been erased" in api.post(route, {"changes": {"text": "x"}}, expect=409)["detail"]
    rows = [json.loads(line) for line in command("export", "--format", "jsonl").splitlines()]
    assert [(row["who"], row["decision"], row["title"]) for row in rows] == [
        (name, "approve", "Erased") for name in ("ana", "ana", "ben")
    ]
    assert "fits every live run" in command("check")
