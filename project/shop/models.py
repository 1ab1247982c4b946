from django.db import models


class Product(models.Model):
    name = models.CharField(max_length=100, unique=True)
    price = models.DecimalField(max_digits=10, decimal_places=2)
    stock = models.PositiveIntegerField(help_text="Units that no order has reserved.")

    def __str__(self) -> str:
        return self.name


class Order(models.Model):
    class Status(models.TextChoices):
        NEW = "new"
        CONFIRMED = "confirmed"
        SHIPPED = "shipped"
        DECLINED = "declined"
        CANCELLED = "cancelled"
        NEVER_SHIPPED = "never_shipped"
        OUT_OF_STOCK = "out_of_stock"

    customer = models.CharField(max_length=100)
    product = models.ForeignKey(Product, on_delete=models.PROTECT)
    quantity = models.PositiveIntegerField()
    status = models.CharField(max_length=20, choices=Status, default=Status.NEW)
    charged = models.DecimalField(max_digits=12, decimal_places=2, null=True, blank=True)
    charge_key = models.CharField(max_length=200, default="", editable=False)  # of the one charge that may pay it
    ship_by = models.DateTimeField(null=True, editable=False)
    tracking = models.CharField(max_length=100, default="", editable=False)
    recalled = models.BooleanField(default=False, help_text="The carrier took the parcel, and has brought it back.")

    def __str__(self) -> str:
        return f"Order {self.pk} from {self.customer}"

    @property
    def thread(self) -> str:
        return f"order-{self.pk}"


class Reservation(models.Model):
    order = models.OneToOneField(Order, on_delete=models.CASCADE)
    quantity = models.PositiveIntegerField()

    def __str__(self) -> str:
        return f"{self.quantity} reserved for order {self.order_id}"


class GatewayCharge(models.Model):
    """The pretend gateway's own books. A real gateway keeps these on its side of the network."""

    idempotency_key = models.CharField(max_length=200, unique=True)
    order_number = models.PositiveBigIntegerField(null=True)
    amount = models.DecimalField(max_digits=12, decimal_places=2, default=0)
    refunded = models.BooleanField(default=False)

    def __str__(self) -> str:
        return f"CH-{self.pk:06}"
