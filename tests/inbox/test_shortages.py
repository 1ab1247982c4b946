"""Each way in which a review can end up with too few people, and who is told at that moment."""

from datetime import timedelta

import pytest

from agentflow import Escalate, Guest, Review, reviews, runs, testing
from tests.admin.flows import RUNS
from tests.admin.test_travel import fork_url, preview
from tests.api.helpers import EVERY_PERMISSION, Api
from tests.inbox.flows import refunds
from tests.inbox.reading import Page, read, typed
from tests.inbox.test_review import question, url
from tests.support.factories import StaffFactory, UserFactory
from tests.support.kit import ask, each, events, fan, flow, node

OLGA = "olga@example.com"
DAY = timedelta(days=1)


def hide_from_managers(user, queryset):
    return queryset.none() if user.groups.filter(name="managers").exists() else queryset


def broken(user, queryset):
    raise LookupError


@pytest.fixture(autouse=True)
def operator(db, settings):
    settings.AGENTFLOW = {"BASE_URL": "https://shop.example"}
    return StaffFactory(username="olga", permissions=["view_run", "fork_run", "change_pendingresponse"])


@pytest.fixture
def told(client, operator, mailoutbox):
    """Asserts that operators were told of a shortage, by mail, in the log, in a banner and on the review."""

    def check(pending, shortage, sentence, *, by_mail=True):
        testing.drain()
        logged = [event.data for event in events(pending.root, "waiting") if event.data["pending"] == str(pending.pk)]
        assert logged[-1]["shortage"] == shortage
        mails = [mail for mail in mailoutbox if mail.to == [OLGA]]
        assert [mail.subject for mail in mails] == [f"Too few people can answer: {pending.title}"] * by_mail
        assert all(sentence in mail.body and f"{url(pending)}reassign/" in mail.body for mail in mails)
        client.force_login(operator)
        page = f"/admin/agentflow/pendingresponse/{pending.pk}/change/"
        assert read(client, RUNS).links().count(page) == 1
        assert sentence in read(client, page).text("af-shortage")

    return check


@pytest.mark.parametrize("assign", ["no such group", list, None], ids=["group", "function", "permission"])
def test_a_question_is_asked_of_nobody(told, assign, caplog):
    told(question(assign=assign), "nobody", "Nobody can answer this.")
    assert "has too few people" in caplog.text


def test_its_only_approver_started_it(told, manager):
    told(runs.invoke(refunds(allow_starter=False), {"amount": 1}, by=manager).pending.get(), "nobody", "Nobody can")


def test_it_is_escalated_to_nobody(told, manager, mailoutbox):
    pending = question(deadline=DAY, on_deadline=Escalate("directors"))
    assert [mail.to for mail in mailoutbox] == [[manager.email]]
    testing.drain(advance=DAY)
    told(pending, "nobody", "Nobody can answer this.")


def test_its_quorum_is_larger_than_its_audience(told, client, manager, mailoutbox):
    pending = question(quorum=2)
    assert "needs more approvals" in read(client, url(pending)).text("af-shortage")
    assert "needs more approvals" in next(mail.body for mail in mailoutbox if mail.to == [manager.email])
    told(pending, "too_few", "needs more approvals")
    UserFactory(groups=["managers"])
    assert not read(client, RUNS).has("af-short")


def test_its_guest_cannot_be_mailed(told, settings):
    settings.AGENTFLOW = {}
    told(question(assign=Guest("sue@supplier.example")), "no_link", "not set up to mail guests", by_mail=False)


def test_its_run_is_hidden_from_its_assignees(told, manager, settings):
    settings.AGENTFLOW |= {"VISIBLE_RUNS": f"{__name__}.hide_from_managers"}
    told(question(), "nobody", "cannot see the run")


@pytest.mark.parametrize(
    ("options", "shortage", "sentence"),
    [
        ({"quorum": lambda amount: 2 if amount > 1000 else 1}, "too_few", "can answer this"),
        ({"assign": lambda amount: "cfo" if amount > 1000 else "managers"}, "nobody", "Nobody can answer this."),
    ],
    ids=["more approvals", "other people"],
)
def test_whoever_changes_it_so_that_nobody_is_left_is_warned(told, client, manager, options, shortage, sentence):
    pending = question(**options)
    sent = typed(read(client, url(pending)), {"amount": "5000"}, decision="approve")
    assert "Nobody can answer this." in Page(client.post(url(pending), sent, follow=True)).text("main")
    told(pending.run.pending.get(), shortage, sentence)


def test_a_change_by_the_only_other_approver_goes_back_to_the_first(manager, colleague, mailoutbox):
    pending = question(quorum=2)
    reviews.answer(pending, by=manager)
    again = reviews.answer(pending, by=colleague, changes={"amount": 5})
    testing.drain()
    assert list(reviews.waiting_for(manager)) == [again]
    assert [OLGA] not in [mail.to for mail in mailoutbox]


def test_an_edit_in_one_branch_bars_the_only_approver_of_another(told, manager, operator):
    strict, other = ask("strict", assign="managers", allow_starter=False), ask("other", assign=False)
    run = runs.invoke(fan([strict], [other]))
    runs.edit(run.pending.get(key="other").run, {"amount": 1}, by=manager)
    told(run.pending.get(key="strict"), "nobody", "Nobody can answer this.")


def test_a_reminder_finds_that_its_people_have_left(manager, mailoutbox):
    question(remind=[DAY])
    manager.groups.clear()
    testing.drain(advance=DAY)
    assert [mail.to for mail in mailoutbox] == [[manager.email], [OLGA]]


@pytest.mark.parametrize("page", ["fork", "edit"])
@pytest.mark.parametrize(("others", "quorum", "is_short"), [(0, 1, True), (1, 1, False), (1, 2, True), (2, 2, False)])
def test_a_preview_says_that_it_bars_me_and_whether_enough_are_left(client, operator, page, others, quorum, is_short):
    approvers = [operator, *UserFactory.create_batch(others)]
    pending = question(assign=lambda: approvers, allow_starter=False, quorum=quorum)
    if quorum > 1:
        reviews.answer(pending, by=approvers[1])  # it counts no longer, so they can give it again
    client.force_login(operator)
    address = fork_url(pending.run, pending.run.head) if page == "fork" else f"{RUNS}{pending.run_id}/edit/"
    note = preview(client, address).text("af-barred")
    assert "you may not answer: pay" in note
    assert ("Too few others could answer" in note) == is_short


def test_a_preview_names_a_strict_review_that_was_never_asked_and_no_other(client, operator):
    run = runs.invoke(flow(ask("first"), ask("second", allow_starter=False)))
    client.force_login(operator)
    assert preview(client, fork_url(run, run.head)).text("af-barred").endswith("you may not answer: second")


def test_with_enough_people_or_for_the_application_no_operator_is_troubled(client, manager, operator, mailoutbox):
    for pending in (question(), question(name="coded", assign=False)):
        assert "shortage" not in events(pending.root, "waiting")[0].data
    assert [mail.to for mail in mailoutbox] == [[manager.email]]


def test_the_right_to_reassign_is_no_right_to_read_the_title(mailoutbox):
    UserFactory(username="hana", permissions=["change_pendingresponse"])
    question()
    assert {mail.to[0]: "$750" in mail.subject + mail.body for mail in mailoutbox} == {
        OLGA: True,
        "hana@example.com": False,
    }


def test_an_error_in_the_hosts_scope_harms_no_run(manager, settings):
    settings.AGENTFLOW = {"VISIBLE_RUNS": f"{__name__}.broken"}
    assert question().run.status == "waiting"


def test_an_edit_counts_the_people_of_a_wide_map_once(manager, colleague, django_assert_max_num_queries):
    strict = node("pay", approval=Review("OK?", assign="managers", allow_starter=False))
    run = runs.invoke(each(strict), {"items": list(range(20))})
    child = run.pending.first().run
    with django_assert_max_num_queries(30):
        runs.edit(child, {"n": 1}, by=manager)


def reassign(client, operator, pending, to):
    client.force_login(operator)
    client.post(f"{url(pending)}reassign/", typed(read(client, f"{url(pending)}reassign/"), people=to.username))
    client.force_login(to)


def test_a_half_approved_payment_that_its_new_holder_changes_goes_back_to_people_who_can(client, operator, manager):
    pending, director = question(quorum=2), StaffFactory()
    reviews.answer(pending, by=manager)
    reassign(client, operator, pending, director)
    sent = typed(read(client, url(pending)), {"amount": "500"}, decision="approve")
    assert "can answer" not in Page(client.post(url(pending), sent, follow=True)).text("main")
    client.force_login(manager)
    assert url(pending.run.pending.get()) in read(client, "/agentflow/inbox/").links()


def test_a_reassigned_draft_comes_back_to_its_new_holder(client, operator, manager):
    run, editor = runs.invoke(flow("draft", ask(assign="managers", routes={"revise": "draft"}))), StaffFactory()
    first = run.pending.get()
    reassign(client, operator, first, editor)
    client.post(url(first), typed(read(client, url(first)), decision="revise", comment="Shorter"))
    testing.drain()
    assert url(run.pending.exclude(pk=first.pk).get()) in read(client, "/agentflow/inbox/").links()
    assert not reviews.waiting_for(manager)


@pytest.mark.parametrize("verb", ["fork", "edit"])
@pytest.mark.parametrize(("others", "short"), [(0, ["pay"]), (1, [])])
def test_an_edit_or_a_fork_over_http_names_the_reviews_that_it_leaves_short(verb, others, short):
    api = Api(UserFactory(permissions=EVERY_PERMISSION))
    approvers = [api.user, *UserFactory.create_batch(others)]
    run = question(assign=lambda: approvers, allow_starter=False).run
    path, status = (f"checkpoints/{run.head_id}/fork/", 201) if verb == "fork" else (f"runs/{run.pk}/edit/", 200)
    assert api.post(path, {"changes": {"amount": 5}}, status)["short_of_people"] == short


@pytest.mark.parametrize(("amount", "shortage"), [(5000, "nobody"), (5, "")])
def test_a_change_over_http_says_whether_anyone_is_left(manager, amount, shortage):
    pending = question(assign=lambda amount: "cfo" if amount > 1000 else "managers")
    sent = {"decision": "approve", "changes": {"amount": amount}}
    assert Api(manager).post(f"pending/{pending.pk}/answer/", sent)["shortage"] == shortage
