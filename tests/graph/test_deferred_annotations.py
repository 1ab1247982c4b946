"""From Python 3.14, an annotation may name a type that is not defined yet. Earlier versions do not collect this."""
# ruff: noqa: F821

import decimal
from dataclasses import dataclass
from functools import partial, wraps
from typing import TypedDict

import pytest
from pydantic import BaseModel

from agentflow import InvalidGraph, Review, register, runs
from agentflow.agents import Agent
from tests.support.kit import chain, decide, flow, node, state_of


def double(n: Later, ctx: decimal.Later) -> dict[str, Later | None]:
    return {"n": n * 2}


class Doubler:
    def __call__(self, n: Later) -> Later:
        return {"n": n * 2}


@pytest.mark.parametrize("step", [double, partial(double), wraps(double)(lambda **given: double(**given)), Doubler()])
def test_a_function_of_state_works(db, step):
    def is_large(n: Later) -> Later:
        return n > 1

    run = decide(runs.invoke(flow(node("double", step, approval=Review("OK?", when=is_large))), {"n": 2}))
    assert (run.status, run.state["n"]) == ("completed", 4)


def test_a_state_may_name_a_type_that_is_defined_before_register(db):
    class State(TypedDict):
        point: Point

    graph = chain(node("move", lambda: {"point": Point(1)}), state=State)

    @dataclass
    class Point:
        x: int

    assert runs.invoke(register(graph)).state["point"] == Point(1)


class Keys(TypedDict):
    value: Later


class HalfImported(TypedDict):
    value: decimal.Later


@dataclass
class Data:
    value: Later


class Model(BaseModel):
    value: Later


@pytest.mark.parametrize("state", [Keys, HalfImported, *(state_of(key=kind) for kind in (Keys, Data, Model))])
def test_a_state_that_needs_the_type_is_refused_by_its_name(state):
    with pytest.raises(InvalidGraph, match="Later"):
        register(chain(node("a", lambda: None), state=state))


def plain(value: Later): ...
def half_imported(value: decimal.Later): ...
def within_a_class(value: Data): ...


@pytest.mark.parametrize(
    "options",
    [
        *({"tools": [tool]} for tool in (plain, half_imported, within_a_class)),
        *({"output": kind} for kind in (Keys, Data, Model)),
    ],
)
def test_an_agent_that_needs_the_type_is_refused_by_its_name(options):
    with pytest.raises(InvalidGraph, match="Later"):
        register(Agent("assistant", "test", **options))
