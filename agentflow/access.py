"""What each user may see. Every page and route starts from these querysets."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal

from django.contrib.auth import get_user_model
from django.core.exceptions import ValidationError
from django.db import transaction
from django.db.models import Exists, OuterRef, QuerySet

from agentflow import reviews
from agentflow.conf import setting
from agentflow.engine.state.reviews import keeps_people_apart, known_guests
from agentflow.models import Checkpoint, PendingResponse, Run, Tag, audience, links
from agentflow.models.audience import in_scope
from agentflow.models.base import alias
from agentflow.models.message import Delivery, Message, addressees
from agentflow.models.planner import UNRELEASED, spelled_out
from agentflow.models.run import UNFINISHED
from agentflow.runs import send

_FEW = 1000
CHAT_PREFIX = "agentflow-chat:"


def may(user: Any, codename: str) -> bool:
    """Whether an active user holds one of our permissions, such as "view_run"."""
    return audience.has_perm(user, f"agentflow.{codename}")


def reads_secrets(user: Any, pending: PendingResponse | None = None) -> bool:
    """Whether the user sees secrets that are within their scope. A question's reviewers see those that it shows."""
    return may(user, "view_secrets") or (pending is not None and own_responses(user).filter(pk=pending.pk).exists())


def runs(user: Any) -> QuerySet[Run]:
    """The runs in this user's scope, children included. The caller checks the permission for what it does."""
    return Run.objects.filter(in_scope(user, "root"))


def checkpoints(user: Any) -> QuerySet[Checkpoint]:
    return Checkpoint.objects.filter(in_scope(user, "root"))


def tags(user: Any) -> QuerySet[Tag]:
    return Tag.objects.filter(in_scope(user, "run"))


def responses(user: Any) -> QuerySet[PendingResponse]:
    """Every response in this user's scope, whoever it is put to."""
    return PendingResponse.objects.filter(in_scope(user, "root"))


def own_responses(user: Any) -> QuerySet[PendingResponse]:
    """The responses that were ever put to this user, less those asked when the user was already barred."""
    if not audience.is_active(user):
        return PendingResponse.objects.none()
    return responses(user).filter(audience.decided_by(user) | audience.addressed_to(user, ever=True))


def decided(user: Any) -> QuerySet[PendingResponse]:
    """Those of `own_responses` that are settled, or that this user has approved."""
    if not audience.is_active(user):
        return PendingResponse.objects.none()
    return responses(user).filter(audience.done_with(user))


def few_responses(user: Any) -> set[Any] | None:
    """Ids that include all of `own_responses`, or None if there are too many to fetch.

    A list in order of time soon fills its page for a user with many, but would be read to its end for one with few.
    """
    found: set[Any] = set()
    for rows in audience.mentions(user):
        ids = rows.values_list("pending", flat=True)[:_FEW]
        found.update(ids)
        if len(ids) == _FEW:
            return None
    return found


def waiting(user: Any) -> QuerySet[PendingResponse]:
    """The responses that this user may answer now."""
    return reviews.waiting_for(user).filter(in_scope(user, "root"))


def taken(user: Any) -> QuerySet[PendingResponse]:
    """The responses that this user could answer, had someone else not claimed them."""
    return reviews._open_to(user, claimed=True).filter(in_scope(user, "root"))


def open_responses(user: Any) -> QuerySet[PendingResponse]:
    """Every open review in scope, for those who may reassign any of them."""
    if not may(user, "change_pendingresponse"):
        return PendingResponse.objects.none()
    # A range, since SQLite scans the table for an equality if its statistics show few distinct values.
    return responses(user).filter(status__range=("open", "open")).exclude(kind="interrupt")


def invitation(pk: Any, key: str) -> links.Invitation | None:
    """What the id and the key in a guest's link open. None if either was altered."""
    return links.invitation(pk, key)


def reassignable(user: Any) -> QuerySet[PendingResponse]:
    """The responses that this user may ask to reassign, and be told why not."""
    found = responses(user) if may(user, "change_pendingresponse") else own_responses(user)
    return found.exclude(kind="interrupt")


def may_reassign(user: Any, pending: PendingResponse) -> bool:
    if pending.status != "open" or pending.audience == "application":
        return False
    return may(user, "change_pendingresponse") or (pending.delegate and waiting(user).filter(pk=pending.pk).exists())


def may_name_guests(pending: PendingResponse) -> bool:
    """Whether there are any whom a person who reassigns the question may name."""
    return not keeps_people_apart(pending) or bool(known_guests(pending))


def reassign(user: Any, pending: PendingResponse, to: Any, *, assignment: str | None = None) -> PendingResponse:
    """`reviews.reassign`, for one of `reassignable`. What this user may do is decided on the locked row."""
    is_operator = may(user, "change_pendingresponse")
    return reviews._reassign(pending, to, user, assignment, "operator" if is_operator else "assignee")


def is_a_chats(thread: str | None) -> bool:
    """Only its own chat starts runs on such a thread. Anywhere else, a user could put words into another's history."""
    return (thread or "").strip().startswith(CHAT_PREFIX)


def neighbours(run: Run) -> QuerySet[Run]:
    """The other runs that hold this run's thread, or that it may remember."""
    others = Run.objects.filter(graph=run.graph, thread=run.thread, depth=0).exclude(pk=run.pk)
    return others.filter(UNRELEASED, status__in=spelled_out((*UNFINISHED, "completed")))


def bar_to_sharing(user: Any, sharing: QuerySet[Run]) -> Literal["permission", "scope"] | None:
    """What keeps a user from sharing a thread with these runs. Someone else's need `change_run`, and to be in scope."""
    starters = sharing.order_by("started_by_id").values_list("started_by_id")
    if {starters.first(), starters.last()} <= {None, (user.pk,)}:  # anyone else, or nobody, sorts to one end
        return None
    if not may(user, "change_run"):
        return "permission"
    return "scope" if any_hidden(user, sharing.exclude(started_by=user.pk)) else None


def any_hidden(user: Any, among: QuerySet[Run]) -> bool:
    return bool(setting("VISIBLE_RUNS")) and among.filter(~Exists(runs(user).filter(pk=OuterRef("pk")))).exists()


def send_in_scope(user: Any, graph: str, thread: str, name: str, value: Any, **options: Any) -> Run:
    """`runs.send`, for which a thread has no run if the message would reach one that is hidden from the user."""

    def check(reached: list[Run]) -> None:
        if not reached or any_hidden(user, Run.objects.filter(pk__in=[one.pk for one in reached])):
            raise Run.DoesNotExist

    check(addressees(graph, thread))  # first, since the verb's refusals describe the run
    with transaction.atomic(using=alias()):
        run = send(graph, thread, name, value, by=user, **options)
        check([run, *addressees(graph, thread)])  # again, now that the verb holds the thread's lock
    return run


def unread(run: Run, most: int) -> list[Message]:
    """The oldest messages that a top-level run has not taken. Whoever may read the run may read them."""
    if not run.unread:
        return []
    waiting = Delivery.objects.filter(root=run.pk, checkpoint=None).order_by("message_id")
    return list(Message.objects.filter(pk__in=waiting.values("message_id")[:most]).order_by("pk"))


def active_users(usernames: Iterable[str]) -> dict[str, Any]:
    """The active users among these, by username."""
    model: Any = get_user_model()
    field, possible = model._meta.get_field(model.USERNAME_FIELD), []
    for name in usernames:
        with suppress(ValidationError):  # the host's usernames may be numbers or UUIDs
            possible.append(field.to_python(name))
    found = model._default_manager.filter(**{f"{field.name}__in": possible})
    return {str(user.get_username()): user for user in found if audience.is_active(user)}
