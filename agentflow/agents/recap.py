"""Tells a model of calls that it did not see: those of a sub-agent that never answered."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from agentflow.agents.messages import Call, Message

MOST_CHARACTERS_A_CALL = 500
UNFINISHED = "This call did not finish, and may have acted."


def note_of_calls(state: Mapping[str, Any]) -> str:
    """For the caller of a sub-agent that failed."""
    return listed(calls_made(state))


def calls_made(state: Mapping[str, Any], *, was_attempting: bool = False) -> Iterator[tuple[Call, str]]:
    """Each call of an agent that ran, or may have, with its result."""
    for reply, *results in rounds_in(state["messages"]):
        by_id = {result.get("call_id"): result for result in results}
        for call in reply["tool_calls"]:
            if call["id"] not in by_id and (was_attempting or has_begun(state, call)):
                yield call, UNFINISHED
            elif call["id"] in by_id and may_have_acted(by_id[call["id"]]):
                yield call, by_id[call["id"]]["content"]


def has_begun(state: Mapping[str, Any], call: Call) -> bool:
    """Whether an agent made by `from_pydantic` has run or deferred this call, for which it has no result yet."""
    return call["id"] in state.get("_next", {}).get("begun", ())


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
