"""The demo's orders meet every kind of trouble at once, on two real clusters, with the gateway behind real HTTP.

    ORDERS=200 SEED=2 pytest -s tests/project/test_troubled_orders.py

The seed fixes each order's story, size and 503s, and the order of the stories. Timing is the machine's.
A story is a generator, which yields each condition that it waits for.
"""

import json
import os
import random
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import pytest
from django.db import connection

from agentflow import Conflict, reviews, runs
from agentflow.models import Run
from project.shop import gateway
from project.shop.flows import fulfilment
from project.shop.models import GatewayCharge, Order, Product, Reservation
from tests.project.carrier import event, post
from tests.support.waiting import wait_until

ORDERS, SEED = int(os.environ.get("ORDERS", 26)), int(os.environ.get("SEED", 1))
PRICE, STOCK, LARGE = 400, 100_000, 3


class Hold:
    """Keeps one request at the gateway, before or after its money moves, until `let_go` is set."""

    def __init__(self, verb, when):
        self.at, self.cluster, self.let_go = (verb, when), None, Event()

    def catch(self, verb, when, cluster):
        if self.at == (verb, when) and self.cluster is None:
            self.cluster = cluster
            self.let_go.wait()


class GatewayHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            status, text = self.server.answer(
                self.path[1:], **json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            )
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())
        except ConnectionError:
            pass  # its worker was killed
        finally:
            connection.close()

    def log_message(self, *_):
        pass


class Gateway(ThreadingHTTPServer):
    """The demo's pretend gateway and its ledger, behind HTTP. No worker writes to that ledger itself."""

    request_queue_size = 64
    daemon_threads = False

    def __init__(self, struck):
        super().__init__(("127.0.0.1", 0), GatewayHandler)
        self.struck, self.order_of, self.holds, self.flaky, self.refused = struck, {}, {}, set(), set()

    def answer(self, verb, key, cluster, order=None, amount=None):
        order = self.order_of.setdefault(key, order)
        hold, text = self.holds.get(order) or Hold(None, None), ""
        hold.catch(verb, "before", cluster)
        try:
            if verb == "charge":
                text = gateway.charge(order, Decimal(amount), idempotency_key=key)
            else:
                gateway.refund(charge_key=key)
        except gateway.Refused as error:
            self.refused.add(order)
            return 402, str(error)
        hold.catch(verb, "after", cluster)
        if (order, verb) in self.flaky:
            self.flaky.discard((order, verb))
            self.struck.append(f"503 after a {verb}")
            return 503, ""
        return 200, text


class Story:
    """One order. Each of STORIES returns the status that it must end with."""

    def __init__(self, trial, name, quantity):
        self.trial, self.name = trial, name
        self.order = Order.objects.create(customer=name, product=trial.product, quantity=quantity)
        self.run = runs.start(fulfilment, {"order": self.order}, thread=self.order.thread)
        self.script = getattr(self, name)()
        self.condition, self.ending = next(self.script), None

    def advance(self):
        try:
            while not self.ending and self.condition():
                self.condition = next(self.script)
        except StopIteration as end:
            self.ending = end.value

    def until(self, *statuses):
        return lambda: self.trial.statuses[self.run.pk] in statuses

    def approved(self, decision="approve"):
        if self.order.quantity >= LARGE:
            yield self.until("waiting")
            reviews.answer(self.run.pending.get(), decision, by=None)

    def confirmed(self):
        yield from self.approved()
        yield lambda: self.order.pk in self.trial.confirmed

    def webhook(self):
        return post(event(id=f"event-{self.order.pk}", order=self.order.pk))

    def cancel(self):
        try:
            return runs.cancel(self.run)
        except Conflict:  # it has just completed
            return None

    def hold(self, verb, when):
        hold = self.trial.gateway.holds[self.order.pk] = Hold(verb, when)
        return hold

    def killed(self, hold):
        yield lambda: hold.cluster
        self.trial.doomed.add(hold.cluster)
        yield lambda: hold.cluster in self.trial.dead

    def webhook_is_early(self):
        assert self.webhook() == 200  # no cluster has started yet
        yield from self.approved()
        yield self.until("completed")
        return "shipped"

    def webhook_is_doubled(self):
        yield from self.confirmed()
        assert at_once(self.webhook, self.webhook) == [200, 200]
        yield self.until("completed")
        assert (self.webhook(), Run.objects.get(pk=self.run.pk).unread) == (200, 0)
        return "shipped"

    def never_ships(self):
        yield from self.approved()
        yield self.until("rejected")
        assert self.webhook() == 409
        return "never_shipped"

    def is_declined(self):
        yield from self.approved("reject")
        yield self.until("completed")
        return "declined"

    def is_cancelled_before_approval(self):
        yield self.until("waiting")
        assert self.cancel()
        return "cancelled"

    def is_cancelled_once_charged(self):
        yield from self.confirmed()
        assert self.cancel()
        return "cancelled"

    def is_cancelled_with_its_charge_in_flight(self):
        hold = self.hold("charge", "before")
        yield from self.approved()
        yield lambda: hold.cluster
        assert self.cancel()
        hold.let_go.set()
        return "cancelled"

    def is_cancelled_as_the_webhook_comes(self):
        yield from self.confirmed()
        status, _ = at_once(self.webhook, self.cancel)
        return {200: "shipped", 409: "cancelled"}[status]

    def is_cancelled_just_after_the_webhook(self):
        yield from self.confirmed()
        assert self.webhook() == 200
        self.cancel()
        return "shipped"

    def is_cancelled_after_leaving_unpaid(self):
        assert self.webhook() == 200
        yield self.until("waiting")
        self.cancel()
        yield self.until("failed")
        Order.objects.filter(pk=self.order.pk).update(recalled=True)
        runs.retry(self.run)
        return "cancelled"

    def worker_dies_after_the_charge(self):
        hold = self.hold("charge", "after")
        yield from self.approved()
        yield from self.killed(hold)
        hold.let_go.set()
        assert self.webhook() == 200
        return "shipped"

    def worker_dies_after_the_refund(self):
        hold = self.hold("refund", "after")
        yield from self.confirmed()
        assert self.cancel()
        yield from self.killed(hold)
        hold.let_go.set()
        return "cancelled"

    def charge_lands_after_its_refund(self):
        hold = self.hold("charge", "before")
        yield from self.approved()
        yield lambda: hold.cluster
        assert self.cancel()
        yield from self.killed(hold)
        yield self.until("cancelled")
        hold.let_go.set()
        yield lambda: self.order.pk in self.trial.gateway.refused
        return "cancelled"


NEED_APPROVAL = ("is_declined", "is_cancelled_before_approval", "is_cancelled_after_leaving_unpaid")
STORIES = (
    *NEED_APPROVAL,
    "webhook_is_early",
    "webhook_is_doubled",
    "never_ships",
    "is_cancelled_once_charged",
    "is_cancelled_with_its_charge_in_flight",
    "is_cancelled_as_the_webhook_comes",
    "is_cancelled_just_after_the_webhook",
    "worker_dies_after_the_charge",
    "worker_dies_after_the_refund",
    "charge_lands_after_its_refund",
)


def at_once(*calls):
    def call(function):
        try:
            return function()
        finally:
            connection.close()

    with ThreadPoolExecutor() as pool:
        return list(pool.map(call, calls))


class Trial:
    def __init__(self):
        self.struck, self.doomed, self.dead, self.clusters, self.stories = [], set(), set(), [], []
        self.gateway = Gateway(self.struck)
        self.product = Product.objects.create(name="Desk", price=PRICE, stock=STOCK)

    def place_orders(self, chance):
        plans = [(STORIES[n % len(STORIES)], n // len(STORIES) % 2 == 0) for n in range(ORDERS)]
        chance.shuffle(plans)
        for name, is_flaky in plans:
            story = Story(self, name, LARGE if name in NEED_APPROVAL else chance.randint(1, LARGE))
            self.stories.append(story)
            if is_flaky:
                self.gateway.flaky |= {(story.order.pk, "charge"), (story.order.pk, "refund")}

    def move(self):
        """Moves each story that can move, and returns whether all is over."""
        self.statuses = dict(Run.objects.values_list("pk", "status"))
        self.confirmed = set(Order.objects.filter(status="confirmed").values_list("pk", flat=True))
        for story in self.stories:
            story.advance()
        for cluster in self.clusters:
            if cluster.pid in self.doomed:
                self.dead.add(cluster.pid)
                cluster.kill()
                cluster.start(wait=False)
                self.struck.append("kill")
        return all(story.ending for story in self.stories) and not runs.incomplete().exists()

    def unfinished(self):
        stories = Counter(story.name for story in self.stories if not story.ending)
        return f"the stories {stories} and the runs {list(runs.incomplete().values_list('status', 'reason'))}"


@pytest.fixture
def trial(transactional_db):
    trial = Trial()
    Thread(target=trial.gateway.serve_forever, args=[0.05]).start()
    yield trial
    for hold in trial.gateway.holds.values():
        hold.let_go.set()
    trial.gateway.shutdown()
    trial.gateway.server_close()


def test_each_order_ends_shipped_and_charged_once_or_unshipped_with_money_and_stock_back(trial, qcluster):
    began = time.monotonic()
    trial.place_orders(random.Random(SEED))
    for _ in range(2):
        cluster = qcluster(
            flows=["tests.project.remote_gateway"],
            agentflow={"LEASE": 2, "MAX_CRASHES": 100},  # a kill also strikes every other step in flight
            env={"GATEWAY_URL": f"http://127.0.0.1:{trial.gateway.server_port}"},
        )
        trial.clusters.append(cluster)
    wait_until(trial.move, timeout=120 + ORDERS, interval=0.05, what=trial.unfinished)

    kept, reserved = defaultdict(list), dict(Reservation.objects.values_list("order", "quantity"))
    for charge in GatewayCharge.objects.filter(refunded=False):
        kept[charge.order_number].append(charge.amount)
    found, wanted, orders = {}, {}, Order.objects.in_bulk()
    for story in trial.stories:
        order = orders[story.order.pk]
        price = order.quantity * PRICE
        found[str(order)] = (order.status, order.charged, kept[order.pk], reserved.get(order.pk))
        money_and_stock = (price, [price], order.quantity) if story.ending == "shipped" else (None, [], None)
        wanted[str(order)] = (story.ending, *money_and_stock)
    assert found == wanted
    assert Product.objects.get().stock == STOCK - sum(reserved.values())

    # A story ends only once its trouble has struck.
    struck = Counter([*trial.struck, *(story.name for story in trial.stories)])
    assert set(struck) == {*STORIES, "kill", "503 after a charge", "503 after a refund"}
    refunds = GatewayCharge.objects.filter(refunded=True, amount__gt=0).count()
    endings = Counter(story.ending for story in trial.stories)
    print(f"{ORDERS} orders in {time.monotonic() - began:.0f} s, {dict(endings)}, {refunds} refunds, {dict(struck)}")
