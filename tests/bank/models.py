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


class Party(models.Model):
    name = models.CharField(max_length=200)

    def __str__(self):
        return self.name


class Company(Party):
    """A child in a table of its own, whose primary key is not its parent's."""

    number = models.CharField(max_length=20, primary_key=True)
    party = models.OneToOneField(Party, models.CASCADE, parent_link=True)


class Statement(models.Model):
    pk = models.CompositePrimaryKey("branch", "day")
    branch = models.IntegerField()
    day = models.DateField()

    def __str__(self):
        return f"{self.branch} {self.day}"
