"""Durable multi-step workflows for Django, with people in the loop."""

from agentflow.errors import (
    AgentflowError,
    AlreadyAnswered,
    BudgetExceeded,
    Conflict,
    ConflictingWrites,
    InvalidAnswer,
    InvalidGraph,
    InvalidState,
    MissingInput,
    NotAllowed,
    StepLimitExceeded,
    StepTimeout,
    ThreadBusy,
    UnreadableSecret,
)
from agentflow.graph.annotations import Ref, Transient, append
from agentflow.graph.budget import Budget
from agentflow.graph.builder import Graph
from agentflow.graph.context import Context, Interrupt
from agentflow.graph.file import File
from agentflow.graph.guest import Guest
from agentflow.graph.limit import Limit
from agentflow.graph.nodes import END, START
from agentflow.graph.policies import Recover, Retry, Sleep
from agentflow.graph.registry import get_graph, register
from agentflow.graph.review import Answer, Escalate, Review
from agentflow.graph.secret import Secret
from agentflow.graph.wait import Wait

__all__ = [
    "END",
    "START",
    "AgentflowError",
    "AlreadyAnswered",
    "Answer",
    "Budget",
    "BudgetExceeded",
    "Conflict",
    "ConflictingWrites",
    "Context",
    "Escalate",
    "File",
    "Graph",
    "Guest",
    "Interrupt",
    "InvalidAnswer",
    "InvalidGraph",
    "InvalidState",
    "Limit",
    "MissingInput",
    "NotAllowed",
    "Recover",
    "Ref",
    "Retry",
    "Review",
    "Secret",
    "Sleep",
    "StepLimitExceeded",
    "StepTimeout",
    "ThreadBusy",
    "Transient",
    "UnreadableSecret",
    "Wait",
    "append",
    "get_graph",
    "register",
]
