"""On PostgreSQL these are built beside live workers. If it is interrupted, it can be run again."""

from typing import Any

import django.db.models.expressions
import django.db.models.functions.text
from django.db import migrations, models


def _online(schema_editor: Any) -> dict[str, bool]:
    return {"concurrently": True} if schema_editor.connection.vendor == "postgresql" else {}


def _drop(schema_editor: Any, name: str) -> None:
    schema_editor.execute(f"DROP INDEX {'CONCURRENTLY' if _online(schema_editor) else ''} IF EXISTS {name}")


class AddIndex(migrations.AddIndex):
    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(schema_editor.connection.alias, model):
            _drop(schema_editor, self.index.name)
            schema_editor.add_index(model, self.index, **_online(schema_editor))


class RemoveIndex(migrations.RemoveIndex):
    def database_forwards(self, app_label: str, schema_editor: Any, from_state: Any, to_state: Any) -> None:
        model = to_state.apps.get_model(app_label, self.model_name)
        if self.allow_migrate_model(schema_editor.connection.alias, model):
            _drop(schema_editor, self.name)


class Migration(migrations.Migration):
    atomic = False
    dependencies = [
        ("agentflow", "0002_format_2"),
    ]

    operations = [
        AddIndex(
            model_name="assignee",
            index=models.Index(
                condition=models.Q(("by_permission", True)), fields=["pending"], name="agentflow_assignee_anyone"
            ),
        ),
        AddIndex(
            model_name="pendingresponse",
            index=models.Index(fields=["status", "id"], name="agentflow_response_by_status"),
        ),
        AddIndex(
            model_name="pendingresponse",
            index=models.Index(fields=["graph", "status", "id"], name="agentflow_response_by_graph"),
        ),
        AddIndex(
            model_name="pendingresponse",
            index=models.Index(fields=["closed_at", "id"], name="agentflow_response_closed"),
        ),
        AddIndex(
            model_name="pendingresponse",
            index=models.Index(fields=["graph", "closed_at", "id"], name="agentflow_response_closed_in"),
        ),
        AddIndex(
            model_name="pendingresponse",
            index=models.Index(condition=models.Q(("stays", True)), fields=["run"], name="agentflow_response_stays"),
        ),
        AddIndex(
            model_name="pendingresponse",
            index=models.Index(
                condition=models.Q(("was_short", True)), fields=["status", "id"], name="agentflow_response_short"
            ),
        ),
        AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("due__isnull", False)), fields=["queue", "turn", "due"], name="agentflow_run_turn"
            ),
        ),
        AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("due__isnull", True), ("wait", "limit")),
                fields=["wait_key", "turn", "in_line_since"],
                name="agentflow_run_in_line",
            ),
        ),
        AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("parent__isnull", True)), fields=["thread", "id"], name="agentflow_run_by_thread"
            ),
        ),
        AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("parent__isnull", True)), fields=["graph", "id"], name="agentflow_run_by_graph"
            ),
        ),
        AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("parent__isnull", True)), fields=["status", "id"], name="agentflow_run_by_status"
            ),
        ),
        AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(
                    django.db.models.expressions.RawSQL("NOT released", (), models.BooleanField()),
                    ("parent__isnull", True),
                    ("status__in", ("queued", "running", "waiting", "blocked", "failed")),
                ),
                fields=["thread", "graph", "position", "id"],
                name="agentflow_run_holders",
            ),
        ),
        AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(
                    django.db.models.expressions.RawSQL("NOT released", (), models.BooleanField()),
                    ("ended_at__isnull", False),
                    ("parent__isnull", True),
                ),
                fields=["thread", "graph", "status", "ended_at", "id"],
                name="agentflow_run_memory",
            ),
        ),
        AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(
                    django.db.models.expressions.RawSQL("NOT released", (), models.BooleanField()),
                    ("depth", 0),
                    ("status__in", ("queued", "running", "waiting", "blocked", "failed", "completed")),
                ),
                fields=["thread", "graph", "started_by", "id", "status", "depth", "released"],
                name="agentflow_run_sharers",
            ),
        ),
        AddIndex(
            model_name="run",
            index=models.Index(
                models.F("thread"),
                models.F("graph"),
                django.db.models.functions.text.Length("fork_label"),
                models.F("fork_label"),
                condition=models.Q(("parent__isnull", True), models.Q(("fork_label", "a"), _negated=True)),
                name="agentflow_run_forks",
            ),
        ),
        AddIndex(
            model_name="run",
            index=models.Index(condition=models.Q(("status", "failed")), fields=["root"], name="agentflow_run_failed"),
        ),
        AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("wait", "message")),
                fields=["root", "wait_key", "id"],
                name="agentflow_run_listening",
            ),
        ),
        AddIndex(
            model_name="tag",
            index=models.Index(fields=["graph", "id"], name="agentflow_tag_by_graph"),
        ),
        AddIndex(
            model_name="tag",
            index=models.Index(fields=["thread", "id"], name="agentflow_tag_by_thread"),
        ),
        RemoveIndex(
            model_name="run",
            name="agentflow_run_thread",
        ),
    ]
