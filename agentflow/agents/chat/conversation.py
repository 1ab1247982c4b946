"""One user's chat. It is a thread, and each of its turns is a run."""

import hashlib
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.db import transaction
from django.db.models import QuerySet
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy

from agentflow import AlreadyAnswered, Conflict, InvalidAnswer, InvalidState, NotAllowed, access, reviews, runs
from agentflow.agents.chat.asking import MOST_VERDICTS, Refusal, Said, Verdict, no_such_question
from agentflow.agents.chat.standing import Standing, standing_of
from agentflow.agents.chat.transcript import MODEL, Piece, Transcript, inherited
from agentflow.graph.registry import find_plan
from agentflow.models import Checkpoint, PendingResponse, Run
from agentflow.models.base import alias
from agentflow.models.event import _step_event
from agentflow.models.planner import UNRELEASED
from agentflow.models.run import ENTER, UNDO

MOST_TURNS = 200
_BUSY = gettext_lazy("Your last message is still being dealt with. Send this one when it has been answered.")
_FINAL = gettext_lazy("A message that was sent cannot be changed. Send a new one.")
_SETTLED = gettext_lazy("This has already been settled another way. Reload the chat to see how.")
_ERASED = gettext_lazy("This message has been erased. Send a new one.")
_STUCK = gettext_lazy("This chat cannot go on until someone has looked at it. Please start a new one.")


@dataclass(frozen=True)
class Turn:
    """As its checkpoints tell it, so without reasoning."""

    run: Run
    prompt: str
    pieces: list[Piece]
    standing: Standing


class Conversation:
    def __init__(self, graph: str, user: Any, chat_id: str) -> None:
        self.graph, self.user, self.chat_id = graph, user, chat_id
        self.thread = f"{access.CHAT_PREFIX}{user.pk}:{chat_id}"  # an id has no colon, so no two users share one

    def latest(self) -> Run | None:
        return self._remembered().first()

    def history(self, *, until: Run | None = None) -> list[Turn]:
        """The newest turns, oldest first."""
        found = self._remembered()
        return self._read(list((found.filter(id__lte=until.pk) if until else found)[:MOST_TURNS])[::-1])

    def say(self, said: Said) -> tuple[Run, bool]:
        """The message's turn, and whether it is new."""
        with suppress(ValueError, Run.DoesNotExist):  # in the history, a message has the id of its turn
            [turn] = self._read([self._turns().get(pk=UUID(said.id))])
            if turn.prompt != said.text:
                raise Refusal(409, _FINAL)
            return turn.run, False
        try:
            run = self._start(said)
        except InvalidState as error:
            raise Refusal(400, _("The message cannot be stored. %s") % error) from None
        except Conflict:
            raise Refusal(409, _FINAL) from None
        return run, vars(run)["_created"]

    def answer(self, verdicts: list[Verdict]) -> tuple[Run, bool]:
        """Records all of them or none. Returns their turn, and whether any was news."""
        if len(verdicts) > MOST_VERDICTS:
            raise Refusal(413, f"A request can hold {MOST_VERDICTS} approvals.")
        wanted = {verdict.ticket.pending for verdict in verdicts}
        asked = access.own_responses(self.user).filter(kind="review", root__in=self._turns()).in_bulk(wanted)
        if len(asked) < len(wanted) or len({pending.root_id for pending in asked.values()}) > 1:
            raise no_such_question()
        with transaction.atomic(using=alias()):
            recorded = [self._record(asked[verdict.ticket.pending], verdict) for verdict in verdicts]
        return asked[verdicts[0].ticket.pending].root, any(recorded)

    def _turns(self) -> QuerySet[Run]:
        return Run.objects.filter(graph=self.graph, thread=self.thread, parent=None, started_by=self.user.pk)

    def _remembered(self) -> QuerySet[Run]:
        """Newest first. Releasing a turn makes the agent forget the thread, and so the chat does too."""
        turns = self._turns().order_by("-id")
        forgotten = turns.filter(released=True, status="completed").values_list("pk", flat=True).first()
        return turns.filter(id__gt=forgotten) if forgotten else turns

    def _read(self, turns: list[Run]) -> list[Turn]:
        logs = defaultdict(list)
        steps = Checkpoint.objects.filter(root__in=[run.pk for run in turns], seq__isnull=False)
        for checkpoint in steps.exclude(path__contains="/").defer("snapshot").order_by("seq"):
            logs[checkpoint.root_id].append(checkpoint)
        return [self._turn(run, logs[run.pk]) for run in turns]

    def _turn(self, run: Run, log: list[Checkpoint]) -> Turn:
        transcript = Transcript()
        steps = (_step_event(checkpoint) for checkpoint in log if (checkpoint.seq or 0) <= run.seq)
        pieces = transcript.read([*inherited(run), *steps])
        standing = standing_of(run, self.user, transcript.open_calls, run.seq)
        if standing.state == "failed":
            pieces += transcript.abandon_calls()
        # A turn that waits in line has no checkpoint yet, and a fork does not repeat its input.
        prompt = transcript.prompt or dict(run._memo.input or ()).get("prompt") or run.state.get("prompt", "")
        return Turn(run, prompt, pieces, standing)

    def _start(self, said: Said) -> Run:
        key = hashlib.sha256(f"{self.thread}:{said.id}".encode()).hexdigest()
        options: dict[str, Any] = {"thread": self.thread, "by": self.user, "idempotency_key": key, "if_busy": "enqueue"}
        # The verb holds the thread's lock until this ends, so no turn can change between its check and its cancelling.
        with transaction.atomic(using=alias()):
            run = runs.start(self.graph, {"prompt": said.text}, **options)
            if run.erased_at:
                raise Refusal(409, _ERASED)
            # A deleted user's key can be given out again, and the agent would remember their words.
            others = Run.objects.filter(UNRELEASED, graph=self.graph, thread=self.thread, parent=None)
            if others.exclude(started_by=self.user.pk).exists():
                raise Refusal(409, _STUCK)
            if vars(run)["_created"]:
                for ahead in list(access.neighbours(run).exclude(status="completed")):
                    self._give_up(ahead)
        return run

    def _give_up(self, run: Run) -> None:
        """Ends a failed turn, unless a call of it may have acted outside: only its own retry keeps that call's key."""
        if run.status != "failed":
            raise Refusal(409, _BUSY)
        if run.phase == UNDO:
            raise Refusal(409, _STUCK)
        failed = Run.objects.filter(root=run.pk, status="failed", phase=ENTER).exclude(node=MODEL)
        for scope, name in failed.values_list("scope", "node"):
            node = plan.nodes.get(name) if (plan := find_plan(run.graph, scope)) else None
            if node is None or not node.atomic:
                raise Refusal(409, _STUCK)
        runs.cancel(run, by=self.user)

    def _record(self, pending: PendingResponse, verdict: Verdict) -> bool:
        try:
            reviews.answer(pending, "approve" if verdict.approved else "reject", by=self.user, comment=verdict.reason)
        except AlreadyAnswered:
            pending.refresh_from_db()
            own = pending.decisions.filter(by=self.user.pk).values_list("decision", flat=True).last()
            if ((own or pending.outcome) == "approve") != verdict.approved:
                raise Refusal(409, _SETTLED) from None
            return False
        except InvalidAnswer as error:
            raise Refusal(400, _("The answer was not accepted. %s") % error) from None
        except (NotAllowed, Conflict):
            raise Refusal(409, _("You cannot answer this question now. Reload the chat.")) from None
        return True
