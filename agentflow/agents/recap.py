"""Tells a model of calls that it did not see: those of a sub-agent that never answered."""

from collections.abc import Iterable, Sequence

from agentflow.agents.messages import Call, Message

MOST_CHARACTERS_A_CALL = 500


def note_of_calls(messages: Sequence[Message]) -> str:
    """For the caller of a sub-agent that failed."""
    return listed(calls_made(messages))


def calls_made(messages: Sequence[Message]) -> list[tuple[Call, str]]:
    """Each call that ran, with its result."""
    return [
        (call, result["content"])
        for reply, *results in rounds_in(messages)
        for call in reply["tool_calls"]
        for result in results
        if result.get("call_id") == call["id"] and may_have_acted(result)
    ]


def rounds_in(messages: Sequence[Message]) -> list[list[Message]]:
    """Each reply that made calls, followed by their results."""
    rounds: list[list[Message]] = []
    for message in messages:
        if message.get("tool_calls"):
            rounds.append([message])
        elif message["role"] == "tool" and rounds:
            rounds[-1].append(message)
    return rounds


def may_have_acted(message: Message) -> bool:
    return message.get("status") in ("ok", "failed")


def brief(call: Call) -> str:
    return f"{call['name']}({call['arguments'][:MOST_CHARACTERS_A_CALL]})"


def listed(calls: Iterable[tuple[Call, str]]) -> str:
    lines = "".join(f"\n- {brief(call)}: {result[:MOST_CHARACTERS_A_CALL]}" for call, result in calls)
    return f"\n\nIt had already made these calls:{lines}" if lines else ""
