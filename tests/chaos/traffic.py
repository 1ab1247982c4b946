"""The users: they start, answer, send, cancel and fork at random, and remember what they were told had happened."""

import random
import time
from collections import Counter, defaultdict
from contextlib import contextmanager
from functools import partial

from django.db import InterfaceError, InternalError, OperationalError, connection

from agentflow import Conflict, reviews, runs
from agentflow.conf import setting
from agentflow.models import Checkpoint, PendingResponse, Run
from agentflow.models.run import UNDO
from tests.bank.models import Account
from tests.chaos import flows
from tests.chaos.hooks import LEASE
from tests.chaos.later_flows import APPROVERS, NOTES, booking, payout
from tests.chaos.watching import Inbox
from tests.support.factories import UserFactory

CANCELLED_SHARE, FORKED_SHARE, PUT_OFF_SHARE = 0.08, 0.1, 0.1
WEIGHTS = {"order": 2, "content": 1, "payment": 2, "support": 1, "booking": 8, "payout": 1}
BURST = [
    ("big", "a", 0),
    ("big", "a", -5),
    *[("big", "a", 0), ("big", None, 0)] * 2,
    ("big", None, -5),
    ("big", None, 0),
    ("small", None, 5),
    ("small", None, 0),
    ("small", "a", 5),
    ("tiny", "a", 0),
]
"""The lane, payee and priority of payouts that start together. Those that should go first come last."""
FATES = ("kept", "garbled", "kept", "cancelled", "forked", "cancelled in its call", "kept", "forked and cancelled")
"""Of bookings, in turn, so that even a short trial meets each."""


def contents(checkpoints):
    return {row[0]: row for row in checkpoints.values_list()}


class Traffic:
    def __init__(self, rng, site, graphs):
        self._rng, self._site, self._graphs = rng, site, graphs
        self._users = UserFactory.create_batch(3, permissions=["answer_pendingresponse"], email="")
        self.approvers = UserFactory.create_batch(2, groups=[APPROVERS])
        Account.objects.create(name=flows.STOCK)
        self._agenda, self._deck, self._to_cancel_in_call, self._unsent = [], [], {}, {}
        # Drawn once for each question, and apart from the inputs, which then do not depend on the timing.
        self._luck = defaultdict(partial(random.Random(rng.random()).randrange, 100))
        self.started, self.forks, self.answers = [], [], []
        self.put_off = {}
        self.sent = defaultdict(dict)
        """By thread: when `send` first returned for each value."""
        self.checkpoints_at_cancel = {}
        self.seen = {}
        self.counts = Counter()
        self.inbox = Inbox(site.mail)
        self._bookings = self._bursts = 0

    @contextmanager
    def through_outages(self):
        """While PostgreSQL restarts, a call fails, and its caller cannot know whether it committed."""
        try:
            yield
        except (OperationalError, InterfaceError, InternalError) as error:
            if isinstance(error, InternalError) and getattr(error.__cause__, "sqlstate", None):
                raise  # only psycopg's own is an outage: a COMMIT got its result, and the server's last words too
            if connection.vendor == "sqlite" or getattr(error.__cause__, "sqlstate", None) == "40P01":
                raise  # a locked file or a deadlock is no outage
            connection.close()
            self.counts["calls cut off"] += 1
            time.sleep(0.1)

    def _insist(self, verb, *arguments, **options):
        """For a call with an idempotency key."""
        while True:
            with self.through_outages():
                return verb(*arguments, **options)

    def _plan(self, within, action, *arguments):
        self._agenda.append((time.monotonic() + self._rng.uniform(0, within), partial(action, *arguments)))

    def start(self):
        if not self._deck:
            self._deck = [name for name in self._graphs for _ in range(WEIGHTS[name])]
            self._rng.shuffle(self._deck)
            self._deck += ["payout"] * (not self.started and "payout" in self._graphs)
        name = self._deck.pop()
        if name == "booking":
            self._start_booking()
        elif name == "payout":
            self._start_payouts()
        else:
            self._start_demo(f"chaos_{name}")

    def _start(self, graph, given, **options):
        key, at = str(len(self.started)), self._rng.random() < PUT_OFF_SHARE and self._rng.uniform(0.5, 1.5)
        earliest = time.time() + at
        run = self._insist(runs.start, graph, given, idempotency_key=key, at=at or None, **options)
        self.started.append(run.pk)
        if at:
            self.put_off[run.pk] = earliest
        return run

    def _start_demo(self, graph):
        rng = self._rng
        given = {"amount": rng.randint(1, 9000), "sources": list(range(rng.randint(0, 3)))}
        run = self._start(graph, {"prompt": "It arrived damaged."} if graph == flows.SUPPORT else given)
        if rng.random() < CANCELLED_SHARE:
            self._plan(0.6, self._cancel, run)
        if rng.random() < FORKED_SHARE:
            self._plan(0.6, self._fork, run, rng.random())

    def _start_payouts(self):
        """More than their limits allow, so that lines form. Now and then a call outlasts a lease."""
        rng = self._rng
        self._bursts += 1
        for number, (lane, payee, priority) in enumerate(BURST):
            takes = LEASE * 1.5 if number == 0 and self._bursts % 2 else rng.choice([0.01, 0.05, 0.3])
            given = {"amount": rng.randint(1, 9000), "payee": payee or rng.choice("bcd"), "takes": takes}
            self._start(payout, given, priority=priority, lane=lane)

    def _start_booking(self):
        rng, fate, thread = self._rng, FATES[self._bookings % len(FATES)], f"booking-{self._bookings}"
        self._bookings += 1
        parcels, takes = list(range(rng.randint(1, 2))), 1.5 if fate == "cancelled in its call" else 0.05
        given = {"amount": rng.randint(1, 9000), "parcels": parcels, "takes": takes, "is_garbled": fate == "garbled"}
        run = self._start(booking, given, thread=thread, priority=rng.choice([0, 5]), lane="bookings")
        notes = [("note", f"note{number}", None) for number in range(rng.choice([1, NOTES, NOTES, NOTES + 1]))]
        self._unsent[thread] = [*(("shipped", f"code{parcel}", parcel) for parcel in parcels), *notes]
        self._plan(1, self._send, thread)
        if fate == "cancelled in its call":
            self._to_cancel_in_call[str(run.pk)] = run
        if "forked" in fate:
            self._plan(2, self._fork, run, rng.random())
        if fate.endswith("cancelled"):
            self._plan(3, self._cancel, run)

    @property
    def has_plans(self):
        return bool(self._agenda)

    def act(self):
        for call in self._site.gateway.in_progress():
            if run := self._to_cancel_in_call.pop(call.run, None):
                self._plan(0, self._cancel, run)
        for entry in [entry for entry in self._agenda if entry[0] <= time.monotonic()]:
            self._agenda.remove(entry)
            with self.through_outages():
                entry[1]()
        with self.through_outages():
            for pending in PendingResponse.objects.filter(status="open").order_by("created_at"):
                self._answer(pending)
            self._retry_crashed()

    def _send(self, thread):
        """Sends a booking's next message, at times twice. After a refusal only a fork makes it worth going on."""
        if not self._unsent[thread]:
            return
        name, value, match = self._unsent[thread][0]
        try:
            for _ in range(self._rng.choice([1, 1, 2])):
                self._insist(runs.send, booking, thread, name, [value], match=match, idempotency_key=value)
                self.sent[thread].setdefault(value, time.time())
        except Conflict:
            self.counts["messages refused"] += 1
        else:
            del self._unsent[thread][0]
            self._plan(0.6, self._send, thread)

    def _cancel(self, run):
        try:
            run = runs.cancel(run)
        except Conflict:
            return
        if run.phase == UNDO and run._memo.ending["status"] != "cancelled":
            return  # an undo had failed, and it only goes on with that
        self.checkpoints_at_cancel[run.pk] = Checkpoint.objects.filter(root=run.pk).exclude(kind="undo").count()

    def _fork(self, run, where):
        if run.thread in self._unsent:
            self._plan(0, self._send, run.thread)
        found = Checkpoint.objects.filter(root=run.pk).order_by("created_at")
        self.seen.update(contents(found))
        try:
            self.forks.append(runs.fork(found[int(where * len(found))]).pk)
        except Conflict:
            if run.graph != booking.name:  # only what has been undone rules a fork out
                raise

    def _answer(self, pending):
        luck = self._luck[pending.pk]
        if pending.due_at and luck < 15:
            return  # left to its deadline
        if pending.key == "confirm" and self.not_mailed(pending):
            return
        decision, changes = "approve", None
        if pending.kind == "review" and luck >= 85:
            decision = "reject"
        elif pending.key == "editor" and luck >= 65:
            decision = "request_changes"
        elif pending.key in ("transfer", "refund") and luck >= 60 and not pending.decisions.exists():
            changes = {"amount": 100 * luck - 2500}
        user = self.approvers[0] if pending.key == "confirm" else self._users[pending.decisions.count()]
        try:
            row = reviews.answer(pending, decision, by=user, changes=changes)
        except Conflict:
            self.counts["answers that came too late"] += 1
        else:
            self.answers.append((row.pk, user.username, decision))

    def not_mailed(self, pending):
        """Approvers answer only when each has had the mail, since one about a closed question is rightly dropped."""
        return [user.email for user in self.approvers if (str(pending.pk), user.email) not in self.inbox.read()]

    def _retry_crashed(self):
        """A step that was hit MAX_CRASHES times fails visibly, as it should. Any other failure is left to be found."""
        crashed = Run.objects.filter(status="failed", crashes__gte=setting("MAX_CRASHES") - 1)
        for run in Run.objects.filter(pk__in=crashed.values("root"), status="failed", released=False):
            runs.retry(run)
            self.counts["runs retried after MAX_CRASHES"] += 1
