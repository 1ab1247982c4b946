"""Refusing a large value does not cost an error for each of its parts."""

from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from typing_extensions import TypedDict

from agentflow import InvalidState
from agentflow.graph.codec import Key

looked_at = []
Item = Annotated[int, BeforeValidator(lambda value: looked_at.append(value) or value)]
BAD = [f"x{n}" for n in range(2000)]


class Model(BaseModel):
    model_config = ConfigDict(extra="forbid")
    type: Literal["model"] = "model"
    default: list[Item] = []
    children: list["Model"] = []


class Other(TypedDict):
    type: Literal["other"]
    default: list[Item]


@dataclass
class Data:
    items: list[Item]


class Pair(NamedTuple):
    items: list[Item]


@pytest.mark.parametrize("way_in", [Key.parse, lambda key, value: key.encode(value, None)], ids=["json", "python"])
@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *((kind[Item], BAD) for kind in (list, set, frozenset, deque, Sequence)),
        (tuple[Item, ...], BAD),
        *((kind[str, Item], dict.fromkeys(BAD, "x")) for kind in (dict, OrderedDict)),
        (list[list[Item]], [[one] for one in BAD]),
        (list[Item | bool], BAD),
        (list[Item] | set[Item] | None, BAD),
        (Annotated[list[Item], AfterValidator(sorted)], BAD),
        (Model, {"children": [{"default": BAD}]}),
        (Annotated[Model | Other, Field(discriminator="type")], {"type": "other", "default": BAD}),
        (Data, {"items": BAD}),
        (Pair, [BAD]),
    ],
    ids=lambda given: "" if isinstance(given, list | dict) else str(given).partition("[")[0],
)
def test_validation_stops_at_the_first_bad_item(annotation, value, way_in):
    looked_at.clear()
    with pytest.raises(InvalidState, match=r"0.*: Input should be a valid integer"):
        way_in(Key("key", annotation), value)
    assert 1 <= len(looked_at) <= 2


def test_a_flood_of_unknown_fields_is_counted_and_not_described():
    with pytest.raises(InvalidState, match="2,000 of its parts are unknown"):
        Key("key", Model).parse(dict.fromkeys(BAD, 0))


def test_the_hosts_own_use_of_a_model_still_reports_every_fault():
    Key("key", Model).parse({})
    assert "fail_fast" not in repr(Model.__pydantic_core_schema__)
    with pytest.raises(ValidationError, match="2000 validation errors"):
        Model(default=BAD)


def test_a_default_that_looks_like_a_schema_is_left_alone():
    class Column(BaseModel):
        shape: Any = {"type": "list"}

    assert Key("key", Column).parse({}).shape == {"type": "list"}
