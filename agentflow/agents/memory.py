"""What an agent's calls did in work that was cut short. A model that is not told would do it again.

A thread remembers only the state of its last completed run, so the rest is read from the runs that came after it.
This imports models, so import it from inside a step.
"""

from collections.abc import Iterator, Sequence
from uuid import uuid4

from agentflow import Context
from agentflow.agents.messages import Call, Message, feedback, result_of
from agentflow.agents.recap import UNFINISHED, brief, calls_made, has_begun, listed, may_have_acted, rounds_in
from agentflow.models import Run
from agentflow.models.effect import Effect

MOST_RUNS_RECALLED = 100


def unfinished_turns(ctx: Context, remembered: Sequence[Message]) -> list[Message]:
    """The failed and cancelled turns of a top-level agent's thread in which a call ran, to go before a new prompt."""
    run = ctx._visit.run  # type: ignore[attr-defined]
    recalled: list[Message] = []
    if run.parent_id is None and run._options.keep:
        for earlier in _cut_short_before(run):
            recalled += _turn_of(earlier, [*remembered, *recalled])
    return recalled


def _cut_short_before(run: Run) -> list[Run]:
    """Oldest first. `runs.release` makes a thread forget these too."""
    if run.fork_label != "a":
        run = run.history()[0].run
    earlier = Run.objects.filter(graph=run.graph, thread=run.thread, parent=None, pk__lt=run.pk)
    if run.ancestor_id:
        earlier = earlier.filter(pk__gt=run.ancestor_id)
    found = []
    for one in earlier.order_by("-id")[:MOST_RUNS_RECALLED]:
        if one.head_id is None:
            continue
        is_let_go = one.status == "failed" and one._options.release_on_error
        if run.ancestor_id is None and one.released and not is_let_go:
            break
        if one.status in ("failed", "cancelled", "rejected"):
            found.append(one)
    line, related = {run.ancestor_id}, []
    for one in reversed(found):
        if one.ancestor_id in line:
            line.add(one.pk)
            related.append(one)
    return related


def _turn_of(run: Run, known: list[Message]) -> list[Message]:
    messages: list[Message] = run.state.get("messages", [])
    prompts = [index for index, message in enumerate(messages) if message["role"] == "user"]
    if not prompts or messages == known[: len(messages)]:  # It ended before its prompt was added.
        return []
    rounds = rounds_in(messages[prompts[-1] :])
    if rounds:
        rounds[-1] += _missing_results(run, rounds[-1], len(messages))
    if run.fork_label != "a":  # It shares its first rounds with its source.
        rounds = [one for one in rounds if not all(message in known for message in one)]
    turn = [message for one in rounds for message in _with_new_ids(one, known)]
    if not any(map(may_have_acted, turn)):
        return []
    undone = Effect.objects.filter(root=run.pk, status="undone")
    calls = ", ".join(brief(call) for effect in undone if (call := effect.run.state.get("_call")))
    fate = f"These calls have since been undone: {calls}. What any other did" if calls else "What its calls did"
    return [messages[prompts[-1]], *turn, feedback(f"That request ended before you answered. {fate} still stands.")]


def _missing_results(run: Run, last: list[Message], length: int) -> Iterator[Message]:
    """Results reach `messages` only once every call of the reply has one. Until then each is in its tool's run."""
    answered = {message.get("call_id") for message in last}
    if not (calls := [call for call in last[0]["tool_calls"] if call["id"] not in answered]):
        return
    branches = Run.objects.filter(root=run.pk, parent=run.pk)
    newest = branches.order_by("-batch").first()
    tools: dict[str, Run] = {}
    if newest and len(newest.state.get("messages", ())) >= length:
        for tool in Run.objects.filter(root=run.pk, parent__in=branches.filter(batch=newest.batch)):
            tools[tool.state.get("_call", {}).get("id")] = tool
    for call in calls:
        yield _result_in(run, tools.get(call["id"]), call)


def _result_in(run: Run, tool: Run | None, call: Call) -> Message:
    state = tool.state if tool else {}
    if reported := state.get("_messages"):
        result: Message = reported[-1]
        return result
    if outcome := state.get("_outcome"):
        return result_of(call, outcome["status"], outcome["content"])
    if tool and (note := listed(_calls_within(tool))):
        return result_of(call, "failed", f"This call did not finish.{note}")
    if run.attempt or (tool and tool.attempt) or has_begun(run.state, call):
        return result_of(call, "failed", UNFINISHED)
    return result_of(call, "rejected", "This call did not run.")


def _calls_within(run: Run) -> Iterator[tuple[Call, str]]:
    """Those of a sub-agent, at any depth."""
    inside = Run.objects.filter(pk__in=run._family(), role="subgraph").exclude(pk=run.pk)
    for tool in inside.order_by("id"):
        state = tool.state
        if "_journal" in state:  # An agent made by `from_pydantic` makes its calls in its own run.
            yield from calls_made(state, was_attempting=bool(tool.attempt))
        elif "_call" in state and "_outcome" in state:
            yield state["_call"], state["_outcome"]["content"]
        elif "_call" in state and tool.attempt:
            yield state["_call"], UNFINISHED


def _with_new_ids(messages: list[Message], known: list[Message]) -> list[Message]:
    """Providers refuse a history in which two calls share an id."""
    reply, *results = messages
    taken = {call["id"] for message in known for call in message.get("tool_calls", ())}
    ids = {call["id"]: f"call_{uuid4().hex}" if call["id"] in taken else call["id"] for call in reply["tool_calls"]}
    calls: list[Call] = [{**call, "id": ids[call["id"]]} for call in reply["tool_calls"]]
    renamed: list[Message] = [{**reply, "tool_calls": calls}]
    for result in results:
        if result.get("call_id") in ids:
            renamed.append({**result, "call_id": ids[result["call_id"]]})
    return renamed
