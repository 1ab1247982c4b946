"""Makes an edit or a fork, and says what it will lead to. The caller rolls it back, unless that was confirmed."""

from dataclasses import dataclass, field
from typing import Any

from django.utils.crypto import salted_hmac

from agentflow import runs
from agentflow.graph.codec import dumps, loads
from agentflow.graph.nodes import END
from agentflow.graph.plan import Plan
from agentflow.inbox import undoing
from agentflow.models import Checkpoint, Run, masking, shortage
from agentflow.models.event import Event
from agentflow.models.family import Repeat, family_of
from agentflow.models.once_result import OnceResult
from agentflow.models.run import ENDED, ENTER, JOIN, RETURN, UNDO, UNFINISHED


@dataclass
class Preview:
    before: dict[str, Any]
    after: dict[str, Any]
    next_steps: list[str]
    repeats: list[Repeat]
    is_forked: bool
    barred: list[str]
    """The reviews, open or ahead, that whoever does this may then not answer."""
    short: list[str]
    """Those of them that this leaves with too few people, going by whom they were last put to."""
    going_on: list[str] = field(default_factory=list)
    """The labels of the family's other runs that may still take steps."""
    cancels: bool = False
    fork_label: str = ""
    undoes: list[undoing.Step] = field(default_factory=list)
    """What cancelling the source undoes."""
    kept: str = ""
    """The attempted step, if it keeps its idempotency key."""
    skipped: list[str] = field(default_factory=list)

    @property
    def seal(self) -> str:
        # No two encryptions are alike, and a plain hash of a secret would confirm a guess.
        told = dumps({**vars(self), "before": masking.opened(self.before), "after": masking.opened(self.after)})
        return salted_hmac("agentflow.preview", told, algorithm="sha256").hexdigest()


def attempted_step(run: Run, plan: Plan) -> str:
    """The path of the step whose visit is under way, if it has failed an attempt or saved a result."""
    node = plan.nodes.get(run.node) if run.phase == ENTER and run.status not in ENDED else None
    if node is None or node.kind != "step":
        return ""
    saved = OnceResult.objects.filter(run=run.pk, visit=run.visit)
    return run._path(run.node) if run.attempt or run._memo.once or saved.exists() else ""


def goes_on(root: Run) -> bool:
    return root.status in UNFINISHED and not root.released and root.phase != UNDO


def edit(
    run: Run, changes: dict[str, Any], user: Any, attempted: str, goto: str, *, afresh: bool
) -> tuple[Run, Preview]:
    edited = runs.edit(run, changes, goto=goto or None, by=user, keep_key=not afresh)
    kept = attempted if edited.visit == run.visit else ""  # a goto or a route may have led elsewhere
    head = edited.checkpoints.select_related("parent").get(pk=str(edited.head_id))
    next_steps = [] if edited.status in ENDED else [edited._path(name) for name in head.next or [END]]
    before = head.parent._plain_state() if head.parent else {}
    skipped = Event.objects.filter(root=run.root_id, kind="edited").latest("seq").data.get("skipped", [])
    return edited, Preview(before, head._plain_state(), next_steps, **_ahead(edited, kept), kept=kept, skipped=skipped)


def fork(source: Run, point: Checkpoint, changes: dict[str, Any], user: Any, *, cancel: bool) -> tuple[Run, Preview]:
    forked, undoes = runs.fork(point, changes, by=user), []
    if cancel:
        undoes = undoing.steps(source)  # only now, so that it leaves out what the fork builds on
        runs.cancel(source, by=user)
    ends = Run.objects.filter(root=forked.pk, status__in=UNFINISHED).exclude(phase__in=(JOIN, RETURN))
    next_steps = {
        "/".join(filter(None, (scope, name)))
        for scope, following in ends.values_list("scope", "head__following").distinct()
        for name in loads(following) or [END]
    }
    copy = Checkpoint.objects.filter(root=forked.pk, parent=point.pk).values("run")
    after = Checkpoint.objects.filter(run__in=copy).latest("pk")._plain_state()
    own: dict[str, Any] = {"cancels": cancel, "fork_label": forked.fork_label, "undoes": undoes}
    return forked, Preview(point._plain_state(), after, sorted(next_steps), **_ahead(forked), **own)


def _ahead(run: Run, kept: str = "") -> dict[str, Any]:
    family = family_of(run.root)
    others = Run.objects.filter(pk__in=family.roots).exclude(pk=run.root_id).order_by("pk")
    barred, short = shortage.after_editing(run, family)
    return {
        "repeats": family.repeats(run.pk, resumes=kept),
        "is_forked": len(family.roots) > 1,
        "barred": barred,
        "short": short,
        "going_on": [other.fork_label for other in others if goes_on(other)],
    }
