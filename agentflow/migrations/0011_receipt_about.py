from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [
        ("agentflow", "0010_receipts"),
    ]

    operations = [
        migrations.AddField(model_name="receipt", name="about", field=models.UUIDField(null=True)),
    ]
