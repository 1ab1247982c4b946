"""Agents: durable loops of model calls and tool calls. Calling a model needs the extra `llm`."""

from agentflow.agents.agent import Agent
from agentflow.agents.chat.view import ChatView
from agentflow.agents.orm.sources import Source
from agentflow.agents.retriever import OrmRetriever
from agentflow.agents.skills import Skill
from agentflow.agents.tools import Tool
from agentflow.agents.wrapped import __getattr__ as __getattr__  # Durability, which imports pydantic-ai
from agentflow.agents.wrapped import context, from_pydantic

__all__ = ["Agent", "ChatView", "OrmRetriever", "Skill", "Source", "Tool", "context", "from_pydantic"]
