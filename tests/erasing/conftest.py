from tests.files.conftest import stored  # noqa: F401
