"""With the ORM broker on PostgreSQL, an idle worker hears of our messages at once, and need not wait for the poll."""

import logging
import time
from typing import Any

from django.db import connections
from django.utils import timezone
from django_q.conf import Conf
from django_q.signing import SignedPackage

from agentflow.engine.db import prepared
from agentflow.engine.db.connections import close
from agentflow.engine.queue import broker

logger = logging.getLogger("agentflow")
RETRY_AFTER = 2.0
# Deleting it acknowledges it beforehand, which our messages can bear.
_TAKE = """DELETE FROM django_q_ormq WHERE id = (SELECT id FROM django_q_ormq
WHERE id = ANY(%s) AND key = %s AND lock <= %s LIMIT 1 FOR UPDATE SKIP LOCKED) RETURNING payload"""


class Doorbell:
    def __init__(self) -> None:
        self._connection: Any = None
        self._heard: list[int] = []
        self._can_listen, self._failed_at = broker.can_ring(), -RETRY_AFTER

    def sockets(self) -> list[int]:
        """What becomes readable when it rings."""
        return [self._connection.connection.fileno()] if self._connection else []

    def answer(self) -> dict[str, Any] | None:
        """A task that was announced, unless the cluster or another worker has taken it."""
        try:
            if self._can_listen and not self._connection and time.monotonic() > self._failed_at + RETRY_AFTER:
                self._listen()
            return self._take() if self._connection else None
        except Exception as error:
            logger.warning("Could not listen for work (%s). The broker's poll goes on.", type(error).__name__)
            self._failed_at = time.monotonic()
            self._hang_up()
            return None

    def _listen(self) -> None:
        self._connection = current = connections.create_connection(Conf.ORM)
        self._can_listen = not current.settings_dict["OPTIONS"].get("pool") and prepared.is_direct(current)
        if not self._can_listen:
            self._hang_up()
            return
        current.connection.add_notify_handler(lambda ring: self._heard.append(int(ring.payload)))
        current.connection.execute(f"LISTEN {broker.CHANNEL}; SET application_name = 'agentflow listener'")

    def _take(self) -> dict[str, Any] | None:
        with self._connection.cursor() as cursor:
            cursor.execute("")  # reads what has arrived
            while self._heard:
                heard, self._heard = self._heard[-100:], []
                cursor.execute(_TAKE, [heard, Conf.CLUSTER_NAME, timezone.now()])
                for (payload,) in cursor.fetchall():
                    task: dict[str, Any] = SignedPackage.loads(payload)
                    return task
        return None

    def _hang_up(self) -> None:
        if self._connection:
            close(self._connection)
        self._connection = None
