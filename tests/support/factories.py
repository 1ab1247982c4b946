"""factory-boy factories for users and business rows."""

import factory
from django.conf import settings
from django.contrib.auth.models import Group, Permission

from tests.bank.models import Account

PASSWORD = "password"


class UserFactory(factory.django.DjangoModelFactory):
    """`UserFactory(groups=["managers"], permissions=["view_run"])`. A bare codename is one of agentflow's."""

    class Meta:
        model = settings.AUTH_USER_MODEL
        skip_postgeneration_save = True

    username = factory.Sequence(lambda number: f"user{number}")
    email = factory.LazyAttribute(lambda user: f"{user.username}@example.com")
    password = factory.django.Password(PASSWORD)

    @factory.post_generation
    def groups(user, create, names):
        for name in names or ():
            user.groups.add(Group.objects.get_or_create(name=name)[0])

    @factory.post_generation
    def permissions(user, create, names):
        for name in names or ():
            app, _, codename = name.rpartition(".")
            permission = Permission.objects.get(content_type__app_label=app or "agentflow", codename=codename)
            user.user_permissions.add(permission)


class StaffFactory(UserFactory):
    is_staff = True


class SuperuserFactory(StaffFactory):
    is_superuser = True


class AccountFactory(factory.django.DjangoModelFactory):
    class Meta:
        model = Account

    name = factory.Sequence(lambda number: f"Account {number}")
