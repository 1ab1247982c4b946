"""The record of decisions, from the command and from the admin."""

import csv
import io
import json
import re
import tracemalloc
from datetime import UTC, datetime, timedelta
from typing import TypedDict

import pytest
from asgiref.sync import async_to_sync
from django.core.management import CommandError, call_command
from django.db.models import Q

from agentflow import END, START, Graph, Review, export, register, reviews, runs
from agentflow.models.decision import Decision
from agentflow.testing import drain
from tests.support.factories import StaffFactory

PAGE = "/admin/agentflow/pendingresponse/export/"


class Payment(TypedDict):
    n: int
    note: str


def exported(*arguments):
    call_command("agentflow", "export", *arguments, stdout=(out := io.StringIO(newline="")))
    return out.getvalue()


def table(text, delimiter=","):
    return list(csv.reader(io.StringIO(text.removeprefix("\ufeff"), newline=""), delimiter=delimiter))


def rows(*arguments):
    return [json.loads(line) for line in exported("--format", "jsonl", *arguments).splitlines()]


@pytest.fixture
def ana(db):
    return StaffFactory(username="ana", groups=["managers"], permissions=["view_run"])


@pytest.fixture
def decide(ana):
    graph = Graph("payment", Payment)
    graph.add("review", Review("Pay?", assign="managers", show=["n", "note"], edit=["n"], deadline=60))
    graph.edge(START, "review", END)
    register(graph)

    def decide(thread=None, note="Müller & Söhne", by=ana, **answer):
        run = runs.invoke(graph, {"n": 840, "note": note}, thread=thread)
        return reviews.answer(run.pending.get(), by=by, **answer) if by != "nobody" else run.pending.get()

    return decide


def test_each_decision_is_a_row_that_names_who_made_it(decide, ana):
    pending = decide("order-1", changes={"n": 500}, comment="Too much.\nAgreed by phone.")
    decide("order-2", decision="reject", by=None)
    decide("order-3", by="nobody")
    drain(advance=61)
    ana.delete()
    first, *others = rows()
    assert abs(datetime.fromisoformat(first.pop("when")) - datetime.now(UTC)) < timedelta(minutes=5)
    assert first == {
        "run": str(pending.root_id),
        "graph": pending.graph,
        "thread": "order-1",
        "about": "",
        "question": str(pending.pk),
        "key": "review",
        "title": pending.title,
        "who": "ana",
        "decision": "approve",
        "values": {"n": 840, "note": "Müller & Söhne"},
        "changes": {"n": 500},
        "comment": "Too much.\nAgreed by phone.",
    }
    assert [(row["who"], row["decision"]) for row in others] == [("(application)", "reject"), ("(deadline)", "reject")]
    text = exported()
    assert text.startswith('\ufeff"run",') and text.endswith("\r\n")
    heading, cells, *_ = table(text)
    assert dict(zip(heading, cells, strict=True))["values"] == "n: 840\nnote: Müller & Söhne"


HOSTILE = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "\uff1d1", "a;=1", "a\n=1", "a\r=1", 'a";"=1', "a; \xa0=1"]


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
def test_no_cell_can_become_a_formula(decide, delimiter):
    for number, text in enumerate(HOSTILE):
        decide(f"={number}", note=text, comment=f"{text}.")
    cells = [cell for row in table(exported(), delimiter) for cell in row]
    assert len(cells) >= len(HOSTILE)
    assert [cell for cell in cells if re.match(r'[\s"]*[-=+@\uff1d]', cell)] == []
    assert [row["values"]["note"] for row in rows()] == HOSTILE


def test_what_a_spreadsheet_would_spoil_is_guarded(decide):
    decide("00123", note="😀" * 20_000, comment="\x1b[2J")
    decide("1234567890123456789", note="x\nn: 1")
    heading, *body = table(exported())
    first, second = (dict(zip(heading, cells, strict=True)) for cells in body)
    assert (first["thread"], second["thread"], first["comment"]) == ("'00123", "'1234567890123456789", "\\x1b[2J")
    assert len(first["values"].encode("utf-16-le")) <= 2 * 32_767 and first["values"].endswith("all of it)")
    assert second["values"] == 'n: 840\nnote: "x\\nn: 1"'


@pytest.mark.parametrize("use_tz", [True, False])
def test_the_filters_take_whole_days_in_the_sites_zone(decide, settings, use_tz):
    settings.TIME_ZONE, settings.USE_TZ = "Asia/Tokyo", use_tz
    for thread, when in [("a", "2030-01-30T23:59"), ("b", "2030-01-31T00:00"), ("c", "2030-01-31T23:59")]:
        decide(thread).decisions.update(created_at=datetime.fromisoformat(when + "+09:00" * use_tz))

    def threads(*arguments):
        return "".join(row["thread"] for row in rows(*arguments))

    assert threads("--since", " 2030-01-31 ", "--until", "2030-01-31") == "bc"
    assert (threads("--until", "2030-01-30T15:00Z"), threads("--thread", " c")) == ("ab", "c")
    assert rows("--thread", "b")[0]["when"] == "2030-01-31T00:00:00+09:00"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--since", "31/01/2030"], "give a day such as"),
        (["--until", "9999-12-31"], "give a day such as"),
        (["--since", "2030-02-01", "--until", "2030-01-31"], "--until is before --since"),
        (["--graph", "nonesuch"], "nonesuch"),
    ],
)
def test_bad_filters_are_refused(db, arguments, message):
    with pytest.raises(CommandError, match=message):
        exported(*arguments)


def test_large_values_are_read_a_few_at_a_time(decide, monkeypatch):
    monkeypatch.setattr(export, "_ROWS_AT_ONCE", 25)
    monkeypatch.setattr(export, "_CHARACTERS_AT_ONCE", 300_000)
    pending = decide(note="x" * 200_000)
    made = {"pending": pending, "decision": "approve", "created_at": pending.created_at}
    Decision.objects.bulk_create(Decision(**made, username=str(number)) for number in range(60))
    tracemalloc.start()
    names = [
        json.loads(line)["who"] for part in export.as_json_lines(export.decisions(Q())) for line in part.splitlines()
    ]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert names == ["ana", *map(str, range(60))]
    assert peak < 4_000_000


def only_first(_user, queryset):
    return queryset.filter(thread="first")


def test_the_admin_downloads_what_the_viewer_may_see(decide, ana, client, async_client, settings):
    decide("first"), decide("second")
    client.force_login(StaffFactory())
    assert client.get(PAGE, {"format": "csv"}).status_code == 403
    client.force_login(ana)
    assert PAGE in client.get("/admin/agentflow/pendingresponse/").text
    assert "before the first" in client.get(PAGE, {"format": "csv", "since": "2030-02-01", "until": "2030-01-01"}).text
    response = client.get(PAGE, {"format": "csv"})
    assert response["Content-Disposition"].startswith("attachment") and response.getvalue().decode() == exported()
    settings.AGENTFLOW = {"VISIBLE_RUNS": f"{__name__}.only_first"}
    async_client.force_login(ana)

    async def under_asgi():
        return [chunk async for chunk in (await async_client.get(PAGE, {"format": "jsonl"})).streaming_content]

    assert [json.loads(chunk)["thread"] for chunk in async_to_sync(under_asgi)()] == ["first"]
