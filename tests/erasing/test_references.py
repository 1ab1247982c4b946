"""A host's foreign keys to runs neither stop `prune` nor lose their rows to it."""

from datetime import timedelta

import pytest
from django.apps import apps
from django.db import connection, models
from django.utils import timezone

from agentflow import runs
from agentflow.engine.commands.pruning import prune
from agentflow.models import PendingResponse, Run
from tests.support import kit


@pytest.fixture
def note(transactional_db):
    def key(to, on_delete, **options):
        return models.ForeignKey(to, on_delete, null=True, related_name="+", **options)

    class Note(models.Model):
        protects = key(Run, models.PROTECT)
        cascades = key(Run, models.CASCADE)
        question = key(PendingResponse, models.PROTECT)
        clears = key(Run, models.SET_NULL)
        loose = key(Run, models.DO_NOTHING, db_constraint=False)

        class Meta:
            app_label = "bank"

        def __str__(self):
            return str(self.pk)

    with connection.schema_editor() as editor:
        editor.create_model(Note)
    yield Note
    with connection.schema_editor() as editor:
        editor.delete_model(Note)
    del apps.all_models["bank"]["note"]
    apps.clear_cache()


def test_prune_keeps_the_runs_that_a_hosts_rows_need_and_takes_the_rest(note):
    graph = kit.fan(["left"], [kit.ask()])
    protected, cascading, asked, cleared, loose, _ = (kit.decide(runs.invoke(graph)) for _ in range(6))
    fork = kit.decide(runs.advance(runs.fork(cleared.history()[0])))
    row = note.objects.create(protects=protected, cascades=cascading.children.first(), clears=fork, loose=loose)
    note.objects.create(question=PendingResponse.objects.get(root=asked))
    tomorrow = timezone.now() + timedelta(days=1)

    assert sum(prune(tomorrow, 0, dry_run=True)) == 4
    assert note.objects.get(pk=row.pk).clears == fork
    assert sum(prune(tomorrow, 0, dry_run=False)) == 4

    assert set(Run.objects.filter(parent=None)) == {protected, cascading, asked}
    assert (note.objects.count(), note.objects.get(pk=row.pk).clears) == (2, None)
