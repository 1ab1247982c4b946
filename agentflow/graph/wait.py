"""The node that takes a message."""

from dataclasses import KW_ONLY, dataclass

from agentflow.errors import InvalidGraph
from agentflow.graph.functions import Function
from agentflow.graph.nodes import Target
from agentflow.graph.policies import Duration, seconds


@dataclass(frozen=True)
class Wait:
    """A node that takes one message from `runs.send`, however early it came, and holds no worker until then."""

    into: str | None = None
    _: KW_ONLY
    match: Function | None = None
    deadline: Duration | Function | None = None
    on_deadline: Target | None = None

    def __post_init__(self) -> None:
        if self.deadline is None and self.on_deadline is not None:
            raise InvalidGraph("Wait's on_deadline needs a deadline.")
        if self.deadline is not None and not callable(self.deadline):
            seconds(self.deadline, "Wait's deadline")
