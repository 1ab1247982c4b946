"""What `runs.erase` takes, what it leaves, and what happens around it."""

import time
from datetime import timedelta

import pytest
from django.apps import apps
from django.db import models, transaction

from agentflow import Conflict, InvalidState, Wait, runs, upkeep
from agentflow.engine.commands import erasing
from agentflow.engine.execution.side_writes import Journal
from agentflow.graph.codec import dumps
from agentflow.models import Checkpoint, PendingResponse, Run, Tag
from agentflow.models.decision import Decision
from agentflow.models.receipt import Receipt
from agentflow.models.schedule import Schedule
from tests.api.helpers import every_row
from tests.erasing import flows
from tests.erasing.flows import MARK, Story, tables_with
from tests.files.storage import Bucket
from tests.support import kit
from tests.support.factories import UserFactory
from tests.support.reading import rows_read

pytestmark = pytest.mark.django_db
with_commits = pytest.mark.django_db(transaction=True)

# Every column that can hold text, by what erasing does to it. "*" is the whole row.
ERASED = {
    "Assignee": "guest",
    "Checkpoint": "delta snapshot",
    "DataKey": "*",
    "Decision": "comment changed",
    "Delivery": "*",
    "Event": "type payload",
    "FileHold": "*",
    "Message": "match slot value username",
    "Notice": "*",
    "OnceResult": "*",
    "PendingResponse": "key title description shown terms assigned",
    "Receipt": "said",
    "Run": "thread reason error lane about traceback options memo wait wait_key queue",
    "Schedule": "ticks",
    "StartKey": "request",
    "Subject": "*",
    "Tag": "thread error reason",
}
# Names from the code, statuses, the people who decided or erased, and hashes that a repeated request must find.
HARMLESS = {
    "Assignee": "group",
    "Checkpoint": "kind node path following restart_phase restart_node",
    "Decision": "username decision",
    "Editor": "",
    "Effect": "key scope node status",
    "Event": "kind node path",
    "Line": "id limit rota",
    "Message": "key path",
    "PendingResponse": "path kind status graph closed_by outcome audience",
    "Place": "line holder",
    "Receipt": "key sender location",
    "Run": "graph fork_label status erased_by scope role split join phase node",
    "Schedule": "graph rule",
    "Stall": "worker place",
    "StartKey": "key",
    "Structure": "digest content",
    "Tag": "graph outcome",
}
NO_TEXT = (
    *(models.IntegerField, models.FloatField, models.DecimalField, models.BooleanField),
    *(models.DateTimeField, models.UUIDField, models.ForeignKey),
)


def test_every_table_and_text_column_is_erased_or_declared_harmless():
    tables = {model.__name__: model for model in apps.get_app_config("agentflow").get_models()}
    assert set(tables) == {*ERASED, *HARMLESS}
    for name, model in tables.items():
        if ERASED.get(name) != "*":
            texts = [field.name for field in model._meta.fields if not isinstance(field, NO_TEXT)]
            assert sorted(texts) == sorted(f"{ERASED.get(name, '')} {HARMLESS.get(name, '')}".split()), name


@with_commits
@pytest.mark.parametrize("named", ["run", "fork", "child"])
def test_no_marker_is_left_in_any_table_or_file(settings, stored, named):
    story = Story(settings)
    Schedule.objects.create(graph="claims", seen=0, due=0, ticks=dumps([{"at": 0, "outcome": "failed", "error": MARK}]))
    Receipt.objects.create(key="sent", is_done=True, said=MARK)
    emptied = {name for name, columns in ERASED.items() if columns == "*"}
    assert tables_with(MARK) >= set(ERASED) - {"Delivery", "StartKey", "Subject", "DataKey"}
    assert all(every_row()[name] for name in emptied) and len(stored()) == 2
    hashes = [every_row()[name] for name in ("StartKey", "Message")]

    erased = runs.erase(story.run.children.first() if named == "child" else getattr(story, named))

    assert (tables_with(MARK), stored()) == (set(), [])
    assert not any(every_row()[name] for name in emptied)
    assert all(
        old != new
        for rows, name in zip(hashes, ("StartKey", "Message"), strict=True)
        for old, new in zip(rows, every_row()[name], strict=True)
    )
    assert erased.erased_at and not Run.objects.filter(erased_at=None).exists()
    assert not runs.about(story.account).exists()


def test_what_remains_is_that_it_ran_its_outcome_who_decided_and_who_erased_it(settings):
    story = Story(settings)
    decisions = Decision.objects.values_list("username", "by", "decision", "created_at", "pending__path")
    ran = Checkpoint.objects.order_by("pk").values_list("run", "kind", "path", "created_at")
    outcomes = Run.objects.order_by("pk").values_list("status", "created_at", "ended_at", "started_by")
    before = [list(rows.all()) for rows in (decisions, ran, outcomes)]

    run = runs.erase(story.run, by=UserFactory(username="dora"))

    assert [list(rows.all()) for rows in (decisions, ran, outcomes)] == before
    assert [row[0] for row in before[0]] == ["ana", "ana", "ben"]
    assert (run.status, run.reason, run.erased_by, run.state, run.error) == ("failed", "Erased by dora", "dora", {}, "")
    assert {(str(one.state), str(one.update)) for one in kit.fresh(story.fork).history()} == {("{}", "{}")}
    assert {(one.title, str(one.values)) for one in PendingResponse.objects.all()} == {("Erased", "{}")}
    assert [(one.kind, one.data) for one in kit.events(run)][-2:] == [("failed", {}), ("erased", {"by": "dora"})]
    assert (list(upkeep.misfits()), list(upkeep.forecasts()), list(runs.incomplete())) == ([], [], [])
    assert sum(upkeep.prune(timedelta(0))) == 2
    assert {name for name, rows in every_row().items() if rows} == {"Structure", "Account"}


def test_other_runs_are_untouched_and_keep_a_file_that_they_share(settings, stored, django_capture_on_commit_callbacks):
    story = Story(settings)
    other = runs.invoke(story.graph, {"text": "other", "scan": story.run.state["scan"]}, thread=story.run.thread)
    before = other.state, other.pending.get().title, other.thread

    with django_capture_on_commit_callbacks(execute=True):
        runs.erase(story.run)

    other = kit.fresh(other)
    assert (other.state, other.pending.get().title, other.thread, other.erased_at) == (*before, None)
    assert stored() == [MARK.encode()]


def test_erasing_again_changes_nothing():
    run = runs.erase(stale := runs.invoke(kit.flow("a"), thread="t"), by=UserFactory())
    before = every_row()
    assert runs.erase(stale).erased_at == run.erased_at
    assert every_row() == before


@pytest.mark.parametrize("status", ["queued", "waiting", "failed"])
@pytest.mark.parametrize("live", ["itself", "fork", "heir"])
def test_it_is_refused_while_any_run_that_it_would_reach_is_live(live, status):
    graph = kit.flow(kit.node("work", lambda n: {"item": 1 // n}), kit.ask(when=lambda n: n > 1), release=False)
    values, named = {"n": {"failed": 0}.get(status, 2)}, runs.invoke(graph, {"n": 1}, thread="t")
    if live == "fork":
        run = runs.fork(named.history()[0], values)
    else:
        run = runs.start(graph, values, thread="t" if live == "heir" else "own")
    assert (run if status == "queued" else runs.advance(run)).status == status
    before = every_row()

    with pytest.raises(Conflict, match=f"while {'it' if live == 'itself' else f'run {run.pk}, .*'} is {status}"):
        runs.erase(run if live == "itself" else named)

    assert every_row() == before
    runs.cancel(run)
    assert runs.erase(run).erased_at


def test_only_a_run_can_be_erased():
    with pytest.raises(InvalidState, match="takes a Run, not UUID"):
        runs.erase(runs.invoke(kit.flow("a")).pk)


def test_no_verb_acts_on_an_erased_run_though_its_state_is_still_cached():
    run = runs.invoke(flows.remembering(), {"text": MARK}, thread="t")
    head = run.head
    runs.erase(run)
    before = every_row()
    verbs = [runs.pause, runs.resume, runs.retry, runs.cancel, runs.release]
    for verb in (*verbs, lambda run: runs.edit(run, {"n": 1}), lambda _: runs.fork(head)):
        with pytest.raises(Conflict, match="has been erased"):
            verb(run)
    assert every_row() == before


def test_later_turns_go_with_the_one_that_they_remember_and_the_thread_goes_back_to_the_turn_before():
    graph = flows.remembering()
    first, second, third = (runs.invoke(graph, {"text": text}, thread="t") for text in ("one", MARK, "three"))
    fork = runs.advance(runs.fork(third.history()[0]))

    runs.erase(second)

    assert set(Run.objects.exclude(erased_at=None)) == {second, third, fork}
    assert tables_with(MARK) == set()
    assert kit.fresh(second).history()[0].parent is None
    assert runs.invoke(graph, {"text": "four"}, thread="t").state["log"] == ["one", "four"]
    runs.erase(first)
    assert runs.invoke(graph, {"text": "five"}, thread="t").state["log"] == ["five"]


def test_runs_that_do_not_remember_it_are_left():
    graph = flows.remembering()
    first = runs.invoke(graph, {"text": "one"}, thread="t")
    cancelled = runs.cancel(runs.start(graph, {"text": MARK}, thread="t"))
    released = runs.release(runs.invoke(graph, {"text": "three"}, thread="t"))
    afresh = runs.invoke(graph, {"text": "four"}, thread="t")

    runs.erase(cancelled)
    assert (list(Run.objects.exclude(erased_at=None)), tables_with(MARK)) == ([cancelled], set())
    runs.erase(first)
    assert kit.fresh(released).erased_at and kit.fresh(afresh).state["log"] == ["four"]


def test_a_repeated_start_or_message_finds_the_erased_run_and_does_nothing():
    graph = kit.flow(kit.node("news", Wait("text")), kit.pay)
    start = {"thread": "t", "idempotency_key": "order-1"}
    run = runs.invoke(graph, {"amount": 5}, **start)
    runs.advance(runs.send(graph, "t", "news", "here", idempotency_key="hook-1"))
    runs.erase(run)

    assert runs.invoke(graph, {"amount": 5}, **start) == run
    with pytest.raises(Run.DoesNotExist):
        runs.send(graph, "t", "news", "late")
    following = runs.invoke(graph, {"amount": 7}, thread="t")
    assert runs.send(graph, "t", "news", "here", idempotency_key="hook-1") == run
    assert (runs.advance(following).status, kit.paid()) == ("waiting", [5])


def test_an_erased_versions_number_is_not_given_to_another_run():
    graph = kit.flow("a")
    turns = [runs.invoke(graph, thread="t") for _ in range(4)]
    runs.erase(turns[3])
    runs.erase(turns[2])
    assert (runs.tag(graph, "t").run, runs.tag(graph, "t", 3)) == (turns[1], None)
    assert runs.invoke(graph, thread="t").tags.get().version == 5
    assert list(Tag.objects.exclude(thread="t").order_by("version").values_list("version", flat=True)) == [3, 4]


def test_a_cancelled_attempt_that_ends_late_stores_nothing():
    run = runs.start(kit.flow("a"))
    journal = Journal(kit.fresh(run), live=False)
    runs.erase(runs.cancel(run))
    journal.add("once", "call", {"result": MARK})
    journal.add("custom", "", dumps(MARK))
    journal.write_late()
    assert tables_with(MARK) == set()


@with_commits
@pytest.mark.parametrize("how", ["crash", "rollback"])
def test_a_failure_before_the_commit_leaves_the_run_whole(settings, stored, monkeypatch, how):
    story = Story(settings)
    before = every_row(), stored()
    if how == "crash":
        monkeypatch.setattr(erasing, "_clear_ticks", lambda _graph: kit.boom())
        with pytest.raises(ValueError, match="boom"):
            runs.erase(story.run)
    else:
        with transaction.atomic():
            runs.erase(story.run)
            transaction.set_rollback(True)
    assert (every_row(), stored()) == before


@with_commits
@pytest.mark.parametrize(("error", "raised"), [(OSError, Conflict), (KeyboardInterrupt, KeyboardInterrupt)])
@pytest.mark.parametrize("finisher", ["erase", "prune"])
def test_files_that_a_failure_left_go_at_the_next_erase_or_prune(stored, monkeypatch, error, raised, finisher):
    graph = kit.flow("a", state=flows.Scanned)
    run = runs.invoke(graph, {"scan": flows.scan()})
    fork = runs.advance(runs.fork(run.head))

    def fail(*_arguments):
        raise error

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "delete", fail)
        with pytest.raises(raised):
            runs.erase(run)
    assert kit.fresh(run).erased_at and stored() == [MARK.encode()]

    runs.erase(fork) if finisher == "erase" else list(upkeep.prune(timedelta(days=1)))
    assert stored() == []


def test_its_cost_is_linear_in_what_it_erases_and_ignores_other_runs():
    graph = flows.remembering()

    def cost(turns):
        made = [runs.invoke(graph, {"text": "x"}, thread=str(thread)) for thread in [time.time()] * turns]
        return rows_read(lambda: runs.erase(made[0]))

    small, large, small_again = cost(10), cost(80), cost(10)
    assert large < 10 * small and small_again < 1.3 * small, (small, large, small_again)
