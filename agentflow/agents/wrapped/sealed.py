"""State that only a wrapped agent's own steps can write, so that no edit or fork can forge an approval."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ValidationInfo


class Sealed(dict[str, Any]):
    pass


def _only_sealed(value: Any, info: ValidationInfo) -> Any:
    if info.mode == "python" and not isinstance(value, Sealed):
        raise ValueError("it is the agent's own record. Fork from an earlier checkpoint instead")
    return value


Record = Annotated[dict[str, Any], BeforeValidator(_only_sealed)]
