from django.apps import apps
from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.urls import include, path
from django.views.generic import RedirectView

from project.purchases.views import purchases
from project.shop.views import carrier_webhook

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="agentflow:inbox")),
    path("login/", LoginView.as_view(template_name="demo/login.html"), name="login"),
    path("logout/", LogoutView.as_view(next_page="login"), name="logout"),
    path("admin/", admin.site.urls),
    path("agentflow/", include("agentflow.urls")),
    path("purchases/", purchases, name="purchases"),
    path("shop/carrier/", carrier_webhook, name="carrier_webhook"),
]

if apps.is_installed("drf_spectacular"):
    from drf_spectacular.views import SpectacularAPIView

    urlpatterns += [path("schema/", SpectacularAPIView.as_view(), name="schema")]

if apps.is_installed("project.support"):
    urlpatterns += [path("support/", include("project.support.urls"))]
