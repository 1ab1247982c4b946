"""Who may answer, and how many must."""

import pytest
from django.contrib.auth.models import AnonymousUser, Group, Permission
from django.db import connection
from django.test.utils import CaptureQueriesContext

from agentflow import AlreadyAnswered, Conflict, InvalidAnswer, NotAllowed, Review, reviews, runs
from agentflow.models import PendingResponse
from tests.support.factories import SuperuserFactory, UserFactory
from tests.support.kit import after, ask, chain, decide, fan, flow, fresh, node, paid, pay

pytestmark = pytest.mark.django_db


@pytest.fixture
def managers():
    return UserFactory.create_batch(3, groups=["managers"])


def gated(amount=6000, by=None, **options):
    review = Review("Pay {amount}?", **{"assign": "managers", "edit": ["amount"], **options})
    return runs.invoke(flow("first", node("pay", pay, approval=review)), {"amount": amount}, by=by)


def may_answer(user, run):
    """The inbox and the verb must agree."""
    pending = run.pending.get()
    listed = pending in reviews.waiting_for(user)
    with pytest.raises(InvalidAnswer if listed else NotAllowed):
        reviews.answer(pending, "no such decision", by=user)
    return listed


def test_by_default_the_permission_decides():
    run, grouped = gated(assign=None), UserFactory(groups=["clerks"])
    Group.objects.get(name="clerks").permissions.add(Permission.objects.get(codename="answer_pendingresponse"))
    for user in (UserFactory(permissions=["answer_pendingresponse"]), grouped, SuperuserFactory()):
        assert may_answer(user, run)
    others = UserFactory(is_staff=True, permissions=["view_run", "change_pendingresponse"])
    for user in (others, SuperuserFactory(is_active=False), AnonymousUser()):
        assert not may_answer(user, run)


def test_assignees_need_no_permission_and_superusers_are_not_exempt(managers):
    run = gated()
    assert may_answer(managers[0], run) and may_answer(UserFactory(groups=["managers"]), run)
    managers[1].groups.clear()
    inactive = UserFactory(groups=["managers"], is_active=False)
    for user in (managers[1], inactive, SuperuserFactory(), UserFactory(permissions=["answer_pendingresponse"])):
        assert not may_answer(user, run)


def test_assign_may_be_a_function_that_gives_users_or_groups(managers):
    clerk, group = UserFactory(), Group.objects.get(name="managers")
    for given, expected in [
        (clerk, [True, False]),
        (type(clerk).objects.filter(pk=clerk.pk), [True, False]),
        (group, [False, True]),
        ([clerk, group, managers[0]], [True, True]),
        ([], [False, False]),
        (None, [False, False]),
    ]:
        run = gated(assign=lambda given=given: given)
        assert [may_answer(user, run) for user in (clerk, managers[0])] == expected
        assert not may_answer(SuperuserFactory(), run)
    assert reviews.waiting_for(managers[0]).count() == 2


def test_assign_false_leaves_it_to_the_application():
    run = gated(assign=False)
    assert not may_answer(SuperuserFactory(), run)
    assert decide(run).status == "completed"


def test_waiting_for_is_one_query(managers, django_assert_num_queries):
    waiting = [gated().pending.get() for _ in range(3)]
    decide(gated())
    user = managers[0]
    user.get_all_permissions()  # the host's backends load these once for each request
    with django_assert_num_queries(1):
        assert list(reviews.waiting_for(user)) == waiting


def test_allow_starter_false_bars_whoever_started_edited_or_forked(managers):
    starter, editor, forker = managers
    run = gated(by=starter, allow_starter=False)
    assert [may_answer(user, run) for user in managers] == [False, True, True]
    run = runs.advance(runs.edit(run, {"amount": 1}, by=editor))
    assert [may_answer(user, run) for user in managers] == [False, False, True]
    fork = runs.advance(runs.fork(run.head, by=forker))
    assert [may_answer(user, fork) for user in managers] == [False, False, False]
    assert may_answer(forker, run)
    assert may_answer(starter, gated(by=starter))


def test_allow_starter_false_reaches_children_and_bars_an_update_on_resume(managers):
    graph = fan([node("sub", chain(ask(assign="managers", allow_starter=False)))])
    run = runs.invoke(graph, by=managers[0], pause_before=["split"])
    run = runs.advance(runs.resume(run, {"amount": 5}, by=managers[1]))
    assert [may_answer(user, run) for user in managers] == [False, False, True]


def test_a_quorum_needs_different_people(managers):
    run = decide(gated(quorum=2), by=managers[0])
    with pytest.raises(AlreadyAnswered):
        decide(run, by=managers[0])
    assert (fresh(run).status, paid()) == ("waiting", [])
    assert [reviews.waiting_for(user).count() for user in managers] == [0, 1, 1]
    assert (decide(run, by=managers[1]).status, paid()) == ("completed", [6000])
    assert [one.by for one in PendingResponse.objects.get().decisions.all()] == managers[:2]


def test_one_rejection_or_the_application_settles_a_quorum(managers):
    assert decide(decide(gated(quorum=3), by=managers[0]), "reject", by=managers[1]).status == "rejected"
    assert decide(gated(quorum=3)).status == "completed"


@pytest.mark.parametrize(("asked", "changed"), [(6000, 5000), (5000, 6000)])
def test_a_change_keeps_the_higher_quorum(managers, asked, changed):
    run = gated(asked, quorum=lambda amount: 2 if amount > 5000 else 1)
    first = run.pending.get()
    second = decide(run, by=managers[0], changes={"amount": changed}).pending.get()
    first.refresh_from_db()
    assert (first.status, first.values, paid()) == ("withdrawn", {"amount": asked}, [])
    assert (second.title, second.values) == (f"Pay {changed}?", {"amount": changed})
    with pytest.raises(AlreadyAnswered):
        reviews.answer(first, by=managers[1])
    assert (decide(run, by=managers[1]).status, paid()) == ("completed", [changed])


def test_a_change_discards_approvals_of_the_old_values(managers):
    run = decide(decide(gated(quorum=2), by=managers[0]), by=managers[1], changes={"amount": 9000})
    assert ([one.by for one in run.pending.get().decisions.all()], paid()) == ([managers[1]], [])
    run = decide(run, by=managers[0], changes={"amount": 6000})
    assert ([one.by for one in run.pending.get().decisions.all()], paid()) == ([managers[0]], [])
    assert (decide(run, by=managers[2]).status, paid()) == ("completed", [6000])


@pytest.mark.parametrize("same", ["6000", "6000.00"])
def test_repeating_the_shown_value_is_no_change(managers, same):
    run = decide(decide(gated(quorum=2), by=managers[0]), by=managers[1], changes={"amount": same})
    assert (run.status, paid()) == ("completed", [6000])


def test_a_rejection_discards_a_change_that_waited_for_its_quorum(managers):
    run = decide(decide(gated(quorum=2), by=managers[0], changes={"amount": 1}), "reject", by=managers[1])
    assert (run.status, run.state["amount"]) == ("rejected", 6000)


def test_an_edit_discards_approvals_so_far(managers):
    run = runs.advance(runs.edit(decide(gated(quorum=2), by=managers[0]), {"amount": 9000}))
    assert (decide(run, by=managers[1]).status, paid()) == ("waiting", [])


def test_a_fork_asks_afresh_of_everyone(managers):
    run = decide(gated(quorum=2), by=managers[0])
    fork = runs.advance(runs.fork(after(run, "first")))
    assert (fork.pending.get().decisions.count(), may_answer(managers[0], fork)) == (0, True)


def test_a_decision_outlives_its_user(managers):
    name = managers[0].username
    run = decide(gated(by=managers[0], quorum=2), by=managers[0], comment="Fine")
    managers[0].delete()
    made = run.pending.get().decisions.get()
    assert (made.by, made.username, made.comment, fresh(run).started_by) == (None, name, "Fine", None)
    assert decide(run, by=managers[1]).status == "completed"


def test_deleting_the_only_assignee_opens_it_to_nobody(managers):
    run = gated(assign=lambda: managers[0])
    managers[0].delete()
    assert not may_answer(SuperuserFactory(), run)
    reviews.reassign(run.pending.get(), [managers[1]], by=None)
    assert decide(run, by=managers[1]).status == "completed"


def test_a_group_without_a_name_is_not_mistaken_for_a_named_person_or_the_permission(managers):
    nameless = UserFactory(groups=[""])
    assert not may_answer(nameless, gated(assign=lambda: managers[0]))
    assert not may_answer(nameless, gated(assign=None))


def test_deleting_the_starter_leaves_the_question_to_the_others(managers):
    run = gated(by=managers[0], allow_starter=False)
    with CaptureQueriesContext(connection) as queries:
        managers[0].delete()
    updated = [query["sql"].split('"')[1] for query in queries if query["sql"].startswith("UPDATE")]
    assert updated.index("agentflow_run") < updated.index("agentflow_pendingresponse")  # the engine's lock order
    assert run.pending.get().started_by is None
    assert decide(run, by=managers[1]).status == "completed"


def test_reassign_hands_it_over_but_not_to_a_barred_starter(managers):
    clerk = UserFactory(groups=["clerks"])
    run = gated(by=managers[0], allow_starter=False)
    reviews.reassign(run.pending.get(), ["clerks", managers[0]], by=managers[0])
    assert [may_answer(user, run) for user in (clerk, *managers[:2])] == [True, False, False]


def test_a_reassignment_outlives_a_change_under_a_quorum(managers):
    clerks, run = UserFactory.create_batch(2), gated(quorum=2)
    reviews.reassign(run.pending.get(), clerks, by=None)
    decide(run, by=clerks[0], changes={"amount": 1})
    assert [may_answer(user, run) for user in (clerks[1], managers[0])] == [True, False]


def test_reassign_needs_somebody_and_an_open_question(managers):
    pending = gated().pending.get()
    for nobody in ([], None, [5], ""):
        with pytest.raises(InvalidAnswer):
            reviews.reassign(pending, nobody, by=None)
    reviews.answer(pending, by=managers[0])
    with pytest.raises(Conflict):
        reviews.reassign(pending, managers, by=None)


def test_a_user_who_edited_forked_or_cancelled_can_be_deleted(managers):
    run = runs.advance(runs.edit(gated(allow_starter=False), {"amount": 1}, by=managers[0]))
    runs.cancel(runs.fork(run.head, by=managers[0]), by=managers[0])
    managers[0].delete()
    connection.check_constraints()
    assert decide(run, by=managers[1]).status == "completed"
