"""The demo project: an ordinary host of agentflow, with no special access."""
