"""What a review's page does with a secret's field, and says once its values are gone."""

import re

import pytest
from django import forms
from django.urls import reverse

from agentflow import END, START, Graph, Review, register, runs
from tests.secret_state.helpers import IBAN, OTHER, Private
from tests.support.factories import SuperuserFactory


class Own(forms.Form):
    iban = forms.CharField()


def asked(client, **options):
    client.force_login(SuperuserFactory())
    graph = Graph("payout", Private)
    graph.add("check", Review("Pay?", edit=["iban"], **options))
    graph.edge(START, "check", END)
    register(graph)
    return runs.invoke(graph, {"iban": IBAN})


def page(client, pending):
    return client.get(reverse("agentflow:review", args=[pending.pk])).content.decode()


@pytest.mark.parametrize("form", [None, Own])
def test_a_browser_is_told_to_keep_no_secret(client, form):
    [field] = re.findall(r'<input[^>]* name="value-iban"[^>]*>', page(client, asked(client, form=form).pending.get()))
    assert 'autocomplete="off"' in field
    assert 'spellcheck="false"' in field


def test_an_erased_question_does_not_claim_that_nothing_had_changed(client):
    run = runs.advance(runs.edit(asked(client), {"iban": OTHER}))
    pending = run.pending.get()
    assert "Changed since the last version" in page(client, pending)
    runs.erase(runs.cancel(run))
    assert "Erased" in (shown := page(client, pending))
    assert "Nothing has changed" not in shown
