"""A refused value's error says which field to mend."""

from dataclasses import dataclass

import pytest
from pydantic import BaseModel, Field

from agentflow import InvalidState, Secret, runs
from tests.secret_state.helpers import MARKER
from tests.support.kit import flow, state_of


@dataclass
class Dose:
    mg: int


class Diagnosis(BaseModel):
    code: str = Field(alias="icd")
    doses: dict[str, Dose] = {}
    pin: str = Field("", exclude=True)


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({}, "icd: Field required"),
        ({"icd": "F32", "doses": {MARKER: {"mg": MARKER}}}, "doses.mg: Input should be a valid integer"),
        ({"icd": "F32", "pin": MARKER}, "pin: .* exclude=True"),
    ],
)
def test_a_refused_secret_names_its_declared_fields_and_nothing_of_its_own(given, said):
    with pytest.raises(InvalidState, match=said) as refusal:
        runs.start(flow("a", state=state_of(diagnosis=Secret[Diagnosis])), {"diagnosis": given})
    assert MARKER not in str(refusal.value)
