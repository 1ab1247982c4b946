"""The users: they start, answer, cancel and fork at random, and remember what they were told had happened."""

import random
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial

from django.db import InterfaceError, OperationalError, connection

from agentflow import Conflict, reviews, runs
from agentflow.conf import setting
from agentflow.models import Checkpoint, PendingResponse, Run
from tests.bank.models import Account
from tests.chaos import flows
from tests.support.factories import UserFactory

CANCELLED_SHARE, FORKED_SHARE = 0.08, 0.1


def contents(checkpoints):
    return {row[0]: row for row in checkpoints.values_list()}


class Traffic:
    def __init__(self, rng):
        self._rng = rng
        self._users = UserFactory.create_batch(3, permissions=["answer_pendingresponse"])
        Account.objects.create(name=flows.STOCK)
        self._agenda = []
        # Drawn once for each question, and apart from the inputs, which then do not depend on the timing.
        self._luck = defaultdict(partial(random.Random(rng.random()).randrange, 100))
        self.started, self.forks, self.answers = [], [], []
        self.checkpoints_at_cancel = {}
        self.seen = {}
        self.counts = Counter()

    @contextmanager
    def through_outages(self):
        """While PostgreSQL restarts, a call fails, and its caller cannot know whether it committed."""
        try:
            yield
        except (OperationalError, InterfaceError) as error:
            if connection.vendor == "sqlite" or getattr(error.__cause__, "sqlstate", None) == "40P01":
                raise  # a locked file or a deadlock is no outage
            connection.close()
            self.counts["calls cut off"] += 1
            time.sleep(0.1)

    def start(self):
        rng, run = self._rng, None
        graph = rng.choice([flows.order, flows.content, flows.payment, flows.support])
        given = {"amount": rng.randint(1, 9000), "sources": list(range(rng.randint(0, 3)))}
        if graph is flows.support:
            given = {"prompt": "It arrived damaged."}
        while run is None:
            with self.through_outages():
                run = runs.start(graph, given, idempotency_key=str(len(self.started)))
        self.started.append(run.pk)
        for action, share in ((self._cancel, CANCELLED_SHARE), (self._fork, FORKED_SHARE)):
            if rng.random() < share:
                self._agenda.append((time.monotonic() + rng.uniform(0, 0.6), action, run, rng.random()))

    @property
    def has_plans(self):
        return bool(self._agenda)

    def act(self):
        for entry in [entry for entry in self._agenda if entry[0] <= time.monotonic()]:
            self._agenda.remove(entry)
            with self.through_outages():
                entry[1](*entry[2:])
        with self.through_outages():
            for pending in PendingResponse.objects.filter(status="open").order_by("created_at"):
                self._answer(pending)
            self._retry_crashed()

    def _cancel(self, run, _):
        try:
            runs.cancel(run)
        except Conflict:
            return
        self.checkpoints_at_cancel[run.pk] = Checkpoint.objects.filter(root=run.pk).count()

    def _fork(self, run, where):
        found = Checkpoint.objects.filter(root=run.pk).order_by("created_at")
        self.seen.update(contents(found))
        self.forks.append(runs.fork(found[int(where * len(found))]).pk)

    def _answer(self, pending):
        luck = self._luck[pending.pk]
        if pending.due_at and luck < 15:
            return  # left to its deadline
        decision, changes = "approve", None
        if pending.kind == "review" and luck >= 85:
            decision = "reject"
        elif pending.key == "editor" and luck >= 65:
            decision = "request_changes"
        elif pending.key in ("transfer", "refund") and luck >= 60 and not pending.decisions.exists():
            changes = {"amount": 100 * luck - 2500}
        user = self._users[pending.decisions.count()]
        try:
            row = reviews.answer(pending, decision, by=user, changes=changes)
        except Conflict:
            self.counts["answers that came too late"] += 1
        else:
            self.answers.append((row.pk, user.username, decision))

    def _retry_crashed(self):
        """A step that was hit MAX_CRASHES times fails visibly, as it should. Any other failure is left to be found."""
        crashed = Run.objects.filter(status="failed", crashes__gte=setting("MAX_CRASHES") - 1)
        for run in Run.objects.filter(pk__in=crashed.values("root"), status="failed"):
            runs.retry(run)
            self.counts["runs retried after MAX_CRASHES"] += 1
