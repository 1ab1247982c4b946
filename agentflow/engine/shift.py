"""The task's address. Messages in the broker name it, so it never moves."""

from agentflow.engine.worker.dispatcher import work

__all__ = ["work"]
