import django.db.models.deletion
from django.conf import settings
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("agentflow", "0005_subjects"),
        migrations.swappable_dependency(settings.AUTH_USER_MODEL),
    ]

    operations = [
        migrations.AlterModelOptions(
            name="notice",
            options={
                "base_manager_name": "objects",
                "default_permissions": (),
                "verbose_name": "unsent notice",
                "verbose_name_plural": "unsent notices",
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
            model_name="notice",
            name="function",
            field=models.TextField(default=""),
        ),
        migrations.AddField(
            model_name="notice",
            name="kind",
            field=models.CharField(
                choices=[("requested", "Request"), ("reminder", "Reminder"), ("finished", "End of a run")],
                default="requested",
                max_length=10,
                verbose_name="kind",
            ),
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
            name="stays",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AlterField(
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
        migrations.AddIndex(
            model_name="pendingresponse",
            index=models.Index(condition=models.Q(("stays", True)), fields=["run"], name="agentflow_response_stays"),
        ),
    ]
