from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("agentflow", "0008_erasing"),
    ]

    operations = [
        migrations.AddField(
            model_name="pendingresponse",
            name="was_short",
            field=models.BooleanField(db_default=False, default=False),
        ),
        migrations.AddIndex(
            model_name="pendingresponse",
            index=models.Index(
                condition=models.Q(("was_short", True)), fields=["status", "id"], name="agentflow_response_short"
            ),
        ),
    ]
