"""A host that mounts only a site of its own."""

from django.contrib.admin import AdminSite
from django.urls import include, path

from agentflow.admin import register

site = AdminSite(name="office")
site.site_header = "Back office"
register(site)
register(site)
urlpatterns = [path("office/", site.urls), path("flows/", include("agentflow.urls"))]
