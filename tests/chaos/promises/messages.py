"""The promises about messages, against what their senders were told."""

import json
from collections import Counter

from agentflow.models import Checkpoint, Run
from agentflow.models.message import Message
from tests.chaos.later_flows import booking
from tests.chaos.promises.states import state_of


def a_message_is_stored_once(trial):
    """Senders repeat a call until they get an answer, so those that were accepted are exactly those that exist."""
    rows = Message.objects.values_list("family__thread", "value")
    stored = Counter((thread, json.loads(value)[0]) for thread, value in rows)
    accepted = Counter((thread, value) for thread, values in trial.traffic.sent.items() for value in values)
    for message in stored.keys() | accepted.keys():
        if stored[message] != accepted[message]:
            yield f"the message {message} was accepted {accepted[message]} times and stored {stored[message]}"


def a_message_is_taken_once(trial):
    """By each fork: notes in the order of their sending, and each code by the branch that it matches."""
    for run in Run.objects.filter(parent=None, graph=booking.name):
        state, sent = state_of(run), [value for value in trial.traffic.sent[run.thread] if value.startswith("note")]
        notes, codes = state.get("notes", []), state.get("codes", [])
        if notes != sent[: len(notes)]:
            yield f"run {run.pk} was sent {sent}, and took {notes}"
        if (codes or run.status == "completed") and codes != [f"code{parcel}" for parcel in state["parcels"]]:
            yield f"run {run.pk} has the parcels {state['parcels']}, and took {codes}"


def no_message_is_missed(trial):
    """No deadline passes over a message whose `send` had returned. A Wait with no deadline would be stranded."""
    for passed in Checkpoint.objects.filter(kind="skip", node="note").select_related("run"):
        sent, then = trial.traffic.sent[passed.run.thread], passed.created_at.timestamp()
        early = {value for value, at in sent.items() if value.startswith("note") and at < then}
        if missed := early - {*passed.state.get("notes", [])}:
            yield f"run {passed.run_id} went on at its deadline, though {missed} had come"
