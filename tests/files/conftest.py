import pytest

from tests.files.storage import storages_in


@pytest.fixture(autouse=True)
def stored(settings, tmp_path):
    """Gives the contents of all that the storage holds, sorted. The storage has no local paths."""
    settings.STORAGES = storages_in(tmp_path / "bucket")
    return lambda: sorted(one.read_bytes() for one in (tmp_path / "bucket").iterdir())
