from django.db import models


class Order(models.Model):
    def __str__(self):
        return f"order {self.pk}"


class Refund(models.Model):
    order = models.ForeignKey(Order, on_delete=models.PROTECT)
    amount = models.DecimalField(max_digits=10, decimal_places=2)

    def __str__(self):
        return f"${self.amount} on {self.order}"
