"""Every released name, argument, route and flag still holds."""

import json

import pytest

from tests.released import interface
from tests.released.write import HERE


@pytest.mark.parametrize("path", sorted((HERE / "interfaces").glob("*.json")), ids=lambda path: path.stem)
def test_todays_interface_includes_the_released_one(path):
    today = json.loads(json.dumps(interface.main()))
    assert interface.broken(json.loads(path.read_text()), today) == []


@pytest.mark.parametrize(
    ("today", "is_kept"),
    [
        (lambda run, update=None, *, by=None, new=1: None, True),
        (lambda run, update=None, by=None: None, True),
        (lambda run=None, update=None, *, by=None, **more: None, True),
        (lambda run, update=None, *, by=None, new: None, False),
        (lambda run, new=1, update=None, *, by=None: None, False),
        (lambda run, *, update=None, by=None: None, False),
        (lambda run, /, update=None, *, by=None: None, False),
        (lambda run, changes=None, *, by=None: None, False),
        (lambda run, update=None, *, by="": None, False),
        (lambda run, update=None, *, by: None, False),
        (lambda run: None, False),
    ],
)
def test_a_signature_may_only_grow(today, is_kept):
    released = {"call resume": interface.signature(lambda run, update=None, *, by=None: None)}
    assert (not interface.broken(released, {"call resume": interface.signature(today)})) == is_kept
