import pytest

from tests.support.factories import StaffFactory


@pytest.fixture
def operator(db, client):
    permissions = ["view_run", "add_run", "change_run", "fork_run"]
    user = StaffFactory(username="olga", groups=["managers"], permissions=permissions)
    client.force_login(user)
    return user
