"""The demo's people and sample work."""

import secrets

from django.apps import apps
from django.contrib.auth.models import Group, User

from agentflow import runs
from project.content import demo as content
from project.payments import demo as payments
from project.purchases import demo as purchases
from project.shop import demo as shop

APPROVERS = ("alice", "bob")


def make_logins() -> list[tuple[User, str]]:
    """Everyone who can log in, with their password. These are new every time, since two are superusers."""
    logins = [(user, secrets.token_hex(6)) for user in (*make_approvers(), *purchases.make_people(), *make_customers())]
    for user, password in logins:
        user.set_password(password)
        user.save(update_fields=["password"])
    return logins


def make_approvers() -> list[User]:
    groups = [Group.objects.get_or_create(name=name)[0] for name in ("managers", "directors")]
    approvers = []
    for username in APPROVERS:
        details = {"email": f"{username}@example.com", "is_staff": True, "is_superuser": True}
        user, _ = User.objects.get_or_create(username=username, defaults=details)
        user.groups.add(*groups)
        approvers.append(user)
    return approvers


def make_customers() -> list[User]:
    """The support chat's customer, who is not staff."""
    if not apps.is_installed("project.support"):
        return []
    from project.support.demo import CUSTOMER

    return [User.objects.get_or_create(username=CUSTOMER)[0]]


def seed_demos() -> None:
    # Someone else starts the work, because nobody may approve a payment that they asked for.
    clerk = User.objects.filter(username="clerk").first() or User.objects.create_user("clerk")
    earlier = list(runs.incomplete().values_list("pk", flat=True))
    for demo in (content, payments, shop):
        demo.seed(clerk)
    purchases.seed()
    # Workers would do this too, but their mail would scroll the logins off the screen.
    for run in runs.incomplete().exclude(pk__in=earlier):
        runs.advance(run)
    if apps.is_installed("project.support"):
        from project.support import demo as support

        support.seed()
