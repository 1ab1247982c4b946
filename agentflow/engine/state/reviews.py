"""Turns a review into a question, by evaluating its functions."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from django.contrib.auth import get_user_model
from django.contrib.auth.models import Group

from agentflow.engine import db
from agentflow.engine.state import sealing
from agentflow.engine.state.visits import Visit
from agentflow.errors import InvalidGraph
from agentflow.graph import review as reviews
from agentflow.graph.annotations import append
from agentflow.graph.codec import loads
from agentflow.graph.functions import evaluate, render
from agentflow.graph.guest import Guest
from agentflow.graph.policies import count, seconds
from agentflow.graph.review import Review
from agentflow.graph.state import State
from agentflow.graph.terms import Terms
from agentflow.models import PendingResponse

_OVERRIDES = re.compile(r"[\u202a-\u202e\u2066-\u2069]")
People = dict[str, list[str]]
"""The keys of "users", the names of "groups" and, only if there are any, the addresses of "guests"."""


@dataclass
class Question:
    """A question that is ready to be stored. All of it is plain JSON, but for `terms`."""

    kind: str
    key: str
    title: str
    description: str = ""
    shown: dict[str, Any] = field(default_factory=dict)
    terms: Terms = field(default_factory=Terms)
    audience: str = "application"
    assignees: People = field(default_factory=dict)
    allow_starter: bool = True
    deadline: float | None = None
    remind: list[float] = field(default_factory=list)
    delegate: bool = False
    bulk: bool = False

    def stored(self) -> dict[str, Any]:
        """A worker of format 1 can read it back, unless it uses what that format lacks."""
        newer = ("remind", "delegate", "bulk")
        parts = {**vars(self), "terms": vars(self.terms)}  # `asdict` would rebuild values without their details
        return {name: value for name, value in parts.items() if value or name not in newer}


def compose(visit: Visit, review: Review, key: str, role: str, state: State | None = None) -> Question:
    """Evaluates a review's functions. It takes no lock, and writes nothing."""
    plan, state = visit.plan, state or visit.frame.state
    view = visit.view(state)
    named = plan.keys_named(plan.node(visit.run.node)) if role == "gate" else []
    shown = {
        name: state.values.get(name, [])
        for name in (*review.show, *review.edit, *named)
        if name in state.values or plan.codec.keys[name].reducer is append
    }
    labels = evaluate(review.labels, view) or {}
    escalations = list(reviews.escalations(review))
    terms = Terms(
        role=role,
        labels={name: _readable(render(labels.get(name, ""), view), 200) for name in reviews.decisions(review)},
        routes=plan.routes(review),
        edit=list(review.edit),
        guards=plan.stored_keys({*reviews.keys_read(review), *named}),
        into=review.into,
        quorum=count(evaluate(review.quorum, view), "The review's quorum"),
        escalations=[{**assignees(evaluate(one.to, view)), "deadline": _wait(one.deadline)} for one in escalations],
        on_deadline=str(escalations[-1].then if escalations else review.on_deadline),
    )
    assign = evaluate(review.assign, view)
    return Question(
        kind="budget" if role == "budget" else "review",
        key=key,
        title=_readable(render(review.title, view), 1000),
        description=_readable(render(review.description, view), 100_000),
        shown=sealing.values(visit.run, plan, shown),
        terms=terms,
        audience=audience(review, assign),
        assignees=assignees(assign),
        allow_starter=review.allow_starter,
        deadline=_wait(review.deadline),
        remind=sorted({seconds(after, "remind") for after in review.remind}),
        delegate=review.delegate,
        bulk=review.bulk,
    )


def audience(review: Review, assign: Any) -> str:
    """A function that finds nobody gives a question that nobody can answer, never one that anybody can."""
    return "permission" if review.assign is None else "application" if assign is False else "assigned"


def _readable(text: str, limit: int) -> str:
    """Without directional overrides, with which a payee's name could make $9001 read as $1009."""
    return _OVERRIDES.sub("", db.clean(text, limit))


def _wait(duration: Any) -> float | None:
    return None if duration is None else seconds(duration, "deadline")


def assignees(given: Any) -> People:
    """From one user, guest, group or group's name, or any number of them."""
    found: People = {"users": [], "groups": []}
    for one in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if isinstance(one, get_user_model()):
            found["users"].append(str(one.pk))
        elif isinstance(one, Guest):
            found.setdefault("guests", []).append(one.email)
        elif isinstance(one, Group | str):
            name = one.name if isinstance(one, Group) else one.strip()
            found["groups"] += [db.clean(name, 150)] if name else []
        elif one is not None and one is not False:
            raise InvalidGraph(
                f"A review is assigned to guests, users, groups or group names, not to {type(one).__name__}."
            )
    return found


def put_to(pending: PendingResponse) -> People:
    """Who has the question now."""
    rows = list(pending.assignees.filter(current=True).order_by("pk"))
    found = {
        "users": [str(row.user_id) for row in rows if row.user_id is not None],
        "groups": [row.group for row in rows if row.group],
        "guests": [row.guest for row in rows if row.guest],
    }
    return {kind: names for kind, names in found.items() if names or kind != "guests"}


def keeps_people_apart(pending: PendingResponse) -> bool:
    """Whether it matters that its people are different ones. Nothing shows that of a guest, who is only an address."""
    review = pending._as_coded()
    return pending._terms.quorum > 1 or not pending.allow_starter or (review is not None and review.quorum != 1)


def known_guests(pending: PendingResponse) -> set[str]:
    """Those who have the question now, and those whom the review itself named."""
    return {*put_to(pending).get("guests", ()), *loads(pending.assigned or "{}").get("guests", ())}


def are_same(one: People, other: People) -> bool:
    return all(set(one.get(kind, ())) == set(other.get(kind, ())) for kind in ("users", "groups", "guests"))


def includes(to: People, user: Any) -> bool:
    if isinstance(user, Guest):
        return user.email in to.get("guests", ())
    in_group = hasattr(user, "groups") and user.groups.filter(name__in=to["groups"]).exists()
    return in_group or str(user.pk) in to["users"]
