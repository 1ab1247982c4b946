from django.contrib import admin
from django.urls import include, path

from agentflow.admin import RunsMixin, register
from tests.bank.models import Account

site = admin.AdminSite(name="office")
register(site)


@admin.register(Account, site=site)
class AccountAdmin(RunsMixin, admin.ModelAdmin):
    pass


urlpatterns = [path("office/", site.urls), path("agentflow/", include("agentflow.urls"))]
