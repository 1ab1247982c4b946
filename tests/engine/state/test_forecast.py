"""What `check` says about runs that fit the new code, and will still go wrong under it."""

from io import StringIO

import pytest
from django.core.management import CommandError, call_command

from agentflow import END, START, Review, Sleep, reviews, runs, upkeep
from agentflow.testing import drain
from tests.bank.models import Ledger
from tests.support.factories import StaffFactory
from tests.support.kit import ask, boom, build, chain, decide, deploy, fan, flow, fresh, node, sets

pytestmark = pytest.mark.django_db
EARLIER = sets("earlier", text="EUR")


def pay(text) -> None: ...


def quiet() -> None: ...


def curious(ctx) -> None: ...


def found():
    return [reason for _, reason, _ in upkeep.forecasts()]


@pytest.fixture
def run():
    return runs.invoke(flow(ask()), {"n": 1})


def test_check_fails_for_a_missing_input_until_it_is_mended(run):
    flow(EARLIER, ask(), pay)
    output = StringIO()
    with pytest.raises(CommandError, match="would fail 1 run"):
        call_command("agentflow", "check", stdout=output)
    assert f"{run.pk}  flow  It has no 'text', which step 'pay' needs" in output.getvalue()
    runs.edit(run, {"text": "EUR"})
    assert found() == []


@pytest.mark.parametrize(
    ("ahead", "fails"),
    [
        ([quiet, node("nap", Sleep(0)), pay], True),
        ([node("sub", chain(quiet, pay, name="sub"))], True),
        ([node("sub", chain(quiet, name="sub"), gives={}), pay], True),
        ([sets("later", text="EUR"), pay], False),
        ([node("sub", chain(EARLIER, name="sub")), pay], False),
        ([node("pay", pay, optional=True)], False),
        ([node("pay", lambda text="EUR": None)], False),
    ],
)
def test_what_it_lists_does_fail(run, ahead, fails):
    flow(EARLIER, ask(), *ahead)
    assert len(found()) == fails
    assert decide(run).status == ("failed" if fails else "completed")


@pytest.mark.parametrize(
    ("ahead", "options"),
    [
        ([curious, pay], {}),
        ([ask("second", edit=["text"]), pay], {}),
        ([pay], {"on_error": lambda failure: None}),
        ([pay], {"hooks": [lambda ctx, call: call()]}),
        ([pay], {"version": 2, "upgrade": lambda old, stored: {**stored, "text": "EUR"}}),
        ([node("pay", lambda log: None)], {}),
    ],
)
def test_it_is_silent_where_the_key_could_still_come(run, ahead, options):
    flow(EARLIER, ask(), *ahead, **options)
    assert found() == []


def test_it_is_silent_at_a_pause():
    runs.pause(runs.start(flow(pay)))
    runs.start("flow", pause_before="pay")
    assert found() == []
    runs.start("flow", at=60)
    assert len(found()) == 1


@pytest.mark.parametrize(("other", "listed"), [("also", 1), (END, 0)])
def test_a_router_is_followed_only_if_every_way_needs_the_key(run, other, listed):
    graph = build(ask(), pay, node("also", pay))
    graph.edge(START, "review")
    graph.route("review", boom, ["pay", other])
    graph.edge("pay", "also", END)
    deploy(graph)
    assert len(found()) == listed


@pytest.mark.parametrize(("old", "new", "listed"), [(quiet, quiet, 1), (EARLIER, EARLIER, 0), (EARLIER, quiet, 0)])
def test_a_join_may_get_the_key_from_another_branch(old, new, listed):
    def sibling(step):
        return [node("sibling", step if callable(step) else step[1])]

    runs.invoke(fan([ask()], sibling(old), join=node("join", quiet)))
    fan([ask()], sibling(new), join=node("join", pay))
    assert len(found()) == listed


@pytest.mark.parametrize(
    ("terms", "words"),
    [
        ({"assign": "managers", "quorum": lambda n: n + 1}, "its quorum is 1, where this code has 2"),
        ({"assign": "directors"}, "assign it to others"),
        ({}, "assign it to others"),
    ],
)
def test_check_warns_of_old_terms_until_the_question_is_asked_again(terms, words):
    def gated(**terms):
        return flow(node("sub", chain(node("pay", approval=Review("OK?", **terms)), name="sub")))

    run = runs.invoke(gated(assign="managers"), {"n": 1})
    assert found() == []
    gated(**terms)
    call_command("agentflow", "check", stdout=(output := StringIO()))
    assert "Warning: The open question 'sub/pay'" in output.getvalue()
    assert words in output.getvalue()
    runs.edit(run.pending.get().run, {})
    drain()
    assert (fresh(run).status, found()) == ("waiting", [])


def test_terms_that_people_changed_are_no_warning_and_nothing_is_written():
    user = StaffFactory()

    def assign():
        Ledger.objects.create(amount=1)
        return user

    graph = flow(ask(assign=assign, edit=["n"], quorum=lambda n: n))
    reviews.reassign(runs.invoke(graph, {"n": 1}).pending.get(), "directors", by=None)
    reviews.answer(runs.invoke(graph, {"n": 3}).pending.get(), by=user, changes={"n": 2})
    before = Ledger.objects.count()
    assert (found(), Ledger.objects.count()) == ([], before)


def test_terms_that_cannot_be_worked_out_are_a_warning(run):
    flow(ask(assign=boom))
    assert "raises ValueError" in found()[0]
