import django.db.models.deletion
from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="GatewayTransfer",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("idempotency_key", models.CharField(max_length=200, unique=True)),
                ("account", models.CharField(max_length=34)),
                ("amount", models.DecimalField(decimal_places=2, max_digits=12)),
                ("requests", models.PositiveIntegerField(default=0)),
            ],
        ),
        migrations.CreateModel(
            name="Invoice",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("supplier", models.CharField(max_length=100)),
                ("email", models.EmailField(max_length=254)),
                ("account", models.CharField(max_length=34)),
                ("amount", models.DecimalField(decimal_places=2, max_digits=12)),
                ("disputed", models.BooleanField(default=False)),
                ("transfer_key", models.CharField(default="", editable=False, max_length=200)),
            ],
        ),
        migrations.CreateModel(
            name="Payment",
            fields=[
                ("id", models.BigAutoField(auto_created=True, primary_key=True, serialize=False, verbose_name="ID")),
                ("amount", models.DecimalField(decimal_places=2, max_digits=12)),
                ("reference", models.CharField(max_length=40)),
                ("invoice", models.OneToOneField(on_delete=django.db.models.deletion.PROTECT, to="payments.invoice")),
            ],
        ),
    ]
