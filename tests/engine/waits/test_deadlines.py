"""Deadlines, escalation, email and Sleep."""

from datetime import datetime, timedelta
from typing import TypedDict

import pytest
from django.core.exceptions import ValidationError
from django.db import transaction
from django.urls import reverse
from django.utils import timezone

from agentflow import END, AlreadyAnswered, Conflict, Escalate, Review, Sleep, reviews, runs
from agentflow.models import PendingResponse
from agentflow.testing import drain
from tests.support.factories import UserFactory
from tests.support.kit import ask, decide, fan, flow, fresh, node, paid, pay

pytestmark = pytest.mark.django_db
DAY, HOUR = timedelta(days=1), timedelta(hours=1)


@pytest.fixture(params=[True, False], ids=["aware", "naive"], autouse=True)
def use_tz(request, settings):
    settings.TIME_ZONE = "Asia/Tokyo"
    settings.USE_TZ = request.param


@pytest.fixture
def mailing(settings, django_capture_on_commit_callbacks):
    settings.AGENTFLOW = {"BASE_URL": "https://shop.example/"}
    return lambda: django_capture_on_commit_callbacks(execute=True)


def gated(title="Pay?", **options):
    review = Review(title, **{"assign": "managers", "deadline": DAY, **options})
    return runs.invoke(flow(node("pay", pay, approval=review)), {"amount": 5, "text": "a\r\nBcc: x@example.com"})


def test_a_deadline_rejects_by_default_and_a_late_answer_is_refused():
    before, run = timezone.now(), gated()
    pending = run.pending.get()
    assert before + DAY <= pending.due_at <= timezone.now() + DAY
    drain(advance=23 * HOUR)
    assert fresh(run).status == "waiting"
    drain(advance=HOUR)
    with pytest.raises(AlreadyAnswered, match="expired"):
        reviews.answer(pending, by=None)
    assert (fresh(run).status, PendingResponse.objects.get().status, paid()) == ("rejected", "expired", [])


@pytest.mark.parametrize(("decision", "payments"), [("approve", [5]), ("skip", [])])
def test_a_deadline_can_take_any_decision(decision, payments):
    run = gated(on_deadline=decision, routes={"skip": END}, into="answer")
    drain(advance=DAY)
    answer = fresh(run).state["answer"]
    assert (fresh(run).status, answer.decision, answer.username, paid()) == ("completed", decision, None, payments)


def charged_back():
    raise ValidationError("Charged back.")


@pytest.mark.parametrize("options", [{"check": charged_back}, {"edit": ["n"]}])
def test_a_deadline_cannot_approve_what_a_person_could_not(options):
    run = gated(on_deadline="approve", **options)
    drain(advance=DAY)
    assert (fresh(run).status, paid()) == ("rejected", [])


def test_a_deadline_does_not_approve_one_persons_change_under_a_quorum():
    run = gated(on_deadline="approve", quorum=2, edit=["amount"])
    decide(run, by=UserFactory(groups=["managers"]), changes={"amount": 9000})
    drain(advance=DAY)
    assert fresh(run).status != "waiting"
    assert 9000 not in paid()


def test_a_change_or_a_reassignment_does_not_put_the_deadline_off():
    run = gated(quorum=2, edit=["amount"])
    drain(advance=23 * HOUR)
    decide(run, by=UserFactory(groups=["managers"]), changes={"amount": 1})
    reviews.reassign(run.pending.get(), "clerks", by=None)
    drain(advance=HOUR)
    assert fresh(run).status == "rejected"


def test_an_answered_or_cancelled_question_does_not_expire():
    answered, cancelled = runs.invoke(flow(ask(deadline=DAY), ask("second"))), runs.invoke("flow")
    decide(answered)
    runs.cancel(cancelled)
    drain(advance=2 * DAY)
    assert (answered.pending.get().key, fresh(cancelled).status) == ("second", "cancelled")
    assert not PendingResponse.objects.filter(status="expired").exists()


def test_escalation_hands_it_up_and_then_decides():
    users = [UserFactory(groups=["managers"]), UserFactory(groups=["directors"]), UserFactory()]
    run = gated(on_deadline=Escalate("directors", DAY, then=Escalate(lambda: users[2], DAY, then="approve")))
    for user in users:
        assert [one for one in users if reviews.waiting_for(one).exists()] == [user]
        drain(advance=DAY)
    assert (fresh(run).status, paid()) == ("completed", [5])


def test_an_escalation_with_no_deadline_waits_and_keeps_approvals():
    run = decide(gated(on_deadline=Escalate("directors"), quorum=2), by=UserFactory(groups=["managers"]))
    drain(advance=DAY)
    drain(advance=999 * DAY)
    assert run.pending.get().due_at is None
    assert decide(run, by=UserFactory(groups=["directors"])).status == "completed"


def test_a_deadline_in_a_branch_rejects_the_run():
    run = runs.invoke(fan([ask("timed", deadline=DAY)], [ask("open")]))
    drain(advance=DAY)
    assert (fresh(run).status, run.pending.count()) == ("rejected", 0)


def test_assignees_get_one_email_for_each_request_or_escalation(mailing, mailoutbox):
    manager, director = UserFactory(groups=["managers", "seniors"]), UserFactory(groups=["directors"])
    UserFactory(groups=["managers"], is_active=False), UserFactory(groups=["managers"], email=""), UserFactory()
    run = gated("Pay {text}?", assign=lambda: ["managers", "seniors", manager], on_deadline=Escalate("directors"))
    assert len(mailoutbox) == 1
    with mailing():
        drain(advance=DAY)
        drain(advance=DAY)
    assert [message.recipients() for message in mailoutbox] == [[manager.email], [director.email]]
    assert "https://shop.example" + reverse("agentflow:review", args=[run.pending.get().pk]) in mailoutbox[0].body
    assert "Bcc" not in mailoutbox[0].message()


def test_no_email_goes_without_base_url_or_after_a_rollback(mailing, mailoutbox, settings):
    user = UserFactory(groups=["managers"])
    pending = gated().pending.get()
    mailoutbox.clear()
    with mailing():
        with transaction.atomic():
            reviews.reassign(pending, user, by=None)
            transaction.set_rollback(True)
        drain()
        settings.AGENTFLOW = {}
        gated()
    assert mailoutbox == []


def test_a_mail_failure_harms_no_run(mailing, settings, caplog):
    settings.EMAIL_BACKEND = "no.such.Backend"
    user = UserFactory(groups=["managers"])
    with mailing():
        run = gated()
    assert "Could not send a notice" in caplog.text
    assert decide(run, by=user).status == "completed"


@pytest.mark.parametrize("duration", [DAY, 86400, lambda n: n * HOUR, lambda: timezone.now() + DAY])
def test_sleep_waits_in_the_database(duration):
    run = runs.invoke(flow(node("nap", Sleep(duration)), "woke"), {"n": 24})
    assert (run.status, run.next, run.pending.count()) == ("waiting", ["nap"], 0) and run.reason
    with pytest.raises(Conflict):
        runs.resume(run)
    drain(advance=23 * HOUR)
    assert fresh(run).status == "waiting"
    drain(advance=HOUR)
    assert fresh(run).state["log"] == ["woke"]


def test_sleep_until_a_moment_in_the_past_goes_straight_on():
    graph = flow(node("nap", Sleep(lambda at: at)), state=TypedDict("Timed", {"at": datetime}))
    assert runs.invoke(graph, {"at": timezone.now() - HOUR}).status == "completed"
    assert runs.invoke(graph, {"at": timezone.now() + HOUR}).status == "waiting"


def test_a_sleep_that_is_no_duration_fails_the_run():
    assert "Sleep" in runs.invoke(flow(node("nap", Sleep(lambda: "soon")))).error


def test_pausing_a_sleeping_run_neither_shortens_the_sleep_nor_is_forgotten():
    run = runs.pause(runs.invoke(flow(node("nap", Sleep(DAY)), "woke")))
    assert runs.advance(runs.resume(run)).state["log"] == []
    runs.pause(run)
    drain(advance=DAY)
    assert (fresh(run).status, fresh(run).state["log"]) == ("waiting", [])
    assert runs.advance(runs.resume(run)).state["log"] == ["woke"]


def test_an_unassigned_review_is_emailed_to_those_who_may_answer(mailing, mailoutbox):
    starter, other = UserFactory.create_batch(2, permissions=["answer_pendingresponse"])
    with mailing():
        runs.invoke(flow(ask(allow_starter=False)), by=starter)
        runs.invoke(flow(ask(assign=False)))
        runs.invoke(flow("a"), pause_before=["a"])
    assert [message.recipients() for message in mailoutbox] == [[other.email]]


def test_an_escalation_goes_to_whoever_the_changed_values_call_for():
    clerk, director = UserFactory(groups=["managers"]), UserFactory(groups=["directors"])
    escalate = Escalate(lambda amount: "directors" if amount > 5000 else "seniors")
    decide(gated(quorum=2, edit=["amount"], on_deadline=escalate), by=clerk, changes={"amount": 9000})
    drain(advance=DAY)
    assert reviews.waiting_for(director).count() == 1
