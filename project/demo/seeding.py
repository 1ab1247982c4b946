"""The demo's people and sample work."""

import secrets

from django.apps import apps
from django.contrib.auth.models import Group, User

from project.content import demo as content
from project.payments import demo as payments
from project.shop import demo as shop

APPROVERS = ("alice", "bob")


def make_approvers() -> dict[str, str]:
    """Returns each approver's password. They are new every time, since these are superusers."""
    groups = [Group.objects.get_or_create(name=name)[0] for name in ("managers", "directors")]
    passwords = {username: secrets.token_hex(6) for username in APPROVERS}
    for username, password in passwords.items():
        details = {"email": f"{username}@example.com", "is_staff": True, "is_superuser": True}
        user, _ = User.objects.get_or_create(username=username, defaults=details)
        user.set_password(password)
        user.save(update_fields=["password"])
        user.groups.add(*groups)
    return passwords


def make_customers() -> dict[str, str]:
    """Returns the password of the support chat's customer, who is not staff."""
    if not apps.is_installed("project.support"):
        return {}
    from project.support.demo import CUSTOMER

    user, password = User.objects.get_or_create(username=CUSTOMER)[0], secrets.token_hex(6)
    user.set_password(password)
    user.save(update_fields=["password"])
    return {CUSTOMER: password}


def seed_demos() -> None:
    # Someone else starts the work, because nobody may approve a payment that they asked for.
    clerk = User.objects.filter(username="clerk").first() or User.objects.create_user("clerk")
    for demo in (content, payments, shop):
        demo.seed(clerk)
    if apps.is_installed("project.support"):
        from project.support import demo as support

        support.seed()
