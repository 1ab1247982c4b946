from django.contrib import admin

from project.support.models import Refund

admin.site.register(Refund, list_display=["order", "amount", "reason"])
