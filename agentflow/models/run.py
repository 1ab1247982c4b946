import hashlib
from decimal import Decimal
from functools import lru_cache
from typing import TYPE_CHECKING, Any
from uuid import UUID

from django.conf import settings
from django.db import models
from django.db.models import Q
from django.db.models.functions import Length
from django.utils.translation import gettext_lazy as _

from agentflow.graph.nodes import END
from agentflow.models.base import LINK, new_id
from agentflow.models.deletion import Deleted, RunManager
from agentflow.models.notes import Memo, Options
from agentflow.models.pending import PendingResponse
from agentflow.models.planner import UNRELEASED

if TYPE_CHECKING:
    from agentflow.models.checkpoint import Checkpoint

MOVING = ("queued", "running")
ENDED = ("completed", "rejected", "cancelled")
UNFINISHED = ("queued", "running", "waiting", "blocked", "failed")

# Phases: what a run does next about its `node`.
BEGIN = "begin"  # write the input checkpoint, when its turn on the thread comes
ENTER = "enter"  # visit the node
LEAVE = "leave"  # choose the way out of it
SPLIT = "split"  # start the branches that follow it
JOIN = "join"  # merge those branches
RETURN = "return"  # merge the subgraph that it is
UNDO = "undo"  # reverse a visit to it, anywhere in the tree

PLAIN_RANK = 101 << 54 | 2
"""Priority 0 and no lane, for the rows of format 1."""

NEEDS_FORMAT_2 = 1 << 30
"""A bit of `Run.version`, for a visit that has `once` rows or must not start yet, and for a run with undos or limits.

A worker of format 1 would repeat the calls, start early, undo nothing or pass the limit. It takes the run for one of a
later version instead, and leaves it blocked for a newer worker.
"""

HAS_SECRETS = 1 << 29
"""Another such bit. A worker of format 1 could take ciphertext for a value, and would store the next in the open."""

_read_options = lru_cache(maxsize=256)(Options.loads)  # each step reads them several times, and none changes them


class Run(models.Model):
    """One strictly sequential walk through a graph. A branch, a map item and a subgraph are each a child run."""

    class Status(models.TextChoices):
        QUEUED = "queued", _("Queued")
        RUNNING = "running", _("Running")
        WAITING = "waiting", _("Waiting")
        BLOCKED = "blocked", _("Blocked")
        FAILED = "failed", _("Failed")
        COMPLETED = "completed", _("Completed")
        REJECTED = "rejected", _("Rejected")
        CANCELLED = "cancelled", _("Cancelled")

    class Wait(models.TextChoices):
        QUESTION = "question"  # a review or a pause, by its id
        SLEEP = "sleep"
        MESSAGE = "message"  # by its slot
        BUDGET = "budget"  # the answer to another branch's question
        CHILDREN = "children"
        LIMIT = "limit"  # by its line. The run is `queued`, and not due.

    id = models.UUIDField(primary_key=True, default=new_id, editable=False)
    graph = models.CharField(_("workflow"), max_length=100)
    thread = models.CharField(_("thread"), max_length=200)
    fork_label = models.CharField(_("fork"), max_length=10, default="a")
    status = models.CharField(_("status"), max_length=10, choices=Status, default="queued")
    reason = models.TextField(_("reason"), default="")
    error = models.TextField(_("error"), default="")
    head = models.ForeignKey("agentflow.Checkpoint", null=True, related_name="+", db_index=False, **LINK)
    parent = models.ForeignKey("self", null=True, related_name="children", db_index=False, **LINK)
    spent = models.DecimalField(_("spent"), max_digits=25, decimal_places=10, default=Decimal(0))
    started_by = models.ForeignKey(
        settings.AUTH_USER_MODEL, models.SET_NULL, null=True, related_name="+", verbose_name=_("started by")
    )
    priority = models.SmallIntegerField(_("priority"), default=0, db_default=0)
    lane = models.CharField(_("lane"), max_length=100, default="", db_default="")
    erased_at = models.DateTimeField(_("erased"), null=True)
    erased_by = models.TextField(_("erased by"), default="", db_default="")  # a username, or empty for the application

    # All the fields below are the engine's own, and may change in any release.
    about = models.TextField(_("about"), default="", db_default="")  # its first subjects' names, as at its start
    created_at = models.DateTimeField(_("started"))
    ended_at = models.DateTimeField(_("ended"), null=True)
    traceback = models.TextField(default="")
    released = models.BooleanField(default=False)
    budget = models.DecimalField(_("budget"), max_digits=25, decimal_places=10, null=True)
    options = models.TextField(default="{}")  # Options
    ancestor = models.ForeignKey("self", null=True, related_name="+", db_index=False, **LINK)  # forked or remembered
    seq = models.BigIntegerField(default=0)  # the tree's last event
    unread = models.IntegerField(default=0, db_default=0)  # the tree's messages

    # The code that it last ran under. `graph` always names the top-level graph, and `scope` the subgraph within it.
    scope = models.TextField(default="")
    version = models.IntegerField(default=1)
    structure = models.ForeignKey("agentflow.Structure", related_name="+", db_index=False, **LINK)

    # Its place in the tree. A top-level run is its own root.
    root = models.ForeignKey("self", related_name="tree", **LINK)
    role = models.CharField(max_length=10, default="")  # "parallel", "map" or "subgraph"
    split = models.CharField(max_length=100, default="")  # the parent's node that started it
    join = models.CharField(max_length=100, default="")  # where a branch was to end, when it started
    origin = models.ForeignKey("agentflow.Checkpoint", null=True, related_name="+", db_index=False, **LINK)
    batch = models.IntegerField(default=0)  # the parent's visit that started it
    position = models.IntegerField(default=0)
    depth = models.IntegerField(default=0)
    width = models.IntegerField(null=True)  # the limit of the map that it belongs to
    held_by = models.ForeignKey("self", null=True, related_name="+", db_index=False, **LINK)  # whose limit it waits on
    moving = models.IntegerField(default=0)  # its children that can move

    # The present visit.
    phase = models.CharField(max_length=10, default=BEGIN)
    node = models.CharField(max_length=100, default="")
    visit = models.IntegerField(default=0)
    steps = models.IntegerField(default=0)
    attempt = models.IntegerField(default=0)  # attempts that have failed or crashed
    crashes = models.IntegerField(default=0)
    memo = models.TextField(default="{}")  # Memo
    pausing = models.BooleanField(default=False)
    # What it waits for. A worker of format 1 neither sets nor clears these.
    wait = models.CharField(max_length=10, default="", db_default="")
    wait_key = models.CharField(max_length=64, default="", db_default="")
    in_line_since = models.FloatField(null=True)  # kept once it is called, until it is admitted

    # The row is the queue. `due` is a Unix time, so it is the same under any time zone setting.
    due = models.FloatField(null=True)  # when to claim it, or when its lease, sleep or deadline ends
    queue = models.CharField(max_length=100, default="")
    rank = models.BigIntegerField(default=PLAIN_RANK, db_default=PLAIN_RANK)  # see queue/turns
    turn = models.BigIntegerField(default=0, db_default=0)  # 0 while `due` is a timer or a lease
    leased = models.BooleanField(default=False)
    token = models.IntegerField(default=0)  # raised by each claim and each takeover, to fence out the last owner

    objects = RunManager["Run"]()

    class Meta:
        verbose_name = _("run")
        verbose_name_plural = _("runs")
        base_manager_name = "objects"
        default_permissions = ("add", "change", "delete", "view")
        permissions = (
            ("fork_run", "Can edit and fork run"),
            ("view_secrets", "Can view the secrets of runs"),
        )
        indexes = (
            models.Index(name="agentflow_run_due", fields=["queue", "due"], condition=Q(due__isnull=False)),
            models.Index(name="agentflow_run_turn", fields=["queue", "turn", "due"], condition=Q(due__isnull=False)),
            models.Index(
                name="agentflow_run_in_line",
                fields=["wait_key", "turn", "in_line_since"],
                condition=Q(wait="limit", due__isnull=True),
            ),
            models.Index(name="agentflow_run_due_in_tree", fields=["root", "due"], condition=Q(due__isnull=False)),
            models.Index(name="agentflow_run_status", fields=["status", "graph", "structure", "parent"]),
            # The lists' filters, in the lists' order.
            models.Index(name="agentflow_run_by_thread", fields=["thread", "id"], condition=Q(parent__isnull=True)),
            models.Index(name="agentflow_run_by_graph", fields=["graph", "id"], condition=Q(parent__isnull=True)),
            models.Index(name="agentflow_run_by_status", fields=["status", "id"], condition=Q(parent__isnull=True)),
            # A turn on a thread reads only the ends of these, however long the thread is.
            models.Index(
                name="agentflow_run_holders",
                fields=["thread", "graph", "position", "id"],
                condition=UNRELEASED & Q(parent__isnull=True, status__in=UNFINISHED),
            ),
            models.Index(
                name="agentflow_run_memory",
                fields=["thread", "graph", "status", "ended_at", "id"],
                condition=UNRELEASED & Q(parent__isnull=True, ended_at__isnull=False),
            ),
            models.Index(
                name="agentflow_run_sharers",
                # It covers its query, or SQLite would rather scan a table that one thread fills.
                fields=["thread", "graph", "started_by", "id", "status", "depth", "released"],
                # Top-level by `depth`, or the queries meant for the two above could take this one, and sort it.
                condition=UNRELEASED & Q(depth=0, status__in=(*UNFINISHED, "completed")),
            ),
            models.Index(
                "thread",
                "graph",
                Length("fork_label"),
                "fork_label",
                name="agentflow_run_forks",
                condition=Q(parent__isnull=True) & ~Q(fork_label="a"),
            ),
            models.Index(name="agentflow_run_newest", fields=["created_at"], condition=Q(parent__isnull=True)),
            models.Index(name="agentflow_run_children", fields=["parent", "status"], condition=Q(parent__isnull=False)),
            models.Index(name="agentflow_run_held", fields=["held_by", "position"], condition=Q(held_by__isnull=False)),
            models.Index(name="agentflow_run_failed", fields=["root"], condition=Q(status="failed")),
            models.Index(
                name="agentflow_run_listening", fields=["root", "wait_key", "id"], condition=Q(wait="message")
            ),
            models.Index(name="agentflow_run_ancestor", fields=["ancestor"], condition=Q(ancestor__isnull=False)),
        )

    def __str__(self) -> str:
        return f"{self.graph} {self.thread} ({self.fork_label})"

    def delete(self, using: Any = None, keep_parents: bool = False) -> Deleted:
        """Deletes a top-level run with all that belongs to it."""
        if self.pk is None:
            raise ValueError("This run has already been deleted.")
        deleted = Run.objects.filter(pk=self.pk).delete()
        self.pk = None
        return deleted

    @property
    def state(self) -> dict[str, Any]:
        """The state at the head."""
        return self.head.state if self.head else {}

    @property
    def next(self) -> list[str]:
        """The names of the nodes to run next."""
        if self.status in ENDED or self.phase == UNDO or self.head is None:
            return []
        if self.phase in (JOIN, RETURN):
            ahead = Run.objects.filter(pk__in=self._family(), status__in=UNFINISHED, phase=ENTER).exclude(node=END)
            if names := list(dict.fromkeys(ahead.order_by("position", "id").values_list("node", flat=True))):
                return names
        if self.phase in (ENTER, RETURN):
            return [] if self.node == END else [self.node]
        return self.head.next

    @property
    def pending(self) -> models.QuerySet[PendingResponse]:
        """The open responses, children's included."""
        found = PendingResponse.objects.filter(root_id=self.root_id, status="open").order_by("created_at", "id")
        return found.filter(run__in=self._family()) if self.parent_id else found

    def history(self) -> list["Checkpoint"]:
        """The checkpoints that lead to the head, oldest first, through fork points."""
        return self.head._history() if self.head else []

    @property
    def _version(self) -> int:
        return self.version & ~(NEEDS_FORMAT_2 | HAS_SECRETS)

    @property
    def _visit_key(self) -> str:
        return hashlib.sha256(f"{self.pk}:{self.visit}".encode()).hexdigest()[:32]

    @property
    def _memo(self) -> Memo:
        return Memo.loads(self.memo)

    @property
    def _options(self) -> Options:
        return _read_options(self.options)

    def _family(self) -> Any:
        """The ids of this run and its descendants, for an `in` filter."""
        tree = Run.objects.filter(root_id=self.root_id)
        if self.parent_id is None:
            return tree.values("pk")
        family: set[UUID] = {self.pk}
        for pk, parent in tree.filter(depth__gt=self.depth).order_by("depth").values_list("pk", "parent"):
            if parent in family:
                family.add(pk)
        return family

    def _path(self, node: str) -> str:
        return "/".join(filter(None, (self.scope, node)))
