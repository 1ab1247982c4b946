from django.conf import settings
from django.db import models


class Purchase(models.Model):
    """What was asked for, and how it stands. The quote is in its run's state, and is pruned with that."""

    class Status(models.TextChoices):
        NEW = "new"
        IN_REVIEW = "in_review", "In review"
        ORDERED = "ordered", "Waiting for the supplier"
        CONFIRMED = "confirmed"
        DECLINED = "declined"
        UNCONFIRMED = "unconfirmed", "Not accepted by the supplier"
        CANCELLED = "cancelled"

    requested_by = models.ForeignKey(settings.AUTH_USER_MODEL, on_delete=models.PROTECT)
    form_key = models.UUIDField(editable=False)  # of the form that made it, which may be sent twice
    item = models.CharField(max_length=100)
    amount = models.DecimalField(max_digits=12, decimal_places=2)
    supplier = models.CharField(max_length=100)
    supplier_email = models.EmailField()
    status = models.CharField(max_length=20, choices=Status, default=Status.NEW)
    reason = models.TextField(blank=True)
    delivery_date = models.DateField(null=True, blank=True)

    class Meta:
        constraints = (models.UniqueConstraint(fields=["requested_by", "form_key"], name="one_purchase_for_a_form"),)

    def __str__(self) -> str:
        return f"Purchase {self.pk}: {self.item}"
