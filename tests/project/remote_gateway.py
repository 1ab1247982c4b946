"""In a worker that imports this, the shop reaches its gateway over HTTP, at GATEWAY_URL."""

import os
from datetime import timedelta

import httpx
from django.db.models.signals import pre_save
from django.dispatch import receiver
from django.utils import timezone

from project.shop import gateway
from project.shop.models import Order


def call(verb, **fields):
    body = {**fields, "cluster": os.getpgrp()}
    url = f"{os.environ['GATEWAY_URL']}/{verb}"
    return httpx.post(url, json=body, timeout=120, trust_env=False).raise_for_status().text


gateway.charge = lambda order, amount, idempotency_key: call(
    "charge", order=order, amount=str(amount), key=idempotency_key
)
gateway.refund = lambda charge_key: call("refund", key=charge_key)


@receiver(pre_save, sender=Order)
def hurry(instance, **_):
    """Only these orders' deadlines pass, so a slow machine changes no other order's ending."""
    if instance.customer == "never_ships":
        instance.ship_by = timezone.now() + timedelta(seconds=1)
