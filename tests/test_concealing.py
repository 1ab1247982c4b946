"""A page that hands back what was typed shows no password and no secret."""

from typing import TypedDict

import pytest
from django import forms

from agentflow import Guest, Secret, reviews, runs
from tests.inbox.reading import Page, read, typed
from tests.support.factories import SuperuserFactory, UserFactory
from tests.support.kit import ask, flow
from tests.test_resending import RUNS, Sending

PIN, IBAN, ANN = "pin-8472", "DE89370400440532013000", Guest("ann@example.com")
TYPED = {"pin": PIN, "iban": IBAN, "note": "by phone"}


class Payout(TypedDict):
    pin: str
    iban: Secret[str]
    note: str


class Signing(forms.Form):
    pin = forms.CharField(widget=forms.PasswordInput)
    iban = forms.CharField()
    note = forms.CharField()


def is_handed_back(response):
    is_listed = all(one in Page(response).text() for one in ("Pin [secret]", "Iban [secret]", "Note by phone"))
    return is_listed and PIN.encode() not in response.content


@pytest.fixture
def pending(db):
    sign = ask("sign", edit=list(TYPED), form=Signing, assign=lambda: [ANN, "signers"])
    return runs.invoke(flow(sign, name="payout", state=Payout, inputs=["iban"])).pending.get()


def test_the_resend_page_asks_for_a_password_again_and_masks_a_secret(pending):
    user, url = UserFactory(groups=["signers"]), f"/agentflow/inbox/{pending.pk}/"
    sent = typed(read(Sending.browser(user), url), TYPED, decision="approve")
    client = Sending.browser(user)
    for _ in range(2):
        client.cookies.pop("csrftoken", None)
        response = client.post(url, sent)
        page = Page(response)
        assert is_handed_back(response)
        assert [one["name"] for one in page.all("input") if one["type"] == "password"] == ["value-pin"]
        sent = page.fields | {"value-pin": PIN}
    client.post(url, sent)
    assert runs.advance(pending.run).state == TYPED


def test_a_start_form_sent_signed_out_masks_a_secret(pending):
    client, url = Sending.browser(SuperuserFactory()), f"{RUNS}add/?graph=payout"
    sent = typed(read(client, url), {"iban": IBAN})
    client.logout()
    assert "Iban [secret]" in Page(client.post(url, sent)).text()


@pytest.mark.parametrize("late", ["user", "guest", "broken link"])
def test_a_late_answer_shows_neither(pending, client, late):
    client.force_login(UserFactory(groups=["signers"]))
    url = f"/agentflow/inbox/{pending.pk}/" if late == "user" else reviews.link(pending, ANN)
    sent = typed(read(client, url), TYPED, decision="approve")
    runs.cancel(pending.run)
    response = client.post(url + "x" * (late == "broken link"), sent)
    assert is_handed_back(response)
