"""Takes one of the engine's guards away, to show that the check which depends on it can fail."""

import os
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name

from tests.chaos.hooks import LEASE


@dataclass(frozen=True)
class Guard:
    remove: Callable[[], None]
    promise: str
    graphs: list[str]
    faults: list[str]
    """With `graphs`, what brings the damage out soonest."""


GUARDS = {}


def guard(promise, graphs, faults="double"):
    def add(remove):
        GUARDS[remove.__name__.replace("_", "-")] = Guard(remove, promise, graphs.split(), faults.split())

    return add


def install():
    if name := os.environ.get("CHAOS_WITHOUT"):
        GUARDS[name].remove()


def swap(path, make):
    """`make` is given what the engine has at that path, and returns what takes its place."""
    path, _, name = path.rpartition(".")
    owner = resolve_name(f"agentflow.engine.{path}")
    setattr(owner, name, make(getattr(owner, name)))


def skip(path):
    swap(path, lambda real: lambda *arguments, **options: None)


@guard("nothing doubled", "order content", "freeze-cluster")
def fence():
    # On PostgreSQL it has two forms: a condition in the commit's SQL, and the same comparison made under a lock.
    swap("tree.plain_commit._OWN", lambda real: real.replace(" AND token = fence AND head_id = head", ""))
    swap("tree.transaction.owns", lambda real: lambda claimed, now: True)


@guard("each cluster works on", "order", "kill-idle-worker")
def idle_waiting():
    skip("worker.process._wait_without_the_lock")


@guard("money moves once", "payout", "kill-after-charge")
def steady_key():
    swap(
        "execution.context.StepContext.idempotency_key",
        lambda real: property(lambda ctx: f"{real.fget(ctx)}-{ctx.attempt}"),
    )


@guard("a visit is undone once", "booking", "kill-after-charge")
def doubt():
    skip("execution.attempt.Attempt._put_in_doubt")


@guard("a visit is undone once", "booking", "kill-in-undo")
def undo_transaction():
    swap("execution.undoing._Undo._atomically", lambda real: lambda undo: undo._outside_transaction())


@guard("the newest is undone first", "booking")
def undo_order():
    from agentflow.models.effect import Effect, holders_of

    def oldest(root):
        held = Effect.objects.filter(root=root.pk, status="held").order_by("id")
        return next((effect for effect in held if not holders_of(effect.key, root.pk).exists()), None)

    swap("tree.effects.take_next", lambda real: lambda root: oldest(root) or real(root))


@guard("an undo waits for its call", "booking")
def undo_patience():
    swap("tree.effects.setting", lambda real: lambda name: 0)


@guard("a message is taken once", "booking")
def taking():
    swap("waits.messages.take", lambda real: lambda *arguments: True)


@guard("a message is stored once", "booking")
def message_key():
    swap(
        "commands.sending.send",
        lambda real: lambda *arguments, **options: real(*arguments, **{**options, "idempotency_key": None}),
    )


@guard("no message is missed", "booking")
def early_messages():
    def blind_to_notes(real):
        return lambda run, among: None if run.node == "note" else real(run, among)

    swap("waits.messages.oldest_unread", blind_to_notes)


@guard("no rate is passed", "payout")
def rate_period():
    def halved(real):
        return lambda places: [(until - 0.5, line, holder) for until, line, holder in real(places)]

    swap("queue.places.Places.take_report", halved)


@guard("no concurrency is passed", "payout")
def place_renewal():
    skip("queue.places.renew")


@guard("lines count their places", "payout", "kill-after-charge")
def place_count():
    def careless(real):
        from agentflow.models.limits import Place

        def expire(line):
            Place.objects.filter(line=line.pk, until__lte=time.time(), is_call=False).delete()
            return real(line)

        return expire

    swap("queue.lines._expire", careless)


@guard("priority goes first", "payout")
def priority():
    swap("queue.turns.rank", lambda real: lambda priority, lane, graph: real(0, lane, graph))


@guard("lanes take turns", "payout")
def lanes():
    swap("queue.turns.rank", lambda real: lambda priority, lane, graph: real(priority, "", graph))


@guard("nothing starts early", "order")
def start_time():
    skip("tree.status.starts_later")


@guard("a tick starts one run", "order", "kill-in-tick")
def tick_transaction():
    from agentflow.engine import db

    def committing(real):
        def start(*arguments, **options):
            run = real(*arguments, **options)
            db.connection().connection.commit()
            return run

        return start

    swap("worker.scheduler.starting", lambda real: type("Starting", (), {"start": committing(real.start)}))


@guard("no tick is lost", "order")
def tick_order():
    swap("worker.scheduler.Rule.after", lambda real: lambda rule, unix: real(rule, unix + LEASE))


@guard("mail goes at least once", "booking", "kill-before-mail stop-mail")
def mail_retry():
    swap("worker.notices.CLAIMED_FOR", lambda real: 3600)


@guard("a repeated mail has one id", "booking", "kill-after-mail")
def mail_id():
    def anew(real):
        def compose(notice, pending, person):
            message = real(notice, pending, person)
            message.extra_headers["Message-ID"] = f"<{uuid.uuid4().hex}@example.com>"
            return message

        return compose

    swap("worker.mail.compose", anew)
