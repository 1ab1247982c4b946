"""Django's own `delete()` takes all of a run, or nothing."""

import pytest
from django.db.models.signals import post_delete

from agentflow import Conflict, runs
from agentflow.models import Run
from agentflow.testing import drain
from tests.api.helpers import every_row
from tests.erasing import flows
from tests.erasing.flows import Story
from tests.support import kit

pytestmark = pytest.mark.django_db


def filled():
    return {name for name, rows in every_row().items() if rows} - {"Structure", "Account"}


@pytest.mark.parametrize("where", [{}, {"parent": None}, {"tags__version__gt": 0}], ids=str)
def test_a_querysets_delete_takes_every_row_and_file(settings, stored, django_capture_on_commit_callbacks, where):
    Story(settings)
    count = Run.objects.count()
    with django_capture_on_commit_callbacks(execute=True):
        total, by_model = Run.objects.filter(**where).delete()
    assert (filled(), stored()) == (set(), [])
    assert by_model["agentflow.Run"] == count and total == sum(by_model.values())


def test_a_runs_delete_takes_its_rows_and_tells_the_hosts_receivers():
    graph, told = kit.fan(["left"], [kit.ask()]), []
    kept = runs.invoke(graph)
    before, run = every_row(), runs.invoke(graph)
    tree = set(run.tree.values_list("pk", flat=True))

    def receive(instance, **_others):
        told.append(instance.pk)

    post_delete.connect(receive, sender=Run)
    try:
        run.delete()
    finally:
        post_delete.disconnect(receive, sender=Run)

    assert (every_row(), run.pk, set(told)) == (before, None, tree)
    assert kit.decide(kept).status == "completed"


def test_a_part_of_a_run_or_one_that_another_builds_on_is_refused(settings):
    story, graph = Story(settings), flows.remembering()
    remembered, _ = (runs.invoke(graph, {"text": "x"}, thread="t") for _ in range(2))
    before = every_row()
    for target in (story.run, story.run.children.first(), story.run.children.all(), remembered):
        with pytest.raises(Conflict, match=r"Nothing was deleted.*runs\.erase"):
            target.delete()
    assert every_row() == before
    story.fork.delete()
    assert kit.fresh(story.run).state["text"] == f"{flows.MARK}2"


@pytest.mark.parametrize("thread", ["t", None])
def test_the_run_in_line_behind_a_deleted_one_gets_its_turn(thread):
    graph = kit.flow(kit.ask())
    ahead = runs.invoke(graph, thread=thread)
    behind = runs.invoke(graph, thread=ahead.thread, if_busy="enqueue")
    ahead.delete()
    drain()
    assert kit.fresh(behind).status == "waiting"


def test_deleting_users_and_the_hosts_rows_deletes_no_run(settings):
    story = Story(settings)
    count = Run.objects.count()
    for row in (story.starter, story.ana, story.account):
        row.delete()
    assert Run.objects.filter(started_by=None).count() == count
    assert runs.erase(story.run).erased_at
    assert not hasattr(Run.objects, "delete")
