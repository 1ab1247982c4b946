"""What a host sees of the stored runs through the public interface. Released code and today's both run this."""

from dataclasses import fields, is_dataclass
from decimal import Decimal

from django.contrib.auth.models import User
from django.db.models import Model

from agentflow import reviews, runs
from agentflow.models import PendingResponse, Run, Tag

MEMBERS = {
    "Run": (
        "id graph thread fork_label status reason error state head next history pending parent children spent "
        "started_by"
    ),
    "Checkpoint": "id run parent kind node path next update state created_at duration",
    "PendingResponse": "id run key path kind status title values due_at decisions",
    "Decision": "by username decision changes comment created_at",
    "Tag": "graph thread version outcome error reason run checkpoint history",
    "Event": "seq kind node path attempt type data created_at",
}


def _plain(value):
    """JSON that still tells a typed value from its text."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, dict):
        return {key: _plain(one) for key, one in value.items()}
    if isinstance(value, list):
        return [_plain(one) for one in value]
    if is_dataclass(value):
        return {field.name: _plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Model):
        return f"{type(value).__name__} {value.pk}"
    return f"{type(value).__name__} {value.normalize() if isinstance(value, Decimal) else value}"


def _member(row, name):
    value = getattr(row, name)
    if name == "decisions":
        return [_members("Decision", one) for one in value.order_by("created_at")]
    if name in ("children", "pending"):
        return sorted(_plain(list(value.all())))
    return _plain(value() if name == "history" else value)


def _members(kind, row):
    return {name: _member(row, name) for name in MEMBERS[kind].split()}


def read(threads):
    """Each object on these threads, under a name that says what it is."""
    found = {}
    for run in Run.objects.filter(thread__in=threads).order_by("id"):
        found[f"{run.thread}: run {run.pk}"] = _members("Run", run)
        for checkpoint in run.history():
            found[f"{run.thread}: checkpoint {checkpoint.pk}"] = _members("Checkpoint", checkpoint)
        for event in [] if run.parent else runs.stream(run, follow=False):
            found[f"{run.thread}: event {event.seq} of {run.fork_label} {run.pk}"] = _members("Event", event)
    for pending in PendingResponse.objects.order_by("id"):
        found[f"{pending.run.thread}: question {pending.pk}"] = _members("PendingResponse", pending)
    for tag in Tag.objects.order_by("thread", "version"):
        found[f"{tag.thread}: tag {tag.version}"] = _members("Tag", tag)
    for user in User.objects.order_by("username"):
        found[f"inbox of {user.username}"] = _plain(list(reviews.waiting_for(user)))
    found["incomplete"] = sorted(_plain(list(runs.incomplete())))
    return found


def statuses(threads):
    top = Run.objects.filter(parent=None).order_by("created_at")
    return {thread: " ".join(top.filter(thread=thread).values_list("status", flat=True)) for thread in threads}
