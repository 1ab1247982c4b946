"""Claims, delegation and guests, for users who are not staff and hold no permission."""

import pytest

from agentflow import Guest, reviews, runs
from tests.api.helpers import Api
from tests.support.factories import UserFactory
from tests.support.kit import ask, flow

pytestmark = pytest.mark.django_db


@pytest.fixture
def team():
    return [Api(UserFactory(username=name, groups=["team"])) for name in ("ana", "ben")]


def asked(**options):
    return f"pending/{runs.invoke(flow(ask(assign='team', **options))).pending.get().pk}/"


def test_a_claim_is_shown_contested_and_let_go(team):
    (ana, ben), url = team, asked()
    assert ana.post(f"{url}claim/")["claimed_by"] == ben.get(url)["claimed_by"] == "ana"
    assert ben.all("pending/") == []
    for verb, body in (("claim", None), ("unclaim", None), ("answer", {"decision": "approve"})):
        assert "ana has claimed" in ben.post(f"{url}{verb}/", body, expect=409)["detail"]
    assert ana.post(f"{url}unclaim/")["claimed_until"] is None
    assert ben.post(f"{url}answer/", {"decision": "approve"})["status"] == "answered"


def test_an_assignee_delegates_only_where_the_review_lets_them(team):
    ana, ben = team
    assert ana.post(f"{asked()}reassign/", {"users": ["unknown"]}, expect=403)["code"] == "permission_denied"
    url = asked(delegate=True)
    seen = ana.get(url)["assignment"]
    assert "guests" in ana.post(f"{url}reassign/", {"guests": ["sue"]}, expect=400)["fields"]
    ana.post(f"{url}reassign/", {"guests": [" Sue@Supplier.example"], "assignment": seen})
    assert "ana reassigned" in ben.post(f"{url}reassign/", {"users": ["ben"], "assignment": seen}, expect=409)["detail"]
    assert ben.post(f"{url}reassign/", {"users": ["ben"]}, expect=403)["code"] == "not_allowed"

    sue = Guest("sue@supplier.example")
    reviews.answer(reviews.waiting_for(sue).get(), by=sue)
    assert [(one["by"], one["is_guest"]) for one in ana.get(url)["decisions"]] == [(sue.email, True)]
