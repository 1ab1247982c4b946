from django.contrib import admin

from project.payments.models import GatewayTransfer, Invoice, Payment

admin.site.register(Invoice, list_display=["id", "supplier", "amount", "disputed"])
admin.site.register(Payment, list_display=["reference", "invoice", "amount"])
admin.site.register(GatewayTransfer, list_display=["__str__", "account", "amount", "requests"])
