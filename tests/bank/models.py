from django.db import models


class Account(models.Model):
    name = models.CharField(max_length=200)
    balance = models.DecimalField(max_digits=14, decimal_places=2, default=0)

    def __str__(self):
        return self.name


class Ledger(models.Model):
    """One business write. Nothing here is unique, so a step that commits twice shows as two rows."""

    account = models.ForeignKey(Account, null=True, on_delete=models.CASCADE, related_name="entries")
    key = models.CharField(max_length=200, default="", db_index=True)
    amount = models.DecimalField(max_digits=14, decimal_places=2, default=0)
    note = models.TextField(default="")

    def __str__(self):
        return f"{self.key}: {self.amount}"
