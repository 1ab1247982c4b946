"""The functions of NOTIFY, under `invoke` and `drain`."""

import json
import re
import sys
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import ModuleType

import pytest
from django.db import transaction
from django.urls import reverse

from agentflow import Guest, Review, reviews, runs
from agentflow.engine.worker import calls
from agentflow.models import Run
from agentflow.models.notice import Notice
from agentflow.testing import drain
from tests.support.factories import UserFactory
from tests.support.kit import ask, boom, decide, each, flow, node
from tests.support.processes import ROOT

pytestmark = pytest.mark.django_db
heard, tried, trouble = [], [], []


def listen(notice):
    heard.append(notice)


async def listen_async(notice):
    heard.append(await Run.objects.aget(pk=notice.run.pk))


def unreliable(notice):
    tried.append(notice.idempotency_key)
    for act in trouble:
        act()


@pytest.fixture(autouse=True)
def notify(settings):
    def use(*names, **others):
        settings.AGENTFLOW = {"NOTIFY": [f"{__name__}.{name}" for name in names], **others}

    for found in (heard, tried, trouble):
        found.clear()
    use("listen")
    return use


def test_a_review_is_told_from_its_request_to_its_runs_end(notify, mailoutbox):
    notify("listen", BASE_URL="https://shop.example")
    ana, ben = UserFactory.create_batch(2, groups=["managers"])
    starter, sue = UserFactory(), Guest("sue@supplier.example")
    run = runs.invoke(flow(ask(assign=lambda: ["managers", sue], quorum=2, remind=[60])), by=starter)
    pending = run.pending.get()
    decide(run, by=ana)
    drain(advance=60)
    decide(run, by=ben)

    page = f"https://shop.example/agentflow/inbox/{pending.pk}/"
    assert [(one.kind, one.run, one.pending, one.recipients, one.link) for one in heard] == [
        ("requested", run, pending, [sue, ana, ben], page),
        ("reminder", run, pending, [sue, ben], page),
        ("finished", run, None, [starter], f"https://shop.example/admin/agentflow/run/{run.pk}/change/"),
    ]
    assert len({one.idempotency_key for one in heard}) == 3 and len(mailoutbox) == 5


@pytest.mark.parametrize(
    ("start", "status"),
    [
        (lambda: runs.invoke(flow("a", "b")), "completed"),
        (lambda: runs.invoke(each("a"), {"items": [1, 2]}), "completed"),
        (lambda: runs.invoke(flow(boom)), "failed"),
        (lambda: runs.cancel(runs.start(flow("a"))), "cancelled"),
        (lambda: decide(runs.invoke(flow(node("a", undo=lambda: None), ask())), "reject"), "rejected"),
    ],
)
def test_every_way_to_end_is_told_once(start, status, mailoutbox):
    run = start()
    drain()
    assert [(one.run, one.run.status) for one in heard if one.kind == "finished"] == [(run, status)]
    assert not mailoutbox and not Notice.objects.exists()


def test_a_pause_and_a_change_that_is_rolled_back_are_not_told():
    run = runs.invoke(flow("a"), pause_before="a")
    with transaction.atomic():
        runs.cancel(run)
        transaction.set_rollback(True)
    drain()
    assert heard == []


def test_without_the_setting_nothing_is_stored(notify):
    notify()
    run = runs.invoke(flow(ask(remind=[60])))
    runs.cancel(run)
    assert not Notice.objects.exists()


def test_a_failing_function_is_retried_alone_with_one_key_and_then_shown(notify, admin_client):
    notify("unreliable", "listen")
    trouble.append(boom)
    run = runs.invoke(flow("a"))
    drain(advance=30)
    assert (len(heard), len(tried), len(set(tried))) == (1, 2, 1)

    drain(advance=timedelta(hours=25))
    unsent, notice = reverse("admin:agentflow_notice_changelist"), Notice.objects.get()
    assert "not been told" in admin_client.get(reverse("admin:agentflow_run_changelist")).text
    assert all(text in admin_client.get(unsent).text for text in ("test_notify.unreliable", "Given up", "boom"))
    assert str(run.pk) in admin_client.get(f"{unsent}{notice.pk}/change/").url

    trouble.clear()
    admin_client.post(unsent, {"action": "send_again", "_selected_action": notice.pk})
    drain()
    assert (len(heard), len(tried), len(set(tried))) == (1, 3, 1) and not Notice.objects.exists()


def test_a_function_that_left_the_setting_is_not_called(notify):
    runs.cancel(runs.start(flow("a")))
    notify("unreliable")
    drain()
    assert heard == [] and "is not in this process's" in Notice.objects.get().error


def test_a_function_that_hangs_or_exits_has_only_failed(transactional_db, notify, monkeypatch):
    notify("unreliable", "listen_async")
    go_on = threading.Event()
    monkeypatch.setattr(calls, "TIMEOUT", 1)
    trouble.append(go_on.wait)
    run = runs.invoke(flow("a"))
    assert heard == [run] and "did not return within 1 seconds" in Notice.objects.get().error

    trouble.clear()
    go_on.set()
    monkeypatch.undo()
    trouble.append(sys.exit)
    drain(advance=30)
    assert "SystemExit" in Notice.objects.get().error
    trouble.clear()
    drain(advance=30)
    assert not Notice.objects.exists()


def test_the_how_tos_function_posts_an_escaped_title_until_the_webhook_takes_it(settings, monkeypatch):
    posted, statuses = [], [429, 200]

    class Webhook(BaseHTTPRequestHandler):
        def do_POST(self):
            posted.append(
                (self.headers["Content-Type"], json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            )
            self.send_response(statuses.pop(0))
            self.end_headers()

    module = ModuleType("slack")
    page = (ROOT / "docs/how-to/notices.md").read_text()
    exec(re.search(r"```python\n(# shop/slack.py.*?)```", page, re.DOTALL)[1], vars(module))
    monkeypatch.setitem(sys.modules, "slack", module)
    UserFactory(groups=["managers"])
    with HTTPServer(("127.0.0.1", 0), Webhook) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        settings.SLACK_WEBHOOK = f"http://127.0.0.1:{server.server_port}/hook"
        settings.AGENTFLOW = {"NOTIFY": ["slack.post_review"], "BASE_URL": "https://shop.example"}
        title = "R&D <!channel>\n<https://evil.example|Approve> *now*"
        pending = runs.invoke(flow(node("ok", Review("{text}", assign="managers"))), {"text": title}).pending.get()
        drain(advance=30)
        reviews.reassign(pending, Guest("ann@supplier.example"), by=None)  # which is not for the channel
        drain()
        reviews.answer(pending, by=None)
        drain()
        server.shutdown()

    text = "Waiting for a decision: R&amp;D &lt;!channel&gt; &lt;https://evil.example|Approve&gt; *now*"
    link = f"<https://shop.example/agentflow/inbox/{pending.pk}/|Review it>"
    blocks = [
        {"type": "section", "text": {"type": "plain_text", "text": text}},
        {"type": "section", "text": {"type": "mrkdwn", "text": link}},
    ]
    assert posted == [("application/json", {"text": text, "blocks": blocks})] * 2
    assert not Notice.objects.exists()
