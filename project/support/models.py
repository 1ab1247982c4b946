from django.db import models

from project.shop.models import Order


class Refund(models.Model):
    order = models.ForeignKey(Order, on_delete=models.PROTECT, related_name="refunds")
    amount = models.DecimalField(max_digits=12, decimal_places=2)
    reason = models.TextField()

    def __str__(self) -> str:
        return f"${self.amount} refunded on order {self.order_id}"
