"""Who may answer which questions, as queries.

Each test starts from one question and looks up its few rows. As a join it could start from the user's rows instead,
which for a busy user or group are the whole history.
"""

import time
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

from django.contrib.auth import get_user_model
from django.db.models import BooleanField, Case, Exists, ExpressionWrapper, OuterRef, Q, QuerySet, Value, When
from django.db.models.functions import Lower, Trim
from django.utils.module_loading import import_string

from agentflow.conf import setting
from agentflow.graph.guest import Guest
from agentflow.models.assignee import Assignee
from agentflow.models.base import alias
from agentflow.models.decision import Decision
from agentflow.models.editor import Editor
from agentflow.models.pending import PendingResponse
from agentflow.models.planner import looked_up
from agentflow.models.run import Run

ANSWER, REASSIGN = "agentflow.answer_pendingresponse", "agentflow.change_pendingresponse"
_BATCH = 20


def is_active(user: Any) -> bool:
    """Whether it is an active user. A guest is not one."""
    return bool(getattr(user, "is_authenticated", False) and user.is_active)


def has_perm(user: Any, permission: str) -> bool:
    return is_active(user) and hasattr(user, "has_perm") and bool(user.has_perm(permission))


def in_scope(user: Any, root: str) -> Q:
    """The host's VISIBLE_RUNS, as a filter on the field `root`, which leads to a top-level run."""
    if not (path := setting("VISIBLE_RUNS")):
        return Q()
    narrowed = import_string(path)(user, Run.objects.filter(parent=None))
    return Q(**{f"{root}__in": narrowed.values("pk")})


def addressed_to(user: Any, *, ever: bool = False) -> Q:
    """Questions that are put to this active user or guest or, with `ever`, that once were."""
    named = Q(guest=user.email) if isinstance(user, Guest) else Q(user=user.pk)
    if hasattr(user, "groups"):
        named |= Q(group__in=user.groups.values("name").using(alias()))
    if has_perm(user, ANSWER):
        named |= Q(by_permission=True)
    # The CASE and the order leave the question's own index as the only way in.
    is_named = Case(When(named if ever else named & Q(current=True), then=True), default=False)
    assignees = Assignee.objects.filter(is_named, pending=OuterRef("pk")).order_by("-current")
    return looked_up(assignees) & not_barred(user, ever=ever)


def mentions(user: Any) -> list[QuerySet[Any]]:
    """The rows whose `pending` this active user decided or was asked. Each queryset has an index of its own."""
    # A range in order, since SQLite scans the table for an equality if its statistics show few distinct values.
    found: list[QuerySet[Any]] = [
        Decision.objects.filter(by__gte=user.pk, by__lte=user.pk).order_by("by_id"),
        Assignee.objects.filter(user__gte=user.pk, user__lte=user.pk).order_by("user_id"),
    ]
    if hasattr(user, "groups"):
        names = user.groups.using(alias()).values_list("name", flat=True)
        found += [Assignee.objects.filter(group__range=(name, name)).order_by("group") for name in names]
    if has_perm(user, ANSWER):
        found.append(Assignee.objects.filter(by_permission=True))
    return found


def not_barred(user: Any, *, ever: bool = False) -> Q:
    """Where a starter or an editor may not answer, neither may a guest with their address."""
    is_strict = ~Q(ExpressionWrapper(OuterRef("allow_starter"), BooleanField()))
    edited = Editor.objects.filter(is_strict, root=OuterRef("root"))
    if isinstance(user, Guest):
        started = Q(with_address(user.email, OuterRef("started_by")))
        edited = edited.filter(with_address(user.email, OuterRef("user")))
    else:
        started, edited = Q(started_by=user.pk), edited.filter(user=user.pk)
    if ever:
        edited = edited.filter(created_at__lte=OuterRef("created_at"))
    return ~(Q(allow_starter=False) & started) & Q(~Exists(edited))


def decided_by(user: Any) -> Q:
    return _with_decision(Q(is_guest=True, username=user.email) if isinstance(user, Guest) else Q(by=user.pk))


def has_answered(user: Any) -> Q:
    """Like `decided_by`, but a user and a guest with one address are one person.

    Use it only to refuse: anyone may be able to put another's address on their account.
    """
    same = Q(is_guest=True, username=address_of(user))
    return _with_decision(
        same | (with_address(user.email, OuterRef("by")) if isinstance(user, Guest) else Q(by=user.pk))
    )


def _with_decision(made: Q) -> Q:
    is_theirs = Case(When(made, then=True), default=False)  # leaves the question's own index as the only way in
    return looked_up(Decision.objects.filter(is_theirs, pending=OuterRef("pk")).order_by())


def claimed_by_another(user: Any) -> Q:
    claimed = Q(claim_ends__isnull=False, claim_ends__gt=time.time())
    return claimed if isinstance(user, Guest) else claimed & ~Q(claimant=user.pk)


def address_of(user: Any) -> str:
    """A user's or a guest's email address, spelt as a guest's is. Empty if they have none."""
    field = "email" if isinstance(user, Guest) else get_user_model().get_email_field_name()
    return str(getattr(user, field, "") or "").strip().lower()


def address_column() -> Lower | None:
    """Like `address_of`, in a query of users. None if their table has no address."""
    field = get_user_model().get_email_field_name()
    return Lower(Trim(field)) if users_have(field) else None


def with_address(address: Any, pk: Any) -> Q:
    """Whether the user with this key has this address."""
    if (column := address_column()) is None:
        return Q(pk__in=[])
    return Q(Exists(get_user_model()._base_manager.alias(_address=column).filter(pk=pk, _address=address)))


def done_with(user: Any) -> Q:
    """Questions that this active user has decided, or that were once put to them and are settled."""
    return decided_by(user) | (Q(status__in=("answered", "expired")) & addressed_to(user, ever=True))


def users_have(*names: str) -> bool:
    return set(names) <= {field.name for field in get_user_model()._meta.get_fields()}


def active_users() -> QuerySet[Any]:
    users: QuerySet[Any] = get_user_model()._default_manager.using(alias()).order_by()
    return users.filter(is_active=True) if users_have("is_active") else users


def permission_holders(permission: str = ANSWER) -> Q | None:
    """Users who hold it, as Django's own tables record that. None if they do not."""
    if not users_have("groups", "user_permissions", "is_superuser"):
        return None
    app, codename = permission.split(".")
    holds = Q(is_superuser=True)
    for path in ("user_permissions", "groups__permissions"):
        granted = {f"{path}__codename": codename, f"{path}__content_type__app_label": app}
        holds |= Q(pk__in=active_users().filter(**granted).values("pk"))
    return holds


def answerers(pending: PendingResponse, *, afresh: bool = False) -> QuerySet[Any]:
    """The active users who can still answer or, with `afresh`, who could if none had yet."""
    current = pending.assignees.filter(current=True)
    found = Q(pk__in=current.exclude(user=None).values("user"))
    if users_have("groups"):
        found |= Q(pk__in=active_users().filter(groups__name__in=current.values("group")).values("pk"))
    if pending.audience == "permission" and (holders := permission_holders()):
        found |= holders
    free = active_users().filter(found)
    if not afresh and pending._terms.quorum > 1:  # or else its first answer has closed it
        free = free.exclude(pk__in=pending.decisions.exclude(by=None).values("by"))
        if column := address_column():
            as_guest = pending.decisions.filter(is_guest=True, username=OuterRef("_address"))
            free = free.alias(_address=column).filter(~Exists(as_guest))
    if not pending.allow_starter:
        editors = Editor.objects.filter(root_id=pending.root_id).values("user")
        free = free.exclude(pk__in=editors).exclude(pk=pending.started_by_id)
    return free


def able_guests() -> QuerySet[Assignee]:
    """The rows of guests who can still answer their questions."""
    address, outer_address = OuterRef("guest"), OuterRef(OuterRef("guest"))
    theirs = Q(is_guest=True, username=address) | with_address(outer_address, OuterRef("by"))
    decided = Decision.objects.filter(theirs, pending=OuterRef("pending"))
    edited = Editor.objects.filter(with_address(outer_address, OuterRef("user")), root=OuterRef("pending__root"))
    not_theirs = ~with_address(address, OuterRef("pending__started_by")) & Q(~Exists(edited))
    guests = Assignee.objects.filter(current=True, guest__isnull=False)
    return guests.filter(~Exists(decided), Q(pending__allow_starter=True) | not_theirs)


def able(pending: PendingResponse, address: str = "") -> Iterator[Any]:
    """The guests, and then the users, who can see the question and still answer it. Or only those at one address."""
    guests, users = able_guests().filter(pending=pending), answerers(pending)
    if address and (column := address_column()):
        users = users.alias(_mailbox=column).filter(_mailbox=Lower(Value(address)))
    invited = [Guest(row.guest) for row in guests.order_by("pk") if row.guest]
    for one in chain(invited, _in_batches(users)):
        if (not address or address_of(one) == address.lower()) and (isinstance(one, Guest) or _sees(one, pending)):
            yield one


def operators(pending: PendingResponse) -> list[Any]:
    """The users who may reassign the question."""
    holders = permission_holders(REASSIGN)
    return [] if holders is None else [user for user in active_users().filter(holders) if _sees(user, pending)]


def _in_batches(users: QuerySet[Any]) -> Iterator[Any]:
    """A group may be the whole company, and most callers want only its first few."""
    batch = list(users.order_by("pk")[:_BATCH])
    yield from batch
    if len(batch) == _BATCH:
        yield from users.filter(pk__gt=batch[-1].pk).order_by("pk")


def headcount(pending: PendingResponse, most: int, *, afresh: bool = False) -> tuple[int, int]:
    """How many users are `able`, and how many guests beside them, counted no further than `most` in all."""
    seeing = (user for user in _in_batches(answerers(pending, afresh=afresh)) if _sees(user, pending))
    users = list(islice(seeing, most))
    if len(users) == most:
        return most, 0
    guests = set(able_guests().filter(pending=pending).values_list("guest", flat=True)) - set(map(address_of, users))
    return len(users), min(len(guests), most - len(users))


def count_able(pending: PendingResponse, most: int) -> int:
    return sum(headcount(pending, most))


def _sees(user: Any, pending: PendingResponse) -> bool:
    scope = in_scope(user, "root")
    return not scope or Run.objects.filter(scope, pk=pending.root_id).exists()
