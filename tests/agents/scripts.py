"""A scripted language model, and a short way to run an agent on one."""

import json

from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from agentflow import register, runs
from agentflow.agents import Agent


def invoke(model, *, by=None, **options):
    return runs.invoke(register(Agent("assistant", model, **options)), {"prompt": "Go."}, by=by)


def call(tool, /, **arguments):
    return ToolCallPart(tool, json.dumps(arguments))


class Script(FunctionModel):
    """Gives its replies in order. A reply is text, a part, a list of those, or an exception to raise."""

    def __init__(self, *replies):
        super().__init__(self._reply, model_name="script")
        self.replies = list(replies)
        self.requests = []

    async def _reply(self, messages, info):
        self.requests.append((messages, info))
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, ModelResponse):
            return reply
        parts = reply if isinstance(reply, list) else [reply]
        parts = [TextPart(part) if isinstance(part, str) else part for part in parts]
        return ModelResponse(parts, usage=RequestUsage(input_tokens=100, output_tokens=10))

    def heard(self, request=-1):
        """The texts that the model was sent since its previous reply."""
        return [part.content for part in self.requests[request][0][-1].parts]

    def offered(self, request=0):
        return {tool.name: tool for tool in self.requests[request][1].function_tools}

    def instructions(self, request=0):
        return self.requests[request][1].instructions
