import pytest

from agentflow.models import Run
from tests.api.helpers import Api
from tests.api.test_starting import chat
from tests.support.factories import UserFactory


@pytest.fixture
def clerk(db):
    return Api(UserFactory(permissions=["add_run", "view_run"]))


@pytest.mark.parametrize("given", [{"priority": 100}, {"priority": -1}, {"lane": "acme"}], ids=str)
def test_a_priority_or_a_lane_needs_change_run(api, clerk, given):
    assert "change_run" in clerk.post("runs/", chat(**given), 403)["detail"]
    assert not Run.objects.exists()
    assert given.items() <= api.post("runs/", chat(**given), 201).items()
    assert given.items() <= api.get("runs/")["results"][0].items()


def test_the_default_priority_and_lane_may_be_spelled_out_by_anyone(clerk):
    clerk.post("runs/", chat(priority=0, lane=""), 201)


def test_a_bad_priority_or_lane_is_refused_by_name(api):
    for name, values in {"priority": [101, -101, 1.5, "1", True], "lane": ["x" * 101, "a\nb", 7, ["a"]]}.items():
        for value in values:
            assert list(api.post("runs/", chat(**{name: value}), 400)["fields"]) == [name]
