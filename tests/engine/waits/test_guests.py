"""Reviewers who have no account."""

import json
from datetime import timedelta
from urllib.parse import parse_qs, urlsplit

import pytest
from django.urls import resolve

from agentflow import AlreadyAnswered, Budget, Escalate, Guest, InvalidState, NotAllowed, Review, access, reviews, runs
from agentflow.engine.state.forecast import stale_terms
from agentflow.models import audience
from agentflow.models.run import NEEDS_FORMAT_2
from agentflow.models.unanswerable import unanswerable
from agentflow.testing import drain
from tests.support.factories import UserFactory
from tests.support.kit import ask, decide, events, flow, fresh, node

pytestmark = pytest.mark.django_db
SUE, TOM = Guest("sue@supplier.example"), Guest("tom@supplier.example")
DAY = timedelta(days=1)


def asked(*people, by=None, **options):
    return runs.invoke(flow(ask(assign=lambda: people, into="answer", **options)), {"amount": 1}, by=by)


def parts(link):
    url = urlsplit(link)
    return resolve(url.path).kwargs["pk"], parse_qs(url.query)["key"][0]


def opened(link):
    return access.invitation(*parts(link))


@pytest.mark.parametrize(
    "typed",
    [" Sue@Supplier.Example\r\n", "\ufeffsue@supplier.example\u00a0", "Sue Li <sue@supplier.example>", f"mailto:{SUE}"],
)
def test_an_address_as_people_type_it(typed):
    assert Guest(typed) == SUE


@pytest.mark.parametrize(
    "bad",
    [
        *("", "sue", "sue@", None, 7, "a@b.example, c@d.example", "a@b.example <c@d.example>"),
        *("a@b.example\nBcc: c@d.example", '"a@b.example"@d.example', "=?utf-8?q?a=40b?=@d.example"),
        *("a@b\x00.example", "a@b\ud800.example", "a@\u202eb.example", "a" * 250 + "@b.example"),
    ],
    ids=ascii,
)
def test_what_is_not_one_address_is_refused(bad):
    with pytest.raises(InvalidState, match="is not an email address"):
        Guest(bad)


def test_a_bad_address_in_the_state_fails_the_run_plainly():
    run = runs.invoke(flow(ask(assign=lambda text: Guest(text))), {"text": "sue"})
    assert run.status == "failed" and "'sue' is not an email address" in run.error


def test_a_guest_decides_in_their_own_name_and_nobody_else_can():
    run = runs.invoke(flow(ask(assign=SUE, into="answer")))
    pending, namesake = run.pending.get(), UserFactory(username=SUE.email, email=SUE.email)
    for stranger in (TOM, namesake):
        assert not reviews.waiting_for(stranger)
        with pytest.raises(NotAllowed):
            reviews.answer(pending, by=stranger)
    assert list(reviews.waiting_for(SUE)) == [pending] and unanswerable(None, 1) == []

    assert decide(run, by=SUE).state["answer"].username == SUE.email
    assert list(pending.decisions.values_list("by", "username", "is_guest")) == [(None, SUE.email, True)]
    assert events(run, "answered")[0].data["by"] == SUE.email
    assert not access.own_responses(namesake)


def test_a_guest_can_do_nothing_but_answer():
    run = asked(SUE, delegate=True)
    pending = run.pending.get()
    for verb in (reviews.claim, reviews.unclaim, lambda pending, by: reviews.reassign(pending, TOM, by=by)):
        with pytest.raises(NotAllowed):
            verb(pending, by=SUE)
    with pytest.raises(NotAllowed):
        runs.cancel(run, by=SUE)


def test_a_link_opens_one_question_for_one_guest_until_it_closes():
    run, other = asked(SUE, TOM), runs.invoke("flow").pending.get()
    pending = run.pending.get()
    link = reviews.link(pending, SUE)
    found, (pk, key) = opened(link), parts(link)
    assert (found.pending, found.guest, found.is_live) == (pending, SUE, True)

    toms = parts(reviews.link(pending, TOM))[1]
    altered = [key[1:], f"{key.partition('.')[0]}.{toms.partition('.')[2]}", key + "0", "", "\x00", "é.1", "." * 9999]
    assert [access.invitation(pk, one) for one in altered] == [None] * len(altered)
    assert [access.invitation(one, key) for one in (other.pk, "", "\ud800")] == [None] * 3

    decide(run, by=TOM)
    assert not opened(link).is_live
    with pytest.raises(AlreadyAnswered):
        reviews.link(pending, SUE)


def test_a_link_that_was_taken_away_stays_dead_when_the_question_comes_back():
    pending = asked(SUE).pending.get()
    first = reviews.link(pending, SUE)
    reviews.reassign(pending, [SUE, TOM], by=None)
    assert opened(first).is_live and reviews.link(pending, SUE) == first

    reviews.reassign(pending, TOM, by=None)
    for verb in (lambda: reviews.link(pending, SUE), lambda: reviews.answer(pending, by=SUE)):
        with pytest.raises(NotAllowed):
            verb()
    reviews.reassign(pending, SUE, by=None)
    assert not opened(first).is_live and opened(reviews.link(pending, SUE)).is_live


def test_a_link_lasts_as_long_as_its_secret_key_is_kept(settings):
    link, old = reviews.link(asked(SUE).pending.get(), SUE), settings.SECRET_KEY
    settings.SECRET_KEY, settings.SECRET_KEY_FALLBACKS = "new" * 20, [old]
    assert opened(link).is_live
    settings.SECRET_KEY_FALLBACKS = []
    assert opened(link) is None


def test_a_deadline_escalates_from_one_guest_to_another():
    run = asked(SUE, deadline=DAY, on_deadline=Escalate(TOM))
    link = reviews.link(run.pending.get(), SUE)
    drain(advance=DAY)
    assert not opened(link).is_live
    assert decide(run, by=TOM).status == "completed"


@pytest.mark.parametrize("guest_first", [True, False])
def test_nobody_approves_twice_through_their_own_address(guest_first):
    account = UserFactory(email=" Sue@Supplier.example")
    run = asked(SUE, account, quorum=2)
    assert audience.count_able(run.pending.get(), 2) == 1
    first, second = (SUE, account) if guest_first else (account, SUE)
    decide(run, by=first)
    for again in (first, second):
        assert not reviews.waiting_for(again)
        with pytest.raises(AlreadyAnswered):
            decide(run, by=again)
    assert audience.count_able(run.pending.get(), 2) == 0 and len(unanswerable(None, 1)) == 1

    reviews.reassign(run.pending.get(), TOM, by=None)
    assert decide(run, by=TOM).status == "completed"


@pytest.mark.parametrize("act", ["started", "edited"])
def test_a_barred_user_is_barred_as_a_guest_too(act):
    account = UserFactory(email=SUE.email.upper())
    run = asked(SUE, by=account if act == "started" else None, allow_starter=False)
    if act == "edited":
        runs.advance(runs.edit(run, {"amount": 2}, by=account))
    assert not reviews.waiting_for(SUE) and len(unanswerable(None, 1)) == 1
    with pytest.raises(NotAllowed, match="started, edited or forked"):
        decide(run, by=SUE)


def test_a_guests_change_is_put_to_the_others_with_new_links():
    run = asked(SUE, TOM, quorum=2, edit=["amount"])
    old = reviews.link(run.pending.get(), TOM)
    again = reviews.answer(run.pending.get(), by=SUE, changes={"amount": 2})
    assert not opened(old).is_live and opened(reviews.link(again, TOM)).is_live
    assert not reviews.waiting_for(SUE) and stale_terms(fresh(run), again) is None
    assert decide(run, by=TOM).state["amount"] == 2


def test_a_guest_cannot_approve_a_change_that_is_beyond_them():
    run = runs.invoke(flow(ask(assign=lambda amount: SUE if amount < 100 else TOM, edit=["amount"])), {"amount": 1})
    assert decide(run, by=SUE, changes={"amount": 500}).status == "waiting"
    assert decide(run, by=TOM).state["amount"] == 500


def test_a_budget_given_to_a_verb_can_ask_a_guest():
    budget = Budget(1, ask=Review("More?", assign=SUE, bulk=True))
    run = runs.invoke(flow(node("a", cost=2)), budget=budget)
    assert run.pending.get().bulk and decide(run, by=SUE).status == "completed"


def test_a_process_of_format_1_is_kept_from_guests_and_claims_and_from_nothing_else():
    user = UserFactory()
    plain = asked(user, delegate=True, bulk=True, remind=[60])
    assert not plain.version & NEEDS_FORMAT_2
    assert set(json.loads(plain.pending.get().terms)) == {
        *("role", "labels", "routes", "edit", "guards", "into", "quorum", "changes", "escalations", "on_deadline"),
        *("handed", "handed_by", "handed_at"),
    }
    claimed, handed = runs.invoke("flow"), runs.invoke("flow")
    reviews.claim(claimed.pending.get(), by=user)
    reviews.reassign(handed.pending.get(), SUE, by=None)
    for run in (claimed, handed, asked(SUE), asked(user, deadline=DAY, on_deadline=Escalate(SUE))):
        assert fresh(run).version & NEEDS_FORMAT_2
