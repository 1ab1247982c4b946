"""The memo and the options keep their stored form."""

from dataclasses import replace

from agentflow import Sleep, runs
from agentflow.models.notes import Memo, Options
from tests.support.kit import ask, decide, fan, node


def test_defaults_are_left_out():
    assert (Memo().dumps(), Options().dumps()) == ("{}", "{}")
    assert Memo(until=0, input=[], failures=0).dumps() == '{"input":[],"until":0}'


def test_a_later_releases_keys_survive_a_change():
    memo = Memo.loads('{"later":[1],"unknown":2,"failures":1}')
    assert replace(memo, failures=2).dumps() == '{"later":[1],"unknown":2,"failures":2}'


def test_a_run_says_why_it_waits_and_only_while_it_does(db):
    run = runs.invoke(fan([ask()], [node("nap", Sleep(60))]))
    asked, sleeping = run.children.order_by("position")
    assert [one.wait for one in (run, asked, sleeping)] == ["children", "question", "sleep"]
    assert asked.wait_key == run.pending.get().pk.hex

    runs.cancel(decide(run))
    assert set(run.tree.values_list("wait", "wait_key")) == {("", "")}
