"""Posts to the demo's webhook, signing as a carrier would: with its own code."""

import hmac
import json

from django.conf import settings
from django.test import Client

WEBHOOK = "/shop/carrier/"


def event(**fields):
    return json.dumps({"id": "event-1", "tracking": "ZX-1", **fields}).encode()


def post(body, signed=None):
    """Returns the reply's status."""
    if signed is None:
        signed = hmac.digest(settings.CARRIER_SECRET.encode(), body, "sha256").hex()
    client = Client(enforce_csrf_checks=True)
    return client.generic("POST", WEBHOOK, body, "application/json", headers={"Carrier-Signature": signed}).status_code
