from decimal import Decimal

import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models

import agentflow.models.base


class Migration(migrations.Migration):
    initial = True

    dependencies = [
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="Structure",
            fields=[
                ("digest", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("content", models.TextField()),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Checkpoint",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=agentflow.models.base.new_id, editable=False, primary_key=True, serialize=False
                    ),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[
                            ("input", "Input"),
                            ("step", "Step"),
                            ("skip", "Skipped"),
                            ("review", "Review"),
                            ("join", "Join"),
                            ("edit", "Edit"),
                            ("fork", "Fork"),
                        ],
                        max_length=10,
                        verbose_name="kind",
                    ),
                ),
                ("node", models.CharField(max_length=100, verbose_name="step")),
                ("path", models.TextField()),
                ("created_at", models.DateTimeField(verbose_name="time")),
                ("seq", models.BigIntegerField(null=True)),
                ("seconds", models.FloatField()),
                ("attempt", models.IntegerField()),
                ("cost", models.DecimalField(decimal_places=10, max_digits=25, null=True)),
                ("version", models.IntegerField()),
                ("following", models.TextField()),
                ("restart_phase", models.CharField(max_length=10)),
                ("restart_node", models.CharField(max_length=100)),
                ("delta", models.TextField()),
                ("snapshot", models.TextField(null=True)),
                (
                    "parent",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="agentflow.checkpoint",
                    ),
                ),
            ],
            options={
                "verbose_name": "checkpoint",
                "verbose_name_plural": "checkpoints",
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Run",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=agentflow.models.base.new_id, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("graph", models.CharField(max_length=100, verbose_name="workflow")),
                ("thread", models.CharField(max_length=200, verbose_name="thread")),
                ("fork_label", models.CharField(default="a", max_length=10, verbose_name="fork")),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("waiting", "Waiting"),
                            ("blocked", "Blocked"),
                            ("failed", "Failed"),
                            ("completed", "Completed"),
                            ("rejected", "Rejected"),
                            ("cancelled", "Cancelled"),
                        ],
                        default="queued",
                        max_length=10,
                        verbose_name="status",
                    ),
                ),
                ("reason", models.TextField(default="", verbose_name="reason")),
                ("error", models.TextField(default="", verbose_name="error")),
                (
                    "spent",
                    models.DecimalField(decimal_places=10, default=Decimal("0"), max_digits=25, verbose_name="spent"),
                ),
                ("created_at", models.DateTimeField(verbose_name="started")),
                ("ended_at", models.DateTimeField(null=True, verbose_name="ended")),
                ("traceback", models.TextField(default="")),
                ("released", models.BooleanField(default=False)),
                ("budget", models.DecimalField(decimal_places=10, max_digits=25, null=True, verbose_name="budget")),
                ("options", models.TextField(default="{}")),
                ("seq", models.BigIntegerField(default=0)),
                ("scope", models.TextField(default="")),
                ("version", models.IntegerField(default=1)),
                ("role", models.CharField(default="", max_length=10)),
                ("split", models.CharField(default="", max_length=100)),
                ("join", models.CharField(default="", max_length=100)),
                ("batch", models.IntegerField(default=0)),
                ("position", models.IntegerField(default=0)),
                ("depth", models.IntegerField(default=0)),
                ("width", models.IntegerField(null=True)),
                ("moving", models.IntegerField(default=0)),
                ("phase", models.CharField(default="begin", max_length=10)),
                ("node", models.CharField(default="", max_length=100)),
                ("visit", models.IntegerField(default=0)),
                ("steps", models.IntegerField(default=0)),
                ("attempt", models.IntegerField(default=0)),
                ("crashes", models.IntegerField(default=0)),
                ("memo", models.TextField(default="{}")),
                ("pausing", models.BooleanField(default=False)),
                ("due", models.FloatField(null=True)),
                ("queue", models.CharField(default="", max_length=100)),
                ("leased", models.BooleanField(default=False)),
                ("token", models.IntegerField(default=0)),
                (
                    "ancestor",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="agentflow.run",
                    ),
                ),
                (
                    "head",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="agentflow.checkpoint",
                    ),
                ),
                (
                    "held_by",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="agentflow.run",
                    ),
                ),
                (
                    "origin",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="agentflow.checkpoint",
                    ),
                ),
                (
                    "parent",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="children",
                        to="agentflow.run",
                    ),
                ),
                (
                    "root",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="tree",
                        to="agentflow.run",
                    ),
                ),
                (
                    "started_by",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                        verbose_name="started by",
                    ),
                ),
                (
                    "structure",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="agentflow.structure",
                    ),
                ),
            ],
            options={
                "verbose_name": "run",
                "verbose_name_plural": "runs",
                "permissions": (("fork_run", "Can edit and fork run"),),
                "default_permissions": ("add", "change", "view"),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="PendingResponse",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=agentflow.models.base.new_id, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("key", models.CharField(max_length=100, verbose_name="key")),
                ("path", models.TextField()),
                (
                    "kind",
                    models.CharField(
                        choices=[("review", "Review"), ("interrupt", "Pause"), ("budget", "Budget")],
                        max_length=10,
                        verbose_name="kind",
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("open", "Open"),
                            ("answered", "Answered"),
                            ("expired", "Expired"),
                            ("withdrawn", "Withdrawn"),
                        ],
                        default="open",
                        max_length=10,
                        verbose_name="status",
                    ),
                ),
                ("title", models.TextField(verbose_name="title")),
                ("due_at", models.DateTimeField(null=True, verbose_name="deadline")),
                ("is_blocked", models.BooleanField(default=False)),
                ("graph", models.CharField(max_length=100, verbose_name="workflow")),
                ("description", models.TextField(default="", verbose_name="description")),
                ("created_at", models.DateTimeField(verbose_name="asked")),
                ("closed_at", models.DateTimeField(null=True, verbose_name="closed")),
                ("closed_by", models.TextField(default="")),
                ("outcome", models.CharField(default="", max_length=100, verbose_name="decision")),
                ("audience", models.CharField(max_length=12)),
                ("allow_starter", models.BooleanField(default=True)),
                ("shown", models.TextField(default="{}")),
                ("terms", models.TextField(default="{}")),
                (
                    "started_by",
                    models.ForeignKey(
                        db_constraint=False,
                        null=True,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "root",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="agentflow.run",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="responses",
                        to="agentflow.run",
                    ),
                ),
            ],
            options={
                "verbose_name": "response",
                "verbose_name_plural": "responses",
                "permissions": (("answer_pendingresponse", "Can answer unassigned reviews"),),
                "default_permissions": ("change",),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Event",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("seq", models.BigIntegerField()),
                ("kind", models.CharField(max_length=10)),
                ("node", models.CharField(max_length=100)),
                ("path", models.TextField()),
                ("attempt", models.IntegerField()),
                ("type", models.TextField()),
                ("payload", models.TextField()),
                ("created_at", models.DateTimeField()),
                (
                    "by",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "root",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="agentflow.run",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="agentflow.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Editor",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("created_at", models.DateTimeField()),
                (
                    "user",
                    models.ForeignKey(
                        db_index=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "root",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="agentflow.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="root",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddField(
            model_name="checkpoint",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="checkpoints",
                to="agentflow.run",
            ),
        ),
        migrations.CreateModel(
            name="StartKey",
            fields=[
                ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("request", models.CharField(max_length=64)),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="agentflow.run",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Tag",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("graph", models.CharField(max_length=100, verbose_name="workflow")),
                ("thread", models.CharField(max_length=200, verbose_name="thread")),
                ("version", models.IntegerField(verbose_name="version")),
                (
                    "outcome",
                    models.CharField(
                        choices=[
                            ("queued", "Queued"),
                            ("running", "Running"),
                            ("waiting", "Waiting"),
                            ("blocked", "Blocked"),
                            ("failed", "Failed"),
                            ("completed", "Completed"),
                            ("rejected", "Rejected"),
                            ("cancelled", "Cancelled"),
                        ],
                        max_length=10,
                        verbose_name="outcome",
                    ),
                ),
                ("error", models.TextField(verbose_name="error")),
                ("reason", models.TextField(verbose_name="reason")),
                ("created_at", models.DateTimeField(verbose_name="time")),
                (
                    "checkpoint",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="+",
                        to="agentflow.checkpoint",
                    ),
                ),
                (
                    "run",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="tags",
                        to="agentflow.run",
                    ),
                ),
            ],
            options={
                "verbose_name": "tag",
                "verbose_name_plural": "tags",
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Decision",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("username", models.TextField(verbose_name="who")),
                ("decision", models.CharField(max_length=100, verbose_name="decision")),
                ("comment", models.TextField(verbose_name="comment")),
                ("created_at", models.DateTimeField(verbose_name="time")),
                ("changed", models.TextField(default="{}")),
                (
                    "by",
                    models.ForeignKey(
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.SET_NULL,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "pending",
                    models.ForeignKey(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="decisions",
                        to="agentflow.pendingresponse",
                    ),
                ),
            ],
            options={
                "ordering": ("id",),
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [models.Index(fields=["by", "pending"], name="agentflow_decision_by")],
            },
        ),
        migrations.CreateModel(
            name="Assignee",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("group", models.CharField(db_index=True, max_length=150, null=True)),
                ("by_permission", models.BooleanField(default=False)),
                ("current", models.BooleanField(default=True)),
                (
                    "user",
                    models.ForeignKey(
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="+",
                        to=settings.AUTH_USER_MODEL,
                    ),
                ),
                (
                    "pending",
                    models.ForeignKey(
                        db_constraint=False,
                        db_index=False,
                        on_delete=django.db.models.deletion.DO_NOTHING,
                        related_name="assignees",
                        to="agentflow.pendingresponse",
                    ),
                ),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
                "indexes": [
                    models.Index(
                        fields=["pending", "current", "user", "group", "by_permission"], name="agentflow_assignee_of"
                    )
                ],
            },
        ),
        migrations.AddIndex(
            model_name="pendingresponse",
            index=models.Index(fields=["status", "created_at"], name="agentflow_response_status"),
        ),
        migrations.AddIndex(
            model_name="pendingresponse",
            index=models.Index(fields=["status", "due_at", "id"], name="agentflow_response_urgent"),
        ),
        migrations.AddConstraint(
            model_name="pendingresponse",
            constraint=models.UniqueConstraint(
                condition=models.Q(("status", "open")), fields=("run",), name="agentflow_response_one_open"
            ),
        ),
        migrations.AddIndex(
            model_name="event",
            index=models.Index(condition=models.Q(("by__isnull", False)), fields=["by"], name="agentflow_event_by"),
        ),
        migrations.AddConstraint(
            model_name="event",
            constraint=models.UniqueConstraint(fields=("root", "seq"), name="agentflow_event_seq"),
        ),
        migrations.AddIndex(
            model_name="editor",
            index=models.Index(fields=["user", "root"], name="agentflow_editor_user"),
        ),
        migrations.AddIndex(
            model_name="checkpoint",
            index=models.Index(fields=["root", "seq"], name="agentflow_checkpoint_seq"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("due__isnull", False)), fields=["queue", "due"], name="agentflow_run_due"
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("due__isnull", False)), fields=["root", "due"], name="agentflow_run_due_in_tree"
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(fields=["status", "graph", "structure", "parent"], name="agentflow_run_status"),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("parent__isnull", True)),
                fields=["thread", "graph", "released", "status"],
                name="agentflow_run_thread",
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("parent__isnull", True)), fields=["created_at"], name="agentflow_run_newest"
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("parent__isnull", False)),
                fields=["parent", "status"],
                name="agentflow_run_children",
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("held_by__isnull", False)),
                fields=["held_by", "position"],
                name="agentflow_run_held",
            ),
        ),
        migrations.AddIndex(
            model_name="run",
            index=models.Index(
                condition=models.Q(("ancestor__isnull", False)), fields=["ancestor"], name="agentflow_run_ancestor"
            ),
        ),
        migrations.AddConstraint(
            model_name="tag",
            constraint=models.UniqueConstraint(fields=("thread", "graph", "version"), name="agentflow_tag_version"),
        ),
    ]
