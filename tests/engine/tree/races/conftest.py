import pytest


@pytest.fixture(autouse=True)
def real_commits(transactional_db):
    """Other connections must see what a test has written."""
