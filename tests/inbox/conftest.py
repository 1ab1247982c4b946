import pytest

from tests.support.factories import StaffFactory


@pytest.fixture
def manager(db, client):
    user = StaffFactory(username="maria", groups=["managers"])
    client.force_login(user)
    return user


@pytest.fixture
def colleague(db):
    return StaffFactory(username="carl", groups=["managers"])
