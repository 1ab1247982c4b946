"""Tables with every kind of relation, for the retriever to query."""

from django.db import models


class Named(models.Model):
    name = models.CharField(max_length=50)

    class Meta:
        abstract = True
        ordering = ["-name"]

    def __str__(self):
        return self.name


class Customer(Named):
    city = models.CharField(max_length=50, null=True)  # noqa: DJ001
    secret = models.CharField(max_length=50, default="")
    referrer = models.ForeignKey("self", models.CASCADE, null=True, related_name="referred")


class Profile(Named):
    customer = models.OneToOneField(Customer, models.CASCADE)
    points = models.IntegerField()


class Label(Named):
    weight = models.IntegerField()


class Sale(Named):
    seller = models.CharField(max_length=50)
    customer = models.ForeignKey(Customer, models.CASCADE, null=True, related_name="sales")
    status = models.CharField(max_length=10, choices=[("paid", "Paid"), ("open", "Open")])
    total = models.DecimalField(max_digits=12, decimal_places=2)
    margin = models.DecimalField(max_digits=12, decimal_places=2, default=0)
    gift = models.BooleanField(default=False)
    made_at = models.DateTimeField()
    due_on = models.DateField(null=True)
    token = models.UUIDField(null=True)
    extra = models.JSONField(default=dict)
    labels = models.ManyToManyField(Label, related_name="sales")


class Item(Named):
    sale = models.ForeignKey(Sale, models.CASCADE, related_name="items")
    quantity = models.IntegerField()
    price = models.DecimalField(max_digits=12, decimal_places=2)
