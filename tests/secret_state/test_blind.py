"""Nobody decides on a secret that could not be shown."""

import pytest

from agentflow import END, START, Conflict, Graph, Review, register, reviews, runs
from agentflow.graph.codec import dumps, loads
from agentflow.graph.secret import ENVELOPE
from agentflow.models import PendingResponse
from tests.secret_state.helpers import IBAN, Private


def test_a_question_whose_own_copy_was_altered_is_refused_until_it_is_asked_again():
    graph = Graph("payout", Private)
    graph.add("check", Review("Pay?", show=["iban"]))
    graph.edge(START, "check", END)
    register(graph)
    run = runs.invoke(graph, {"iban": IBAN})
    token = loads(run.pending.get().shown)["iban"][ENVELOPE]
    PendingResponse.objects.update(shown=dumps({"iban": {ENVELOPE: token[:-8]}}))
    with pytest.raises(Conflict, match=r"'iban' cannot be opened.*edit the run"):
        reviews.answer(run.pending.get(), by=None)
    question = runs.advance(runs.edit(run, {"iban": IBAN})).pending.get()
    assert question.values == {"iban": IBAN}
    reviews.answer(question, by=None)
    assert runs.advance(run).status == "completed"
