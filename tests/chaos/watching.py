"""What must be noted while a trial runs, since the tables do not keep it."""

import re
from collections import Counter, defaultdict, namedtuple

from django.db.models import Count, OuterRef, Subquery

from agentflow.models import Run
from agentflow.models.limits import Line, Place
from tests.chaos.later_flows import payout

Waiter = namedtuple("Waiter", "pk token wait wait_key priority lane attempt")


class Inbox:
    def __init__(self, server):
        self._server, self._read, self._ids = server, 0, defaultdict(list)

    def read(self):
        """The Message-IDs that have come, by question and recipient."""
        for message in self._server.received[self._read :]:
            question = re.search(r"[0-9a-f-]{36}", message.get_payload(decode=True).decode())[0]
            self._ids[question, message["To"]].append(message["Message-ID"])
            self._read += 1
        return self._ids


class Watch:
    def __init__(self):
        self.miscounted = {}
        self.passed_over, self.starved = [], []
        self.counts = Counter()
        self._payouts, self._calls_while_waiting = {}, {}

    def look(self):
        places = Place.objects.filter(line=OuterRef("pk")).values("line").annotate(count=Count("pk")).values("count")
        for line in Line.objects.annotate(places=Subquery(places)):
            if line.used + line.called != (line.places or 0):
                self.miscounted[line.pk] = line
        unfinished = Run.objects.filter(graph=payout.name, status__in=("queued", "running", "blocked", "failed"))
        self._compare({row[0]: Waiter(*row) for row in unfinished.values_list(*Waiter._fields)})

    def _compare(self, now):
        """Nobody cancels a payout, so one that has left its line was called. One with the same token has stayed."""
        before, self._payouts = self._payouts, now
        changed = [one for one in before.values() if now.get(one.pk) != one]
        called = [one for one in changed if one.wait == "limit"]
        # A line skips a run that is locked, as one may be by the worker that lost an earlier attempt.
        stayed = [one for one in before.values() if one.wait == "limit" and now.get(one.pk) == one and not one.attempt]
        earlier, self._calls_while_waiting = self._calls_while_waiting, {}
        for waiter in stayed:
            rivals = [one for one in called if one.wait_key == waiter.wait_key]
            self.counts["pairs of priorities"] += sum(one.priority != waiter.priority for one in rivals)
            self.passed_over += [(waiter, one) for one in rivals if one.priority < waiter.priority]
            if any((one.lane, one.priority) == (waiter.lane, waiter.priority) for one in changed):
                continue  # its lane may have had its turn
            calls = self._calls_while_waiting[waiter] = earlier.get(waiter, Counter())
            for one in rivals:
                if one.priority == waiter.priority:
                    self.counts["pairs of lanes"] += 1
                    calls[one.lane] += 1
                    self.starved += [(waiter, one)] * (calls[one.lane] == 2)
