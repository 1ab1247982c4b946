import pytest

from tests.secret_state.helpers import OLD


@pytest.fixture(autouse=True)
def keys(db, settings):
    """Sets KEYS. Each test begins with `OLD` alone."""

    def use(*listed, **others):
        settings.AGENTFLOW = {"KEYS": list(listed), **others}

    use(OLD)
    return use
