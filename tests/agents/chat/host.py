"""The API tests' unfriendly host, with chats."""

from tests.api.host import *  # noqa: F403

ROOT_URLCONF = "tests.agents.chat.urls"
