"""A real SMTP server on loopback, which can refuse a recipient, stay silent or be down."""

import asyncio
from email import message_from_bytes

from aiosmtpd.controller import Controller

from tests.support.processes import free_port


class MailServer:
    def __init__(self):
        self.port = free_port()
        self.settings = {
            "EMAIL_BACKEND": "django.core.mail.backends.smtp.EmailBackend",
            "EMAIL_HOST": "127.0.0.1",
            "EMAIL_PORT": self.port,
        }
        self.received, self.refused, self.is_silent, self.kept_waiting = [], set(), False, 0
        self._controller = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def start(self):
        self._controller = Controller(self, hostname="127.0.0.1", port=self.port, server_hostname="localhost")
        self._controller.start()

    def stop(self):
        if self._controller:
            self._controller.stop()
            self._controller = None

    def recipients(self):
        return sorted(to for message in self.received for to in message.get_all("To"))

    async def handle_RCPT(self, server, session, envelope, address, options):
        self.kept_waiting += self.is_silent
        while self.is_silent:
            await asyncio.sleep(0.02)
        if address in self.refused:
            return "550 No such mailbox"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        self.received.append(message_from_bytes(envelope.content))
        return "250 OK"
