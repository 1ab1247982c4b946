"""A place is counted from its admission, however long that took to commit."""

import time

from agentflow import Limit, runs
from agentflow.conf import setting
from agentflow.engine.queue import heartbeats, places
from agentflow.models.limits import Place
from tests.support.kit import flow, node


def test_a_slow_admission_leaves_a_place_that_outlasts_the_wait_for_its_renewal(transactional_db, monkeypatch):
    create, left = places.Places.__init__, []

    def long_ago(self, held):
        create(self, held)
        self._admitted -= setting("LEASE") * 0.7

    def pay():
        place = Place.objects.get()
        left.append(max(place.until, heartbeats.alive_until(place.holder) or 0) - time.time())

    monkeypatch.setattr(places.Places, "__init__", long_ago)
    run = runs.invoke(flow(node("pay", pay, limits=[Limit("payee", concurrency=1)])))
    assert run.status == "completed" and left[0] > setting("LEASE") / 2
