import django.db.models.deletion
import django.utils.timezone
from django.conf import settings
from django.db import migrations, models

import agentflow.models.base


class Migration(migrations.Migration):
    dependencies = [
        ("agentflow", "0001_initial"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.CreateModel(
            name="DataKey",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=agentflow.models.base.new_id, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("wrapped", models.TextField()),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Delivery",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("slot", models.CharField(max_length=64)),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Effect",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(max_length=32)),
                ("scope", models.TextField()),
                ("node", models.CharField(max_length=100)),
                ("in_doubt", models.BooleanField()),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("held", "Held"),
                            ("kept", "Kept"),
                            ("left", "Left"),
                            ("undoing", "Undoing"),
                            ("undone", "Undone"),
                        ],
                        default="held",
                        max_length=10,
                    ),
                ),
                ("busy_until", models.FloatField(null=True)),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="FileHold",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("file", models.CharField(max_length=40)),
                ("name", models.TextField()),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Line",
            fields=[
                ("id", models.CharField(max_length=32, primary_key=True, serialize=False)),
                ("limit", models.CharField(max_length=100)),
                ("is_keyed", models.BooleanField()),
                ("size", models.IntegerField()),
                ("per", models.FloatField(null=True)),
                ("used", models.IntegerField(default=0)),
                ("called", models.IntegerField(default=0)),
                ("is_wanted", models.BooleanField(default=False)),
                ("rota", models.TextField(default="{}")),
                ("due", models.FloatField(default=0)),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Message",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("key", models.CharField(max_length=64, null=True, unique=True)),
                ("path", models.TextField()),
                ("match", models.TextField()),
                ("slot", models.CharField(max_length=64)),
                ("value", models.TextField()),
                ("username", models.TextField()),
                ("created_at", models.DateTimeField()),
            ],
            options={
                "default_permissions": ("add",),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Notice",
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
                        choices=[("requested", "Request"), ("reminder", "Reminder"), ("finished", "End of a run")],
                        default="requested",
                        max_length=10,
                        verbose_name="kind",
                    ),
                ),
                ("handed_at", models.TextField(default="")),
                ("recipient", models.TextField(default="", verbose_name="recipient")),
                ("function", models.TextField(default="")),
                ("created_at", models.DateTimeField(verbose_name="queued")),
                ("attempts", models.IntegerField(default=0, verbose_name="attempts")),
                ("error", models.TextField(default="", verbose_name="error")),
                ("due", models.FloatField(null=True)),
                ("give_up_at", models.FloatField()),
            ],
            options={
                "verbose_name": "unsent notice",
                "verbose_name_plural": "unsent notices",
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="OnceResult",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("visit", models.IntegerField()),
                ("key", models.CharField(max_length=64)),
                ("content", models.TextField()),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Place",
            fields=[
                ("id", models.BigAutoField(primary_key=True, serialize=False)),
                ("line", models.CharField(max_length=32)),
                ("holder", models.CharField(max_length=32)),
                ("is_call", models.BooleanField()),
                ("until", models.FloatField()),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Receipt",
            fields=[
                ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("sender", models.TextField()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("is_done", models.BooleanField(default=False)),
                ("location", models.TextField(default="")),
                ("said", models.TextField(default="")),
                ("about", models.UUIDField(null=True)),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Schedule",
            fields=[
                ("graph", models.CharField(max_length=100, primary_key=True, serialize=False)),
                ("rule", models.TextField()),
                ("seen", models.FloatField()),
                ("due", models.FloatField()),
                ("ticks", models.TextField(default="[]")),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Stall",
            fields=[
                ("worker", models.CharField(max_length=100, primary_key=True, serialize=False)),
                ("place", models.TextField()),
                ("is_step", models.BooleanField()),
                ("since", models.FloatField()),
                ("until", models.FloatField()),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Subject",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("row", models.CharField(max_length=32)),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.AlterModelOptions(
            name="run",
            options={
                "base_manager_name": "objects",
                "default_permissions": ("add", "change", "delete", "view"),
                "permissions": (
                    ("fork_run", "Can edit and fork run"),
                    ("view_secrets", "Can view the secrets of runs"),
                ),
                "verbose_name": "run",
                "verbose_name_plural": "runs",
            },
        ),
        migrations.AddField(
            model_name="assignee",
            name="guest",
            field=models.CharField(db_default=None, max_length=254, null=True),
        ),
        migrations.AddField(
            model_name="decision",
            name="is_guest",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="pendingresponse",
            name="assigned",
            field=models.TextField(db_default="", default=""),
        ),
        migrations.AddField(
            model_name="pendingresponse",
            name="bulk",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="pendingresponse",
            name="claim_ends",
            field=models.FloatField(db_default=None, null=True),
        ),
        migrations.AddField(
            model_name="pendingresponse",
            name="claimant",
            field=models.ForeignKey(
                db_constraint=False,
                db_default=None,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to=settings.AUTH_USER_MODEL,
            ),
        ),
        migrations.AddField(
            model_name="pendingresponse",
            name="delegate",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="pendingresponse",
            name="due_fold",
            field=models.BooleanField(db_default=None, null=True),
        ),
        migrations.AddField(
            model_name="pendingresponse",
            name="stays",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="pendingresponse",
            name="was_short",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddField(
            model_name="run",
            name="about",
            field=models.TextField(db_default="", default="", verbose_name="about"),
        ),
        migrations.AddField(
            model_name="run",
            name="erased_at",
            field=models.DateTimeField(null=True, verbose_name="erased"),
        ),
        migrations.AddField(
            model_name="run",
            name="erased_by",
            field=models.TextField(db_default="", default="", verbose_name="erased by"),
        ),
        migrations.AddField(
            model_name="run",
            name="in_line_since",
            field=models.FloatField(null=True),
        ),
        migrations.AddField(
            model_name="run",
            name="lane",
            field=models.CharField(db_default="", default="", max_length=100, verbose_name="lane"),
        ),
        migrations.AddField(
            model_name="run",
            name="priority",
            field=models.SmallIntegerField(db_default=0, default=0, verbose_name="priority"),
        ),
        migrations.AddField(
            model_name="run",
            name="rank",
            field=models.BigIntegerField(db_default=1819454249457680386, default=1819454249457680386),
        ),
        migrations.AddField(
            model_name="run",
            name="turn",
            field=models.BigIntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="run",
            name="unread",
            field=models.IntegerField(db_default=0, default=0),
        ),
        migrations.AddField(
            model_name="run",
            name="wait",
            field=models.CharField(db_default="", default="", max_length=10),
        ),
        migrations.AddField(
            model_name="run",
            name="wait_key",
            field=models.CharField(db_default="", default="", max_length=64),
        ),
        migrations.AddField(
            model_name="tag",
            name="erased_up_to",
            field=models.IntegerField(null=True),
        ),
        migrations.AlterField(
            model_name="checkpoint",
            name="kind",
            field=models.CharField(
                choices=[
                    ("input", "Input"),
                    ("step", "Step"),
                    ("skip", "Skipped"),
                    ("review", "Review"),
                    ("join", "Join"),
                    ("edit", "Edit"),
                    ("fork", "Fork"),
                    ("message", "Message"),
                    ("undo", "Undone"),
                ],
                max_length=10,
                verbose_name="kind",
            ),
        ),
        migrations.AddField(
            model_name="datakey",
            name="root",
            field=models.ForeignKey(
                db_constraint=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddField(
            model_name="delivery",
            name="checkpoint",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.checkpoint",
            ),
        ),
        migrations.AddField(
            model_name="delivery",
            name="root",
            field=models.ForeignKey(
                db_constraint=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddField(
            model_name="delivery",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddField(
            model_name="effect",
            name="checkpoint",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.checkpoint",
            ),
        ),
        migrations.AddField(
            model_name="effect",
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
            model_name="effect",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddField(
            model_name="filehold",
            name="root",
            field=models.ForeignKey(
                db_constraint=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddIndex(
            model_name="line",
            index=models.Index(fields=["due"], name="agentflow_line_due"),
        ),
        migrations.AddField(
            model_name="message",
            name="family",
            field=models.ForeignKey(
                db_constraint=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddField(
            model_name="message",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddField(
            model_name="delivery",
            name="message",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.message",
            ),
        ),
        migrations.AddField(
            model_name="notice",
            name="pending",
            field=models.ForeignKey(
                db_constraint=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.pendingresponse",
            ),
        ),
        migrations.AddField(
            model_name="notice",
            name="root",
            field=models.ForeignKey(
                db_constraint=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddField(
            model_name="onceresult",
            name="root",
            field=models.ForeignKey(
                db_constraint=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddField(
            model_name="onceresult",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddIndex(
            model_name="place",
            index=models.Index(fields=["line", "until"], name="agentflow_place_until"),
        ),
        migrations.AddIndex(
            model_name="place",
            index=models.Index(fields=["holder"], name="agentflow_place_holder"),
        ),
        migrations.AddField(
            model_name="schedule",
            name="run",
            field=models.ForeignKey(
                db_constraint=False,
                db_index=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddField(
            model_name="subject",
            name="root",
            field=models.ForeignKey(
                db_constraint=False,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="+",
                to="agentflow.run",
            ),
        ),
        migrations.AddIndex(
            model_name="effect",
            index=models.Index(fields=["root", "status", "id"], name="agentflow_effect_order"),
        ),
        migrations.AddConstraint(
            model_name="effect",
            constraint=models.UniqueConstraint(fields=("key", "root"), name="agentflow_effect_key"),
        ),
        migrations.AddIndex(
            model_name="filehold",
            index=models.Index(fields=["file", "root"], name="agentflow_file_hold"),
        ),
        migrations.AddIndex(
            model_name="delivery",
            index=models.Index(
                condition=models.Q(("checkpoint", None)), fields=["root", "slot", "message"], name="agentflow_unread"
            ),
        ),
        migrations.AddIndex(
            model_name="notice",
            index=models.Index(fields=["due"], name="agentflow_notice_due"),
        ),
        migrations.AddConstraint(
            model_name="onceresult",
            constraint=models.UniqueConstraint(fields=("run", "visit", "key"), name="agentflow_once_key"),
        ),
        migrations.AddIndex(
            model_name="subject",
            index=models.Index(fields=["row", "root"], name="agentflow_subject_row"),
        ),
    ]
