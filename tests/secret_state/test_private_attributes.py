"""A model's private attributes are stored for steps, and shown to nobody."""

from django.urls import reverse

from agentflow import Answer, Wait, runs
from tests.api.helpers import ROOT
from tests.graph.values import Cached, cached
from tests.secret_state.helpers import MARKER
from tests.secret_state.test_marker import client_of, pages_with_marker, printed, text_of
from tests.support.factories import SuperuserFactory
from tests.support.kit import after, ask, decide, events, flow, node, state_of


def test_no_page_route_event_or_command_shows_one():
    value, user = cached(_memo=MARKER), SuperuserFactory()
    nodes = node("wait", Wait(into="sent")), ask(show=["sent"], edit=["given"], into="answer"), ask("last")
    graph = flow(*nodes, state=state_of(given=Cached, sent=Cached, answer=Answer))
    run = runs.invoke(graph, {"given": value}, thread="t")
    for _ in range(2):  # the second stays unread
        runs.send(graph, "t", "wait", value)
    pending = runs.advance(run).pending.get()
    addresses = reverse("agentflow:review", args=[pending.pk]), f"{ROOT}pending/{pending.pk}/"
    shown = [text_of(client_of(user).get(address)) for address in addresses]
    run = decide(run, by=user, changes={"given": cached(_memo=f"{MARKER} changed")})
    runs.fork(after(run, "wait"))
    shown += [text_of(client_of(user).get(address)) for address in addresses]

    assert (run.state["sent"]._memo, run.state["given"]._memo) == (MARKER, f"{MARKER} changed")
    assert pages_with_marker(user) == []
    assert MARKER not in repr([shown, [one.data for one in events(run)], printed("show", run.pk), printed("export")])
