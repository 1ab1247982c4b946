import django.utils.timezone
from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("agentflow", "0009_shortage"),
    ]

    operations = [
        migrations.CreateModel(
            name="Receipt",
            fields=[
                ("key", models.CharField(max_length=64, primary_key=True, serialize=False)),
                ("sender", models.TextField()),
                ("created_at", models.DateTimeField(default=django.utils.timezone.now)),
                ("is_done", models.BooleanField(default=False)),
                ("location", models.TextField(default="")),
                ("said", models.TextField(default="")),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
    ]
