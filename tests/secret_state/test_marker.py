"""A marker in a secret goes through every feature, and is found only by those who may see it."""

import io
import logging
from datetime import timedelta

import pytest
from asgiref.sync import async_to_sync
from django.core.management import call_command
from django.test import AsyncClient, Client
from django.urls import reverse
from django.views.debug import ExceptionReporter
from django_q.models import OrmQ
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from agentflow import Secret, reviews, runs
from agentflow.graph.secret import ENVELOPE
from agentflow.models import Checkpoint, PendingResponse, Run
from agentflow.testing import drain
from tests.api.helpers import EVERY_PERMISSION, ROOT, Api
from tests.inbox.reading import Page, read, typed
from tests.secret_state import flows
from tests.secret_state.helpers import IBAN, MARKER, OLD, OTHER, Private, tables_with
from tests.support.factories import StaffFactory, UserFactory
from tests.support.kit import after, ask, decide, flow, fresh, state_of
from tests.support.waiting import wait_for_status

told = []


def listen(notice):
    told.append(repr(vars(notice)))


def admin(name, *args):
    return reverse(f"admin:agentflow_{name}", args=args)


def client_of(user):
    client = Client()
    client.force_login(user)
    return client


def text_of(response):
    assert response.status_code == 200
    return b"".join(response.streaming_content).decode() if response.streaming else response.text


def addresses():
    """Every page and route that shows values, for each run, checkpoint and question."""
    tops = list(Run.objects.filter(parent=None).order_by("pk"))
    yield from (admin(f"{model}_changelist") for model in ("run", "pendingresponse", "tag"))
    yield from (f"{admin('pendingresponse_export')}?format={kind}" for kind in ("csv", "jsonl"))
    yield f"{admin('run_compare')}?left={tops[0].pk}&right={tops[-1].pk}"
    yield from (f"{ROOT}{name}/" for name in ("runs", "tags"))
    for run in tops:
        yield from (admin("run_change", run.pk), admin("run_edit", run.pk), admin("run_fork", run.pk, run.head_id))
    for run in Run.objects.all():
        yield from (f"{ROOT}runs/{run.pk}/{part}" for part in ("", "checkpoints/", "events/"))
    for checkpoint in Checkpoint.objects.all():
        yield from (
            f"{admin('run_change', checkpoint.root_id)}?at={checkpoint.pk}",
            f"{ROOT}checkpoints/{checkpoint.pk}/",
        )
    for pending in PendingResponse.objects.all():
        yield admin("pendingresponse_change", pending.pk)


def pages_with_marker(user):
    client = client_of(user)
    texts = {address: text_of(client.get(address)) for address in addresses()}
    for run in Run.objects.filter(parent=None):
        texts[f"stream {run.pk}"] = text_of(client.get(f"{ROOT}runs/{run.pk}/events/", HTTP_ACCEPT="text/event-stream"))
    assert not [address for address, text in texts.items() if ENVELOPE in text]
    return [address for address, text in texts.items() if MARKER in text]


def printed(*arguments):
    out = io.StringIO()
    call_command("agentflow", *map(str, arguments), stdout=out, stderr=out)
    return out.getvalue()


@pytest.fixture
def operator():
    return StaffFactory(permissions=EVERY_PERMISSION)


@pytest.fixture
def holder():
    return StaffFactory(permissions=[*EVERY_PERMISSION, "view_secrets"])


def test_the_marker_reaches_only_those_who_may_see_it(keys, operator, holder, mailoutbox, caplog, monkeypatch):
    keys(OLD, BASE_URL="http://testserver", NOTIFY=[f"{__name__}.listen"])
    caplog.set_level(logging.DEBUG, "agentflow")
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    ana, ben = UserFactory.create_batch(2, groups=["doctors"])
    api, heard = Api(operator), []

    def post(path, data, **options):
        heard.append(repr(body := api.post(path, data, **options)))
        return body

    start = {"graph": "referral", "thread": "t", "input": {"patient": "Ada", "diagnosis": IBAN}}
    run = Run.objects.get(pk=post("runs/", start, expect=201, headers={"Idempotency-Key": "k"})["id"])
    post("runs/", {**start, "if_busy": "enqueue"}, expect=201)
    post("messages/", {"graph": "referral", "thread": "t", "name": "reply", "value": f"{MARKER} result"})
    post("messages/", {"graph": "referral", "thread": "t", "name": "reply", "value": f"{MARKER} unread"})
    drain()
    drain(advance=timedelta(minutes=2))
    post(f"runs/{run.pk}/edit/", {"changes": {"letter": f"{MARKER} letter"}})
    post(f"runs/{run.pk}/edit/", {"changes": {"letter": [MARKER]}}, expect=400)
    drain()

    pending = run.pending.get()
    for client, address in (
        (client_of(ana), reverse("agentflow:review", args=[pending.pk])),
        (client_of(ana), f"{reverse('agentflow:together')}?id={pending.pk}"),
        (client_of(ana), f"{ROOT}pending/"),
        (client_of(ana), f"{ROOT}pending/{pending.pk}/"),
        (Client(), reviews.link(pending, flows.GUEST)),
    ):
        shown = text_of(client.get(address))
        assert all(part in shown for part in (f"{IBAN} b", f"{MARKER} letter")), address
    api.get(f"pending/{pending.pk}/", expect=404)
    changed = Api(ana).post(f"pending/{pending.pk}/answer/", {"decision": "approve", "changes": {"diagnosis": OTHER}})
    assert changed["decisions"][0]["changes"] == {"diagnosis": OTHER}
    fork = post(f"checkpoints/{after(fresh(run), 'book').pk}/fork/", {"changes": {"diagnosis": OTHER}}, expect=201)
    drain()
    assert not tables_with()
    decide(run, by=ben)
    post(f"runs/{fork['id']}/cancel/", {})
    drain()

    run = fresh(run)
    assert (run.status, run.state["diagnosis"], run.state["result"]) == ("completed", OTHER, f"{MARKER} result")
    assert Checkpoint.objects.filter(root=fork["id"], kind="undo").count() == 0  # the original builds on the booking
    assert not tables_with()
    commands = [printed("list"), printed("export"), *(printed("show", one.pk) for one in Run.objects.all())]
    outside = {
        "responses": heard,
        "mail": [mail.message().as_string() + mail.body for mail in mailoutbox],
        "notices": told,
        "traces": [span.to_json() for span in spans.get_finished_spans()],
        "events": [event.payload for event in runs.stream(run)],
        "commands": commands,
    }
    assert [name for name, texts in outside.items() if not texts or MARKER in repr(texts)] == []
    assert ENVELOPE not in repr(outside)
    assert MARKER not in caplog.text
    assert pages_with_marker(operator) == []
    assert {
        admin("run_change", run.pk),
        admin("run_fork", run.pk, run.head_id),
        admin("pendingresponse_change", pending.pk),
        f"{admin('pendingresponse_export')}?format=csv",
        f"{ROOT}checkpoints/{run.head_id}/",
        f"stream {run.pk}",
        *(f"{ROOT}runs/{run.pk}/{part}" for part in ("", "checkpoints/", "events/")),
    } <= set(pages_with_marker(holder))


def test_a_cluster_leaves_it_in_no_message_row_or_log(qcluster):
    from django_q.signing import SignedPackage

    run = runs.start(flows.referral, {"patient": "Ada", "diagnosis": IBAN})
    messages = [SignedPackage.loads(one.payload) for one in OrmQ.objects.all()]
    assert messages and MARKER not in repr(messages)
    cluster = qcluster(flows=[flows], agentflow={"KEYS": [OLD]})
    wait_for_status(run, "waiting")
    runs.cancel(run)
    wait_for_status(run, "cancelled")
    assert (fresh(run).head.kind, fresh(run).state["letter"]) == ("undo", f"About {IBAN}")
    assert not tables_with()
    assert MARKER not in cluster.output()


def test_a_stream_on_an_event_loop_opens_secrets(transactional_db, holder, keys):
    run = runs.invoke(flow("a", state=Private), {"iban": IBAN})
    keys(OLD, OLD)  # so the data key is not in memory

    @async_to_sync
    async def stream():
        await (client := AsyncClient()).aforce_login(holder)
        response = await client.get(f"{ROOT}runs/{run.pk}/events/", headers={"Accept": "text/event-stream"})
        return b"".join([chunk async for chunk in response.streaming_content])

    assert IBAN.encode() in stream()


def test_what_was_stored_before_a_key_became_secret_is_masked_too(operator):
    run = decide(
        runs.invoke(flow(ask(edit=["iban"], assign=False), ask("again"), state=state_of(iban=str)), {"iban": IBAN})
    )
    assert pages_with_marker(operator)
    flow(ask(edit=["iban"], assign=False), ask("again"), state=Private)
    runs.cancel(run)
    assert pages_with_marker(operator) == []
    assert MARKER not in printed("show", run.pk)


def test_what_was_stored_as_a_secret_stays_masked(operator):
    run = decide(runs.invoke(flow(ask(edit=["iban"], assign=False), state=Private), {"iban": IBAN}))
    flow(ask(edit=["iban"], assign=False), state=state_of(iban=str))
    assert (pages_with_marker(operator), run.state["iban"]) == ([], IBAN)


@pytest.mark.parametrize("page", ["edit", "fork"])
@pytest.mark.parametrize(("written", "expected"), [({}, IBAN), ({"iban": OTHER}, OTHER)])
def test_a_form_keeps_a_masked_value_unless_it_is_typed_over(operator, page, written, expected):
    state = state_of(iban=Secret[str], maybe=Secret[str | None], flag=Secret[bool], ibans=Secret[list[str]], n=int)
    others = {"maybe": IBAN, "flag": True, "ibans": [IBAN]}
    run = runs.invoke(flow("a", ask(), state=state), {"iban": IBAN, "n": 1, **others})
    client = client_of(operator)
    address = admin("run_edit", run.pk) if page == "edit" else admin("run_fork", run.pk, run.head_id)
    form = read(client, address)
    assert "Its value is secret" in form.text()
    preview = client.post(address, sent := typed(form, {"n": "2", **written}))
    assert IBAN not in preview.text
    assert client.post(address, sent | {"confirm": Page(preview).button("confirm")}).status_code == 302
    assert Run.objects.latest("pk").state == {"iban": expected, "n": 2, "log": ["a"], **others}


def test_the_mask_cannot_be_sent_back_as_a_value(operator):
    run, api = runs.invoke(flow(ask(), state=Private), {"iban": IBAN}), Api(operator)
    state = api.get(f"runs/{run.pk}/")["state"]
    assert state["iban"] == "[secret]"
    refusal = api.post(f"runs/{run.pk}/edit/", {"changes": {"iban": state["iban"]}}, expect=400)
    assert "leave the key out" in refusal["fields"]["iban"][0]


def test_a_reviewers_form_changes_a_secret_only_if_it_is_typed_over():
    ana = UserFactory(groups=["doctors"])
    client, graph = client_of(ana), flow(ask(edit=["iban"], assign="doctors"), state=Private)
    for written, changes in (({}, {}), ({"iban": OTHER}, {"iban": OTHER})):
        pending = runs.invoke(graph, {"iban": IBAN}).pending.get()
        page = read(client, address := reverse("agentflow:review", args=[pending.pk]))
        assert page.fields["value-iban"] == IBAN
        request = client.post(address, typed(page, written, decision="approve")).wsgi_request
        assert MARKER not in ExceptionReporter(request, None, None, None, is_email=True).get_traceback_text()
        assert pending.decisions.get().changes == changes


def test_a_new_reviewer_does_not_see_the_secret_of_an_earlier_version():
    ben = StaffFactory(groups=["second"], permissions=["view_run", "change_pendingresponse"])
    review = ask(show=["iban"], assign=lambda n: "first" if n == 1 else "second")
    run = runs.invoke(flow(review, state=Private), {"iban": IBAN, "n": 1})
    run = runs.advance(runs.edit(run, {"iban": OTHER, "n": 2}))
    shown = text_of(client_of(ben).get(admin("pendingresponse_change", run.pending.get().pk)))
    assert (OTHER in shown, IBAN in shown) == (True, False)
