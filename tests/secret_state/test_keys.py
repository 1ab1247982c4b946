"""KEYS: its check, a key that is missing, ciphertext that was altered, and `rekey`."""

import io
import os
import subprocess
import sys
from datetime import timedelta

import pytest
from django.core.checks import run_checks
from django.core.management import CommandError, call_command
from django.db import connection
from django.urls import reverse

from agentflow import Conflict, Retry, UnreadableSecret, Wait, conf_checks, reviews, runs, upkeep
from agentflow.engine.commands import rekeying
from agentflow.engine.state import loading
from agentflow.graph.codec import dumps, loads
from agentflow.graph.secret import ENVELOPE
from agentflow.models import Checkpoint, Run
from agentflow.models.data_key import DataKey
from agentflow.models.message import Message
from agentflow.testing import drain
from tests.secret_state.helpers import IBAN, NEW, OLD, OTHER, Private, dump
from tests.support.cluster import django_env
from tests.support.factories import SuperuserFactory
from tests.support.kit import ask, decide, events, flow, fresh, node, paid, pay, state_of
from tests.support.processes import ROOT


def rekey():
    call_command("agentflow", "rekey", stdout=(out := io.StringIO()), stderr=io.StringIO())
    return out.getvalue().strip()


@pytest.mark.parametrize("given", [OLD, None, [OLD, OLD[:-2]], [OLD, "é" * 44], [""], [7], [[OLD]]])
def test_malformed_keys_fail_a_check_that_does_not_quote_them(settings, given):
    settings.AGENTFLOW = {"KEYS": given}
    [error] = [message for message in run_checks(tags=["agentflow"]) if message.is_serious()]
    assert error.id == "agentflow.E010"
    assert OLD[:8] not in str(error)


def test_keys_may_be_bytes_or_end_in_a_line_break(keys):
    run = runs.invoke(flow("a", state=Private), {"iban": IBAN})
    keys(NEW.encode(), f"{OLD}\r\n")
    assert (run_checks(tags=["agentflow"]), fresh(run).state["iban"]) == ([], IBAN)


def test_keys_need_the_extra(monkeypatch):
    monkeypatch.setattr(conf_checks, "find_spec", lambda name: None)
    [error] = run_checks(tags=["agentflow"])
    assert error.hint == "Install django-agentflow[secrets]."


def test_with_no_key_a_check_warns_and_a_start_is_refused(keys):
    keys()
    graph = flow("a", state=Private)
    [warning] = run_checks(tags=["agentflow"])
    assert (warning.id, " flow" in warning.msg) == ("agentflow.W007", True)
    with pytest.raises(UnreadableSecret, match="KEYS"):
        runs.start(graph, {"iban": IBAN})
    assert not Run.objects.exists()


@pytest.mark.sqlite
def test_a_graph_with_no_secret_needs_no_cryptography(tmp_path):
    script = """
import sys; sys.modules["cryptography"] = None
import django; django.setup()
from django.core.management import call_command
from agentflow import runs
from tests.support import kit
call_command("check", tags=["agentflow"])
call_command("migrate", "agentflow", verbosity=0, skip_checks=True)
print(kit.decide(runs.invoke(kit.flow("a", kit.ask()))).status)
"""
    env = {**os.environ, **django_env(f"sqlite:///{tmp_path}/plain.sqlite3", agentflow={"KEYS": []})}
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=ROOT, env=env, capture_output=True, text=True, check=False
    )
    assert done.stdout.endswith("completed\n"), done.stderr


@pytest.mark.parametrize("left", [[], [NEW]])
def test_a_missing_key_blocks_a_run_before_its_step_acts(keys, left):
    acted = []
    run = runs.start(flow(node("fetch", lambda: acted.append(1) or {"iban": IBAN}, atomic=False), state=Private))
    keys(*left)
    drain()
    drain()
    assert (fresh(run).status, acted, len(events(run, "blocked"))) == ("blocked", [], 1)
    assert "KEYS" in fresh(run).reason
    assert [found for found, _ in upkeep.misfits()] == [run]
    keys(NEW, OLD)
    drain()
    assert (fresh(run).status, fresh(run).state["iban"], acted) == ("completed", IBAN, [1])


def test_with_a_key_missing_nobody_answers_and_no_deadline_decides(keys, client):
    review = ask(show=["iban"], check=lambda iban: None, deadline=60, on_deadline="approve")
    run = runs.invoke(flow(review, node("pay", lambda: pay(1)), state=Private), {"iban": IBAN})
    pending = run.pending.get()
    keys(NEW)
    with pytest.raises(Conflict, match="Put its key back"):
        reviews.answer(pending, by=None)
    with pytest.raises(UnreadableSecret, match="The secret 'iban' cannot be opened"):
        _ = fresh(run).state
    drain(advance=timedelta(hours=1))
    assert (fresh(run).status, paid()) == ("blocked", [])
    client.force_login(SuperuserFactory())
    for page, pk in (("run_change", run.pk), ("run_edit", run.pk), ("pendingresponse_change", pending.pk)):
        assert client.get(reverse(f"admin:agentflow_{page}", args=[pk])).status_code == 200
    keys(OLD)
    drain()
    assert (fresh(run).status, paid()) == ("completed", [1])


def flipped(token):
    return token[:-20] + ("A" if token[-20] != "A" else "B") + token[-19:]


@pytest.mark.parametrize(
    "alter",
    [
        lambda tokens: flipped(tokens["iban"]),
        lambda tokens: tokens["iban"][:-30],
        lambda tokens: "f" + tokens["iban"][1:],
        lambda tokens: "é",
        lambda tokens: None,
        lambda tokens: tokens["joined"],
    ],
    ids=["flipped", "cut", "another data key", "not ASCII", "null", "another key's"],
)
def test_altered_ciphertext_is_never_a_value_and_an_edit_mends_it(alter):
    got = []
    step = node("read", lambda iban: got.append(iban), retry=Retry(3))
    run = runs.start(flow(step, state=Private), {"iban": IBAN, "joined": OTHER})
    delta = loads(run.head.delta)
    delta["set"]["iban"] = {ENVELOPE: alter({name: one[ENVELOPE] for name, one in delta["set"].items()})}
    Checkpoint.objects.update(delta=dumps(delta))
    loading.cache.clear()
    with pytest.raises(UnreadableSecret):
        _ = fresh(run).state
    run = runs.advance(run)
    assert (run.status, got) == ("blocked", [])
    assert run.reason.startswith("The secret 'iban' cannot be opened.")
    assert (runs.advance(runs.edit(run, {"iban": OTHER})).status, got) == ("completed", [OTHER])


def test_an_altered_message_blocks_its_run_once():
    run = runs.invoke(flow(node("news", Wait("iban")), state=Private), thread="t")
    runs.send("flow", "t", "news", IBAN)
    Message.objects.update(value=dumps({ENVELOPE: flipped(loads(Message.objects.get().value)[ENVELOPE])}))
    drain()
    drain()
    assert (fresh(run).status, len(events(run, "blocked"))) == ("blocked", 1)
    assert "has been altered" in fresh(run).reason


def waiting(count):
    graph = flow(ask(), state=Private)
    return [runs.invoke(graph, {"iban": f"{IBAN}{n}"}) for n in range(count)]


def test_rekey_makes_the_old_key_unneeded_and_changes_nothing_else(keys):
    [run] = waiting(1)
    keys(NEW, OLD)
    waiting(1)
    before = dump()
    assert rekey() == "Data keys changed: 1. Already under the first key: 1."
    assert [table for table, rows in dump().items() if rows != before[table]] == ["agentflow_datakey"]
    keys(NEW)
    assert decide(run).state["iban"] == f"{IBAN}0"


def test_rekey_can_be_interrupted_and_run_again(keys, monkeypatch):
    monkeypatch.setattr(rekeying, "BATCH", 2)
    started = waiting(5)
    keys(NEW, OLD)
    assert next(upkeep.rekey()) == {"changed": 2}
    assert [fresh(run).state["iban"] for run in started] == [f"{IBAN}{n}" for n in range(5)]
    assert rekey() == "Data keys changed: 3. Already under the first key: 2."


def test_rekey_leaves_what_it_cannot_open_and_says_so(keys):
    waiting(1)
    wrapped = DataKey.objects.get().wrapped
    keys(NEW)
    with pytest.raises(CommandError, match="None of KEYS opens 1 of the data keys"):
        rekey()
    assert DataKey.objects.get().wrapped == wrapped
    keys()
    with pytest.raises(CommandError, match="has none"):
        rekey()


def test_rekey_frees_the_runs_that_a_worker_with_only_the_new_key_blocked(keys):
    run = runs.start(flow("a", state=Private), {"iban": IBAN})
    keys(NEW)
    assert runs.advance(run).status == "blocked"
    keys(NEW, OLD)
    rekey()
    assert fresh(run).status == "queued"


def test_a_step_with_a_secret_makes_no_more_queries():
    def queries(state):
        steps = [node(f"s{n}", lambda iban: {"iban": iban + "x"}) for n in range(3)]
        run, made = runs.start(flow(*steps, state=state), {"iban": IBAN}), []
        with connection.execute_wrapper(lambda execute, *sent: made.append(1) or execute(*sent)):
            runs.advance(run)
        return len(made)

    assert queries(Private) == queries(state_of(iban=str)) > 0
