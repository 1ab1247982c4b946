"""What `register` refuses, since agentflow itself would store the secret in the open."""

from dataclasses import dataclass

import pytest

from agentflow import END, START, Budget, File, InvalidGraph, Limit, Review, Secret, Wait, runs
from tests.secret_state.helpers import IBAN, Private, tables_with
from tests.support.kit import ask, build, chain, deploy, flow, node, state_of

pytestmark = pytest.mark.sqlite


@dataclass
class Payee:
    iban: Secret[str]


@pytest.mark.parametrize("kind", [list[Secret[str]], Secret[str] | None, dict[str, Secret[int]], Payee])
def test_a_secret_inside_a_type(kind):
    with pytest.raises(InvalidGraph, match="goes around the whole type"):
        flow("a", state=state_of(it=kind))


@pytest.mark.parametrize("kind", [File, list[File]])
def test_a_secret_file(kind):
    with pytest.raises(InvalidGraph, match="bytes are not encrypted"):
        flow("a", state=state_of(it=Secret[kind]))


@pytest.mark.parametrize(
    "one",
    [
        node("a", Review("Pay {iban}?")),
        node("a", Review(lambda iban: iban)),
        node("a", Review(lambda state: "Pay?")),
        node("a", approval=Review("Pay?", description="To {iban:.4}")),
        ask(labels={"approve": "Pay {iban}"}),
        ask(labels=lambda iban: {}),
        node("a", Wait(match=lambda iban: iban)),
        node("a", limits=[Limit("payee", concurrency=1, key=lambda iban: iban)]),
    ],
)
def test_stored_text_that_reads_a_secret(one):
    with pytest.raises(InvalidGraph, match=r"is not encrypted, so it cannot (read 'iban'|take state)"):
        flow(one, state=Private)


def test_a_title_given_to_ask():
    graph = flow(node("a", lambda ctx: ctx.ask("k", Review("Pay {iban}?"))), state=Private)
    assert "cannot read 'iban'" in runs.invoke(graph, {"iban": IBAN}).error
    assert not tables_with()


def test_a_budget_that_is_stored_with_the_run():
    with pytest.raises(InvalidGraph, match="Only the graph's own budget can show 'iban'"):
        runs.start(flow("a", state=Private), {"iban": IBAN}, budget=Budget(1, ask=Review("More?", show=["iban"])))


@pytest.mark.parametrize(("outer", "inner"), [(Secret[str], str), (str, Secret[str])])
def test_a_secret_that_crosses_to_a_plain_key(outer, inner):
    child = chain("b", name="child", state=state_of(iban=inner))
    with pytest.raises(InvalidGraph, match="'iban' is Secret, and would be passed to 'iban'"):
        flow(node("child", child), state=state_of(iban=outer))


def test_a_plain_item_of_a_secret_list():
    graph = build("a", state=state_of(ibans=Secret[list[str]], iban=str))
    graph.map(START, "a", over="ibans", item="iban", join=END)
    graph.edge("a", END)
    with pytest.raises(InvalidGraph, match="needs its item 'iban' to be Secret too"):
        deploy(graph)
