"""The page around the chat. Its script talks to the ChatView in urls.py."""

from django.contrib.auth.decorators import login_required
from django.http import HttpRequest, HttpResponse
from django.shortcuts import render
from django.views.decorators.cache import never_cache

from project.support.flows import MODEL_NAME, SCRIPTED_NOTICE, orders_for

POLICY = "default-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"


@never_cache
@login_required(login_url="support:login")
def chat(request: HttpRequest) -> HttpResponse:
    context = {
        "notice": "" if MODEL_NAME else SCRIPTED_NOTICE,
        "orders": orders_for(request.user).select_related("product").order_by("-pk")[:5],
    }
    response = render(request, "support/chat.html", context)
    response["Content-Security-Policy"] = POLICY  # the page shows what a model wrote
    return response
