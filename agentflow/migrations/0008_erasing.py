from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("agentflow", "0007_secrets"),
    ]

    operations = [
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
            model_name="tag",
            name="erased_up_to",
            field=models.IntegerField(null=True),
        ),
    ]
