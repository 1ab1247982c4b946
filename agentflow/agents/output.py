"""Decides whether a model's reply is the agent's answer."""

from typing import Any

from pydantic import TypeAdapter, ValidationError

from agentflow.agents.messages import Message
from agentflow.agents.schemas import Offer, Parameters, explain

ANSWER_TOOL = "final_result"
_DESCRIPTION = "Gives your final answer, and ends your work. Call it alone, after all other tools have returned."


class NoAnswer(Exception):
    """The reply is not an answer. The message tells the model why."""


class Output:
    """Text is taken as it comes. Any other type is asked for through one more tool."""

    def __init__(self, agent: str, annotation: Any) -> None:
        self.offer: Offer | None = None
        if annotation is str:
            return
        self._wrapped = Parameters(f"The output of agent {agent!r}", {"response": annotation})
        self._bare: TypeAdapter[Any] = TypeAdapter(annotation)
        schema = self._bare.json_schema()
        self._is_object = "properties" in schema  # A tool's arguments are an object, so other types are wrapped.
        self.offer = Offer(ANSWER_TOOL, _DESCRIPTION, schema if self._is_object else self._wrapped.schema)

    def read(self, reply: Message) -> Any:
        calls, text = reply.get("tool_calls", []), reply["content"]
        if reply.get("cut_off"):
            raise NoAnswer("Your reply was cut off at the length limit. Give a shorter one.")
        if self.offer and [call["name"] for call in calls] == [ANSWER_TOOL]:
            arguments = calls[0]["arguments"]
            try:
                if self._is_object:
                    return self._bare.validate_json(arguments)
                return self._wrapped.parse(arguments)["response"]
            except ValidationError as error:
                raise NoAnswer(explain(error)) from None
        if calls:
            raise NoAnswer(f"Not taken. Call {ANSWER_TOOL} once and alone, after all other tools have returned.")
        if self.offer:
            try:  # Some servers cannot force a tool call, and their models write the JSON as text.
                return self._bare.validate_json(text)
            except ValidationError:
                raise NoAnswer(f"Give your answer by calling the tool {ANSWER_TOOL}.") from None
        if not text.strip():
            raise NoAnswer("Your reply was empty. Give your answer.")
        return text

    def objection(self, reply: Message) -> str | None:
        try:
            self.read(reply)
        except NoAnswer as why:
            return str(why)
        return None
