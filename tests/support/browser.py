"""Playwright on the system's Chromium."""

import shutil
from contextlib import contextmanager

from tests.support.factories import PASSWORD

# The headless shell is the same engine with none of the browser around it, and takes a third of the time.
NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


def find_chromium():
    return next(filter(None, map(shutil.which, NAMES)), None)


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=QUIET)
        try:
            yield browser
        finally:
            browser.close()


def log_in(page, url, username, password=PASSWORD):
    """Opens a staff page, by way of the admin's login form that it redirects to."""
    page.goto(url)
    page.get_by_label("Username").fill(username)
    page.get_by_label("Password").fill(password)
    page.get_by_role("button", name="Log in").click()
    page.wait_for_url(url)


def sign_in(page, site, user):
    """Gives the browser a session of this user's, who need not be staff."""
    from django.test import Client

    client = Client()
    client.force_login(user)
    page.context.add_cookies([{"name": name, "value": one.value, "url": site} for name, one in client.cookies.items()])
