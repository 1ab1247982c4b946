"""The queries about who may answer: what they find, and how PostgreSQL runs them."""

import random
from typing import NamedTuple
from uuid import UUID

import pytest
from django.contrib.auth import get_user_model
from django.db import connection
from django.test.utils import CaptureQueriesContext

from agentflow import Review, access, reviews, runs, upkeep
from agentflow.graph.registry import GRAPHS
from agentflow.models import audience
from agentflow.models.unanswerable import _without_jit, unanswerable
from tests.inbox.flows import asking, refunds
from tests.support.factories import UserFactory
from tests.support.matrix import rounds

pytestmark = pytest.mark.django_db
GROUPS = ["a", "b", "c"]


class Expected(NamedTuple):
    pk: UUID
    may_answer: set
    may_read: set
    is_done_with: set
    is_open: bool


def some(rng, among, most):
    return rng.sample(among, rng.randint(0, min(most, len(among))))


def play(rng, name, people, groups, holders):
    """Takes one question through a random life, keeping track in plain sets of who stands where."""

    def audience_of(to):
        return holders if to is None else {one for one in people if one in to or groups[one] & set(to)}

    to = rng.choice([None, some(rng, GROUPS, 2) + some(rng, people, 2)])
    is_strict, quorum, starter = rng.random() < 0.7, rng.randint(1, 4), rng.choice([None, *people])
    review = Review("Go?", assign=None if to is None else lambda: to, allow_starter=not is_strict, quorum=quorum)
    run, editors = runs.invoke(asking(review, name), by=starter), some(rng, people, 2)
    for editor in editors:
        runs.advance(runs.edit(run, {"reply": editor.username}, by=editor))
    pending, barred = run.pending.get(), {starter, *editors} if is_strict else set()
    asked = ever = audience_of(to)
    if rng.random() < 0.3:
        to = [rng.choice(GROUPS), *some(rng, people, 1)]
        reviews.reassign(pending, to, by=None)
        asked, ever = audience_of(to), ever | audience_of(to)
    deciders = some(rng, [one for one in people if one in asked - barred], quorum)
    for decider in deciders:
        reviews.answer(pending, by=decider)
    is_open, decided = len(deciders) < quorum, set(deciders)
    may_read = (ever - barred) | decided
    return Expected(pending.pk, asked - barred - decided if is_open else set(), may_read,
                    decided if is_open else may_read, is_open)  # fmt: skip


@pytest.mark.parametrize("seed", range(rounds(12)))
def test_every_query_agrees_with_plain_sets(seed):
    rng, groups, holders = random.Random(seed), {}, set()
    for _ in range(rng.randint(2, 12)):
        names, holds = some(rng, GROUPS, 3), rng.random() < 0.5
        person = UserFactory(groups=names, permissions=["answer_pendingresponse"] if holds else [])
        groups[person] = set(names)
        holders |= {person} if holds else set()
    people = list(groups)
    played = [play(rng, f"asks_{number}", people, groups, holders) for number in range(8)]
    left = set(some(rng, people, 3))
    get_user_model().objects.filter(pk__in=[one.pk for one in left]).update(is_active=False)

    def among_played(found):
        return {one.pk for one in found} & {one.pk for one in played}

    for person in set(people) - left:
        assert among_played(access.waiting(person)) == {one.pk for one in played if person in one.may_answer}
        assert among_played(access.own_responses(person)) == {one.pk for one in played if person in one.may_read}
        assert among_played(access.decided(person)) == {one.pk for one in played if person in one.is_done_with}
    still_open = [one for one in played if one.is_open]
    for one in still_open:
        assert set(audience.answerers(access.responses(None).get(pk=one.pk))) == one.may_answer - left
    assert [pk for pk, _title in unanswerable(None, 100)] == [one.pk for one in still_open if one.may_answer <= left]


@pytest.mark.parametrize("assign", ["team", None])
def test_an_audience_is_exhausted_by_its_starter_editors_and_approvers_and_saved_by_one_more(assign):
    def member():
        return UserFactory(groups=["team"], permissions=["answer_pendingresponse"])

    starter, *others = (member() for _ in range(5))
    run = runs.invoke(refunds(assign=assign, allow_starter=False, quorum=3), {"amount": 1}, by=starter)
    for editor in others[:2]:
        runs.advance(runs.edit(run, {"amount": editor.pk + 1}, by=editor))
    for approver in others[2:]:
        assert unanswerable(starter, 5) == []
        reviews.answer(run.pending.get(), by=approver)
    assert [pk for pk, _title in unanswerable(starter, 5)] == [run.pending.get().pk]
    member()
    assert unanswerable(starter, 5) == []


def test_a_change_under_a_quorum_leaves_the_question_with_the_permissions_holders():
    first, second = UserFactory.create_batch(2, permissions=["answer_pendingresponse"])
    run = runs.invoke(refunds(assign=None, quorum=2), {"amount": 1})
    reopened = reviews.answer(run.pending.get(), by=first, changes={"amount": 2})
    assert list(access.waiting(second)) == [reopened]


@pytest.mark.parametrize("assign", ["team", None])
def test_those_it_was_taken_from_may_read_it_after_a_change_but_not_answer(assign):
    former, heirs = UserFactory(groups=["team"], permissions=["answer_pendingresponse"]), UserFactory.create_batch(2)
    pending = runs.invoke(refunds(assign=assign, quorum=2), {"amount": 1}).pending.get()
    reopened = reviews.answer(reviews.reassign(pending, heirs, by=None), by=heirs[0], changes={"amount": 2})
    assert reopened in access.own_responses(former)
    assert not access.waiting(former)


def test_a_blocked_runs_question_is_unlisted_until_the_code_fits_even_if_it_is_reassigned():
    manager, heir = UserFactory(groups=["managers"]), UserFactory()
    pending = runs.invoke(refunds(), {"amount": 1}).pending.get()
    del GRAPHS["refund"]
    upkeep.sweep()
    assert not access.waiting(manager)
    reviews.reassign(pending, heir, by=None)
    assert not access.waiting(heir)
    refunds()
    upkeep.sweep()
    assert list(access.waiting(heir)) == [pending]


def test_a_question_that_is_asked_again_on_a_blocked_run_stays_unlisted():
    first, second = UserFactory.create_batch(2, groups=["managers"])
    pending = runs.invoke(refunds(quorum=2), {"amount": 1}).pending.get()
    del GRAPHS["refund"]
    upkeep.sweep()
    refunds(quorum=2)
    reopened = reviews.answer(pending, by=first, changes={"amount": 2})
    assert not access.waiting(second)
    upkeep.sweep()
    assert list(access.waiting(second)) == [reopened]


def test_whoever_edited_the_source_is_not_shown_a_forks_question():
    editor = UserFactory(groups=["managers"])
    run = runs.edit(runs.invoke(refunds(allow_starter=False), {"amount": 1}), {"amount": 2}, by=editor)
    assert runs.advance(runs.fork(run.head)).pending.get() not in access.own_responses(editor)


def test_visible_runs_narrows_the_decided_list_and_the_banner(settings):
    settings.AGENTFLOW = {"VISIBLE_RUNS": "tests.inbox.flows.own_runs"}
    starter, other = UserFactory.create_batch(2, groups=["managers"])
    settled = reviews.answer(runs.invoke(refunds(), {"amount": 1}, by=starter).pending.get(), by=None)
    stuck = runs.invoke(refunds("typo", assign="typo"), {"amount": 1}, by=starter).pending.get()
    assert (list(access.decided(starter)), unanswerable(starter, 5)) == ([settled], [(stuck.pk, stuck.title)])
    assert (list(access.decided(other)), unanswerable(other, 5)) == ([], [])


def test_a_user_manager_that_repeats_people_does_not_make_one_person_a_crowd(monkeypatch):
    starter = UserFactory(groups=GROUPS, permissions=["answer_pendingresponse"])
    monkeypatch.setattr(audience, "active_users", lambda: get_user_model().objects.filter(groups__name__in=GROUPS))
    for name, assign in (("grouped", "a"), ("unassigned", None)):
        runs.invoke(refunds(name, assign=assign, allow_starter=False), {"amount": 1}, by=starter)
    assert len(unanswerable(None, 5)) == 2


def test_the_query_that_visits_each_question_counts_nothing():
    UserFactory.create_batch(3, groups=["managers"])
    runs.invoke(refunds(), {"amount": 1})
    with CaptureQueriesContext(connection) as queries:
        unanswerable(None, 5)
    assert ["COUNT(" in query["sql"] for query in queries if "CASE" in query["sql"]] == [False]


@pytest.mark.postgres
def test_the_banners_query_leaves_the_hosts_transaction_and_its_jit_setting_alone():
    run = runs.invoke(refunds(assign="typo"), {"amount": 1})
    with connection.cursor() as cursor:
        cursor.execute("SET LOCAL jit = on")
        with _without_jit():
            assert cursor.execute("SHOW jit").fetchone() == ("off",)
        assert len(unanswerable(None, 5)) == 1
        assert cursor.execute("SHOW jit").fetchone() == ("on",)
    assert run.pending.count() == 1
