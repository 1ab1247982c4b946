from django.db import models


class Invoice(models.Model):
    supplier = models.CharField(max_length=100)
    email = models.EmailField()
    account = models.CharField(max_length=34)
    amount = models.DecimalField(max_digits=12, decimal_places=2)
    disputed = models.BooleanField(default=False)
    transfer_key = models.CharField(max_length=200, default="", editable=False)  # of the one transfer that may pay it

    def __str__(self) -> str:
        return f"Invoice {self.pk} from {self.supplier}"


class Payment(models.Model):
    """Our record that an invoice was paid."""

    invoice = models.OneToOneField(Invoice, on_delete=models.PROTECT)
    amount = models.DecimalField(max_digits=12, decimal_places=2)
    reference = models.CharField(max_length=40)

    def __str__(self) -> str:
        return self.reference


class GatewayTransfer(models.Model):
    """The pretend gateway's own books. A real gateway keeps these on its side of the network."""

    idempotency_key = models.CharField(max_length=200, unique=True)
    account = models.CharField(max_length=34)
    amount = models.DecimalField(max_digits=12, decimal_places=2)
    requests = models.PositiveIntegerField(default=0)

    def __str__(self) -> str:
        return f"TR-{self.pk:06}"
