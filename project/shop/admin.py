from django.contrib import admin

from project.shop.models import Order, Product, Reservation

admin.site.register(Product, list_display=["name", "price", "stock"])
admin.site.register(Order, list_display=["id", "customer", "product", "quantity", "status", "charged"])
admin.site.register(Reservation, list_display=["order", "quantity"])
