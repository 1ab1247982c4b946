"""A wrapped agent's steps. Each finds the coroutine where the run left it, makes one call, and says what comes next."""

from collections import ChainMap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any, cast
from uuid import uuid4

from django.core.exceptions import ImproperlyConfigured
from django.db import InterfaceError, OperationalError
from pydantic_ai import Agent
from pydantic_ai.durable_exec import conversation_id_from_run_id
from pydantic_ai.messages import ModelRequest

from agentflow import END, AgentflowError, Context, StepTimeout
from agentflow.agents import provider, wire
from agentflow.agents.memory import unfinished_turns
from agentflow.agents.messages import Message
from agentflow.agents.wrapped import attachments, doubt, serving, transcript
from agentflow.agents.wrapped.durability import Durability
from agentflow.agents.wrapped.routine import Entry, Outcome, Request, Routine
from agentflow.agents.wrapped.savepoint import Savepoint
from agentflow.agents.wrapped.sealed import Sealed
from agentflow.agents.wrapped.shelf import Shelf
from agentflow.agents.wrapped.turn import (
    APPROVAL,
    DEFERRED,
    LOOKUP,
    MODEL,
    OUTSIDE,
    PREPARING,
    TOOL,
    Spec,
    Turn,
    current_turn,
)
from agentflow.graph.functions import arguments, parameters

State = Mapping[str, Any]

# These are for the engine to deal with, and no hook of the agent may turn them into words for the model.
_NOT_THE_AGENTS = (AgentflowError, ImproperlyConfigured, InterfaceError, OperationalError)
# How pydantic-ai reports a tool that raised. CallDeferred is not here: what it wrote is the work that it defers to.
_RAISED = ("approval_required", "model_retry", "run_cancelled", "tool_failed", "validation_error")
shelf: Shelf[Turn] = Shelf()


def begin(prompt: str, messages: list[Message], state: State, ctx: Context) -> dict[str, Any]:
    """`_next` is where the turn stands: the node that goes on, its journal's start, and its messages so far."""
    turn = {"turn": uuid4().hex, "since": len(_plain(ctx).get("_journal", ())), "told": 0}
    # A budget must know what the first request holds, and only the agent can put that together.
    first = OUTSIDE if getattr(ctx, "_budgeted", False) else MODEL
    asked: Message = {"role": "user", "content": prompt}
    update: dict[str, Any] = {"_next": Sealed(turn, node=first, mark=uuid4().hex)}
    sent = {file._id for file in state.get("_files", ())}  # A thread keeps `attachments` from its last turn.
    if files := [file for file in state.get("attachments", ()) if file._id not in sent]:
        asked["attachments"], update["_files"] = list(map(attachments.described, files)), files
    return {**update, "messages": [*unfinished_turns(ctx, messages), asked]}


def step(spec: Spec, node: str, state: State, ctx: Context) -> dict[str, Any]:
    place = state["_next"]
    kept = shelf.take(ctx.run_id, _head(spec, ctx, {"_next": place}))
    turn = kept or Turn(spec, Routine(provider._loops.get(), ctx))
    with turn.routine.driven_by(ctx), _charging(turn, ctx, Decimal(place.get("reserve", 0)) if node == MODEL else 0):
        if not kept:
            _replay(turn, state, ctx)
        update = _Visit(turn, node, state).make()
    if update["_next"]["node"] in (MODEL, TOOL, OUTSIDE) and not turn.routine.end:
        shelf.put(ctx.run_id, _head(spec, ctx, update), turn)
    else:
        turn.close()
    return update


@contextmanager
def _charging(turn: Turn, ctx: Any, reserved: Decimal | int) -> Iterator[None]:
    """Charges only at the end, so that the reservation stands if the worker dies."""
    try:
        yield
    except StepTimeout:  # A request that was never answered may be billed all the same.
        turn.unspent += reserved
        raise
    finally:
        spent, turn.unspent = turn.unspent, Decimal(0)
        if (spent or reserved) and not ctx._ended:
            ctx._journal.hold()  # The step is over, so this can go with its checkpoint or its failure.
            ctx.spend(spent)


@dataclass
class _Visit:
    turn: Turn
    node: str
    state: State
    entries: list[Entry] = field(default_factory=list)
    has_called: bool = False
    acted: int = 0
    """How many of the entries must commit whatever follows, because the last of them is a tool that has acted."""

    def make(self) -> dict[str, Any]:
        routine, place = self.turn.routine, self.state["_next"]
        if place["node"] in (APPROVAL, DEFERRED):
            request, reply = routine.expect(place["key"]), self.state.get("_reply", {})
            if reply.get("mark") == place["mark"]:
                self.entries.append(routine.answer(request, Outcome(reply["value"])))
        try:
            while (upcoming := routine.next(place.get("key", ""))) and self._serves(upcoming):
                self._perform(upcoming)
            if routine.end and routine.end.error:
                raise routine.end.error
        except Exception:
            if not self.acted or routine.end is None:
                raise
            del self.entries[self.acted :]  # The next step meets the error again, and fails in its own right.
            return self._update(node=OUTSIDE)
        return self._heading_for(upcoming) if upcoming else self._answered()

    def _serves(self, request: Request) -> bool:
        if request.kind == PREPARING:
            return not self.has_called and self.node != TOOL
        if request.kind != self.node:
            return request.kind == LOOKUP
        # After a deploy it may be another call, which must not take over the idempotency key of one that was attempted.
        place = self.state["_next"]
        is_another = self.node != MODEL and place["node"] == self.node and place.get("key", request.key) != request.key
        return not self.has_called and not is_another

    def _perform(self, request: Request) -> None:
        routine, savepoint = self.turn.routine, Savepoint() if self.node == TOOL else None
        with savepoint.watching() if savepoint else nullcontext():
            outcome = routine.perform(request)
        if (error := outcome.error) and (isinstance(error, _NOT_THE_AGENTS) or not isinstance(error, Exception)):
            raise error
        result = outcome.value and outcome.value["result"]
        has_raised = bool(error) or (isinstance(result, dict) and result.get("kind") in _RAISED)
        in_doubt = doubt.about(request, used_its_key=routine.has_given_its_key) if has_raised else None
        if in_doubt and not error:
            raise in_doubt
        if has_raised and savepoint:
            savepoint.roll_back()
            request.is_rolled_back = True
        self.entries.append(routine.answer(request, outcome))
        if in_doubt and (routine.next() or not (routine.end and routine.end.error)):  # A hook has dealt with it.
            raise in_doubt
        # A request that failed commits only with the fallback that answers, so a retry starts from the first model.
        # But if it was billed, it has used the step's reservation, and the next needs one of its own.
        is_free = self.node == MODEL and error and not (self.turn.unspent and serving.is_budgeted(self.turn))
        if request.kind == self.node and not is_free:
            self.has_called = True
            self.acted = 0 if has_raised or self.node == MODEL else len(self.entries)

    def _heading_for(self, request: Request) -> dict[str, Any]:
        about = request.about
        details: dict[str, Any] = {name: about[name] for name in ("call", "arguments", "deps") if name in about}
        node = MODEL if request.kind == PREPARING else request.kind
        if node == MODEL and serving.is_budgeted(self.turn):
            details["reserve"] = str(serving.estimate(self.turn, about.get("history", [])))
        return self._update(node=node, key=request.key, **details)

    def _answered(self) -> dict[str, Any]:
        end: Any = self.turn.routine.end
        answer, stored, history = end.value
        update = self._update(node=END)
        patch = transcript.patch(stored, history, [*self.state["messages"], *update["messages"]])
        return {**update, "answer": answer, "_history": [patch]}

    def _update(self, **heading: Any) -> dict[str, Any]:
        place = self.state["_next"]
        messages = self.turn.messages[place["told"] :]
        kept = {"turn": place["turn"], "since": place["since"], "told": place["told"] + len(messages)}
        heading |= {"begun": sorted(self.turn.begun)} if self.turn.begun else {}
        entries = [Sealed(entry) for entry in self.entries]
        return {"messages": messages, "_journal": entries, "_next": Sealed(kept, mark=uuid4().hex, **heading)}


def _replay(turn: Turn, state: State, ctx: Context) -> None:
    routine, place = turn.routine, state["_next"]
    messages = state["messages"]
    if not any(message["role"] == "user" for message in messages):  # An edit has taken it out.
        messages = [{"role": "user", "content": state["prompt"]}]
    asked = max(position for position, message in enumerate(messages) if message["role"] == "user")
    deps = _dependencies(turn, state, messages[: asked + 1])
    turn.window = wire.window_after(messages)
    if ctx.attempt > 1 and ctx.node == MODEL:
        turn.window = provider._window_of_attempt(ctx, ctx.attempt, turn.window)
    contents = attachments.Contents(state.get("_files", ()), messages)
    routine.start(partial(_run, turn, place["turn"], deps, messages[: asked + 1], state["_history"], contents))
    routine.replay(state["_journal"][place["since"] :])


def _dependencies(turn: Turn, state: State, messages: list[Message]) -> Any:
    """Its `messages` end at the prompt, so that a replay gives it what the turn began with."""
    if (deps := turn.spec.deps) is None:
        return None
    start = {"prompt": state["prompt"], "messages": messages}
    given = {**start, "attachments": [file._id for file in state.get("attachments", ())]}
    if read := [value for name, value in given.items() if {name, "state"} & parameters(deps).keys()]:
        turn.deps_digest = transcript.digest(read)
    return deps(**arguments(deps, ChainMap(start, cast(Any, state)), turn.routine.ctx))


async def _run(
    turn: Turn,
    turn_id: str,
    deps: Any,
    messages: list[Message],
    patches: list[transcript.Patch],
    contents: attachments.Contents,
) -> Any:
    spec, agent, notes = turn.spec, turn.spec.agent, transcript.Transcript(turn)
    current_turn.set(turn)
    prompt, earlier = contents.prompt(messages[-1]), messages[:-1]
    stored, covered = transcript.stored_history(patches, earlier)
    model = serving.override()
    with Agent.using_thread_executor(turn.routine), agent.override(model=model) if model else nullcontext():
        # pydantic-ai adds system prompts only to an empty history, and `messages` do not hold them.
        system = await agent.system_prompt_parts(deps=deps, prompt=prompt) if earlier and not stored else []
        result = await agent.run(
            prompt,
            deps=deps,
            message_history=contents.filled(transcript.history(stored, contents.within(earlier[covered:]), system)),
            run_id=turn_id,
            conversation_id=conversation_id_from_run_id(f"{spec.name}/{turn.routine.ctx.thread}"),
            capabilities=[notes, *([] if Durability.from_agent(agent) else [Durability(name=spec.name)])],
            usage_limits=spec.usage_limits,
            infer_name=False,
        )
    history = result.all_messages()
    if isinstance(history[-1], ModelRequest):
        notes.note_request(history[-1])
    return result.output, stored, contents.emptied(history)


def _head(spec: Spec, ctx: Any, update: State) -> tuple[Any, ...]:
    """All that a replay rests on. A checkpoint has no id until it commits, so each writes a mark."""
    values = _plain(ctx)
    keys = [values.get(name) for name in (*spec.keys, "prompt", "attachments", "_files", "_history")]
    entries = len(values.get("_journal", ())) + len(update.get("_journal", ()))
    messages = [*values.get("messages", ()), *update.get("messages", ())]
    return id(spec), update["_next"]["mark"], keys, entries, messages


def _plain(ctx: Any) -> Mapping[str, Any]:
    """The state as it is stored. Decoding a key that grows, at every step, would be quadratic."""
    values: Mapping[str, Any] = ctx._visit.frame.state.values
    return values
