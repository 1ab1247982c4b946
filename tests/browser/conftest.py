import pytest
from playwright.sync_api import expect
from pytest_django.live_server_helper import LiveServer

expect.set_options(timeout=60_000)


@pytest.fixture
def site(transactional_db, settings, page):
    """The address of a real server with a strict CSP. Anything that the policy blocks fails the test."""
    blocked = []
    page.on("console", lambda message: "Content Security Policy" in message.text and blocked.append(message.text))
    page.set_default_timeout(60_000)
    # A server reads MIDDLEWARE once, so the session's `live_server` would miss the policy.
    settings.MIDDLEWARE = ["tests.browser.strict.middleware", *settings.MIDDLEWARE]
    server = LiveServer("localhost")
    yield server.url
    page.close()
    server.stop()
    assert not blocked
