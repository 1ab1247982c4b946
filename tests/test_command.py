"""`manage.py agentflow`."""

import json
import re
import shlex
import time
import uuid
from decimal import Decimal
from io import StringIO
from typing import TypedDict
from xml.etree import ElementTree

import pytest
from django.core.management import CommandError, call_command, execute_from_command_line
from django_q.models import OrmQ

from agentflow import END, START, Graph, Review, register, reviews, runs
from agentflow.graph.registry import GRAPHS
from agentflow.management.commands.agentflow import Command
from agentflow.models import Run
from agentflow.testing import drain
from project.content.models import Note
from tests.support.cluster import manage
from tests.support.factories import UserFactory
from tests.support.processes import ROOT


class State(TypedDict, total=False):
    amount: Decimal
    memo: str


def expense_graph(review="sign_off", **options):
    graph = Graph("expense", State)
    graph.add("file", lambda amount: {"amount": amount + 1})
    graph.add(review, Review("Allow {amount}?", when=lambda amount: amount > 100), **options)
    graph.edge(START, "file", review, END)
    GRAPHS.pop("expense", None)
    return register(graph)


@pytest.fixture(autouse=True)
def expense():
    return expense_graph()


def command(*arguments):
    output = StringIO()
    call_command("agentflow", *map(str, arguments), stdout=output, stderr=StringIO())
    return output.getvalue()


def refusal(capsys, *arguments):
    """The exit status and the one line that a shell would get."""
    with pytest.raises(SystemExit) as stopped:
        execute_from_command_line(["manage.py", "agentflow", *arguments])
    [line] = capsys.readouterr().err.splitlines()
    return stopped.value.code, line


@pytest.mark.parametrize("typed", ['{"amount": "7.50"}', '\ufeff {"amount": 7.50}\r\n'])
def test_start_queues_a_run_and_prints_only_its_id(db, typed):
    run = Run.objects.get(pk=command("start", " expense ", "--input", typed).strip())
    assert (run.status, run.state) == ("queued", {"amount": Decimal("7.50")})


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ([], 2, "subcommand"),
        (["strat"], 2, "start"),
        (["start", "expanse"], 1, "Did you mean 'expense'?"),
        (["start", "expense", "--input", "{amount: 1}"], 2, "not valid JSON"),
        (["start", "expense", "--input", "[" * 100_000], 2, "not valid JSON"),
        (["start", "expense", "--input", "[1]"], 2, "JSON object"),
        (["start", "expense", "--input", '{"amount": 1.234567890123456789}'], 2, "would be rounded"),
        (["start", "expense", "--input", '{"amount": "lots"}'], 1, "amount"),
        (["start", "expense", "--input", '{"amont": 1}'], 1, "amont"),
        (["list", "--graph", "expanse"], 1, "Did you mean 'expense'?"),
        (["list", "--graph", "\udcff"], 2, "not a graph's name"),
        (["list", "--status", "done"], 2, "completed"),
        (["list", "--limit", "9" * 30], 2, "whole number"),
        (["show", "12"], 2, "not a run's id"),
        (["show", str(uuid.UUID(int=1))], 1, "No run has the id"),
        (["graph", "expanse"], 1, "Did you mean 'expense'?"),
        (["graph", "expense", "--format", "png"], 2, "svg"),
        (["prune"], 2, "--older-than"),
        *((["prune", f"--older-than={days}"], 2, "number of days") for days in ("-1", "nan", "inf", "1e7", "30d")),
        (["prune", "--older-than=1", "--keep-tags=-1"], 2, "whole number"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(db, capsys, monkeypatch, arguments, status, words):
    monkeypatch.setattr("django.db.connections.close_all", lambda: None)  # it would end the test's transaction
    found_status, line = refusal(capsys, *arguments)
    assert found_status == status
    assert words in line
    assert not Run.objects.exists()


def test_an_unmigrated_database_gets_one_line(new_database):
    with new_database() as url:
        done = manage(url, "agentflow", "list", "--settings", "tests.settings")
    [line] = done.stderr.splitlines()
    assert done.returncode == 1
    assert "migrated" in line


def test_follow_shows_a_workers_progress_and_how_the_run_stopped(qcluster):
    Note.objects.create(source="surveys", topic="tea", text="People like it.")
    qcluster()
    output = command("start", "content_pipeline", "--input", '{"topic": "tea"}', "--follow")
    assert re.search(r"started.*intake.*research_surveys +Progress.*draft.*waiting", output, re.DOTALL)
    assert output.splitlines()[-1].startswith(f"Run {output.split()[0]} is waiting: ")

    with pytest.raises(CommandError, match="is failed: LookupError: No note is about 'coffee'"):
        command("start", "content_pipeline", "--input", '{"topic": "coffee"}', "--follow")


def test_list_shows_graphs_then_the_newest_runs_that_match(db, expense):
    assert command("list").endswith("No runs.\n")
    done, waiting = (runs.invoke(expense, {"amount": amount}) for amount in (1, 500))

    def listed(*arguments):
        return [line.split()[0] for line in command("list", *arguments).splitlines()[3:]]

    assert "expense" in command("list").splitlines()[0]
    assert listed() == [str(waiting.pk), str(done.pk)]
    assert listed("--limit", 1) == [str(waiting.pk)]
    assert listed("--status", "completed") == [str(done.pk)]
    assert listed("--graph", "order_fulfilment") == []


def test_show_and_list_work_without_the_graphs_code(db, expense):
    run = runs.invoke(expense, {"amount": 500}, thread="trip")
    del GRAPHS["expense"]
    output = command("show", run.pk)
    for pattern in (r"Thread +trip", r"Status +waiting", r'amount +"501"', r"sign_off +Allow 501\?", r"step +file"):
        assert re.search(pattern, output)
    assert str(run.pk) in command("list", "--graph", "expense")


def test_show_leads_to_a_runs_children(db):
    run = runs.invoke("content_pipeline", {"topic": "nothing"})
    child = run.children.first()
    assert str(child.pk) in command("show", run.pk)
    assert "Traceback (most recent call last):" in command("show", run.pk)
    assert re.search(f"Parent +{run.pk}", command("show", child.pk))


def test_show_takes_the_end_of_an_id_as_the_pages_give_it(db, expense):
    first, second = (runs.start(expense, {"amount": 1}) for _ in range(2))
    assert command("show", str(first.pk)[-8:].upper()) == command("show", first.pk)
    Run.objects.filter(pk=second.pk).update(id=str(uuid.uuid4())[:-8] + str(first.pk)[-8:])
    with pytest.raises(CommandError, match="Several ids end in"):
        command("show", str(first.pk)[-8:])


def test_an_errors_line_breaks_forge_no_line_of_show(db):
    def fail():
        raise ValueError("no\nStatus   completed\r\n\nState\u2028  amount  1")

    graph = Graph("failing", State)
    graph.add("fail", fail)
    graph.edge(START, "fail", END)
    run = runs.release(runs.invoke(register(graph)), by=UserFactory(username="olga"))
    lines = command("show", run.pk).splitlines()
    assert [line.split(None, 1)[1] for line in lines if line.startswith("Status")] == ["failed, released"]
    assert not [line for line in lines if line.strip().startswith(("State", "amount"))]
    assert lines[-1].split()[2:] == ["released", "by", "olga"]


def test_stored_text_cannot_drive_the_terminal(db):
    def fail(memo):
        raise ValueError(memo)

    graph = Graph("failing", State)
    graph.add("fail", fail)
    graph.edge(START, "fail", END)
    run = runs.invoke(register(graph), {"memo": "a\x1b[2J\nb café\x9b2J\u202e"})
    output = command("show", run.pk) + command("list")
    assert r"a\x1b[2J\nb" in output
    assert all(line.isprintable() for line in output.split("\n"))


def test_graph_prints_each_format(expense):
    assert command("graph", "expense").strip() == expense.to_mermaid().strip()
    assert json.loads(command("graph", "expense", "--format", "json")) == expense.to_json()
    drawing = ElementTree.fromstring(command("graph", "expense", "--format", "svg"))
    assert drawing.tag == "{http://www.w3.org/2000/svg}svg"
    assert "file" in "".join(drawing.itertext()).lower()


def test_sweep_replaces_a_lost_message(transactional_db, expense):
    runs.start(expense, {"amount": 1})
    OrmQ.objects.all().delete()
    assert command("sweep") == "Woke the workers for 1 run.\n"
    assert OrmQ.objects.exists()


def test_sweep_wakes_each_queue_that_has_overdue_runs_and_no_other(transactional_db, expense):
    now = time.time()
    for queue, due in (("bulk", now - 9), ("bulk", now - 1), ("bulk", now + 900), ("later", now + 900), ("mail", now)):
        Run.objects.filter(pk=runs.start(expense, {"amount": 1}).pk).update(queue=queue, due=due)
    OrmQ.objects.all().delete()
    assert command("sweep") == "Woke the workers for 3 runs.\n"
    assert sorted(OrmQ.objects.values_list("key", flat=True)) == ["bulk", "mail"]


def test_check_fails_for_a_renamed_node_until_it_has_an_alias(db, expense):
    run = runs.invoke(expense, {"amount": 500})
    assert "fits" in command("check")

    expense_graph("approval")
    output = StringIO()
    with pytest.raises(CommandError, match="would block 1 run") as failure:
        call_command("agentflow", "check", stdout=output)
    assert failure.value.returncode == 1
    assert re.search(f"{run.pk}.*sign_off", output.getvalue())
    assert Run.objects.get().status == "waiting"

    expense_graph("approval", aliases=["sign_off"])
    assert "fits" in command("check")


def test_prune_deletes_only_what_its_options_allow(db, expense):
    _, newest = (runs.invoke(expense, {"amount": 1}, thread="trip") for _ in range(2))
    waiting = runs.invoke(expense, {"amount": 500})

    assert command("prune", "--older-than", 1) == "Deleted 0 runs.\n"
    assert command("prune", "--older-than", 0, "--keep-tags", 1, "--dry-run") == "Would delete 1 run.\n"
    assert Run.objects.count() == 3

    output, progress = StringIO(), StringIO()
    call_command("agentflow", "prune", "--older-than=0", "--keep-tags=1", stdout=output, stderr=progress)
    assert (output.getvalue(), progress.getvalue()) == ("Deleted 1 run.\n", "Deleted 1 run so far...\n")
    assert set(Run.objects.all()) == {newest, waiting}

    reviews.answer(waiting.pending.get(), by=None)
    drain()
    assert Run.objects.get(pk=waiting.pk).status == "completed"


def test_the_manuals_examples_are_valid_commands():
    manual = (ROOT / "docs/reference/command.md").read_text()
    examples = re.findall(r"^\$ python manage.py agentflow ([^>\n]*)", manual, re.MULTILINE)
    parser = Command().create_parser("manage.py", "agentflow")
    parsed = [parser.parse_args(shlex.split(example)) for example in examples]
    assert {options.subcommand for options in parsed} == {"start", "graph", "check", "prune"}
    assert all(options.graph in GRAPHS for options in parsed if "graph" in options)
